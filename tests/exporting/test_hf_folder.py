"""Exports are read by transformers, in a process that cannot import this package."""

import json
import sys

import pytest
import torch
from labml.configs import option
from safetensors.torch import load_file
from support import TINY, chat, json_lines, plain_log_probs, run_process, sentences, write

import labml_lm
from labml_lm import UserError

CONSUMER = """
import json, re, sys
sys.modules["labml_lm"] = None
import torch, transformers as hf
found = {}
for name, (texts, messages, has_code) in json.load(open("asked.json")).items():
    trust = {"trust_remote_code": has_code}
    tokenizer, is_masked = hf.AutoTokenizer.from_pretrained(name, **trust), name == "diffusion_run"
    model = (hf.AutoModelForMaskedLM if is_masked else hf.AutoModelForCausalLM).from_pretrained(name, **trust)
    ids = tokenizer(texts[0] + (tokenizer.mask_token if is_masked else "")).input_ids
    log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1).tolist()
    found[name] = {"ids": ids, "log_probs": log_probs, "text": tokenizer.decode(ids, skip_special_tokens=True)}
    if name in ("run", "diffusion_run", "lora_run"):
        exec(re.search("```python(.*)```", open(name + "/README.md").read(), re.DOTALL)[1], {})
    if is_masked:
        continue
    batch = tokenizer(texts[1:], padding=True, padding_side="left", return_tensors="pt")
    for beams in (1, 3):
        new = model.generate(**batch, max_new_tokens=5, num_beams=beams, eos_token_id=None)
        found[name][f"beams {beams}"] = new[:, -5:].tolist()
    if messages:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        found[name]["reply"] = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :].tolist()
json.dump(found, open("found.json", "w"))
"""
SHARED_RUNS = ["run", "word_run", "line_run", "diffusion_run", "pair_run", "chat_run", "lora_run"]
TEXT, PROMPTS = 'The king\'s <unk> (é語);  a "cat".\nthe old<br />dog!', ["the old cat sees a", "a red"]


def test_transformers_alone_gives_the_same_tokens_logits_and_text(request, project, corpus, pretrained):
    short = write("short.jsonl", json_lines(chat(line[:9], "a cat") for line in sentences(40)))
    quick = {"text": corpus, "max_steps": 15, "valid_every": 99, "sample_length": 0}
    runs = {name: request.getfixturevalue(name) for name in SHARED_RUNS} | {
        "bytes": labml_lm.train(TINY | quick, tokenizer="byte", attention="without_rope", n_layers=2, n_local_layers=1),
        "english": labml_lm.train(TINY | quick, tokenizer="basic_english", model="llama"),
        "bpe": labml_lm.train(TINY | quick, tokenizer="bpe", model="llama"),
        "taught": labml_lm.train(
            quick,
            text=short,
            model=pretrained["llama"].name,
            seq_len=64,
        ),
    }
    models, asked = {name: labml_lm.load(run) for name, run in runs.items()}, {}
    for name, run in runs.items():
        labml_lm.export(run, name)
        asked[name] = (
            [TEXT, *PROMPTS],
            models[name].chat_format and chat(PROMPTS[0]),
            run.config["model"] == "transformer",
        )
    write("asked.json", json.dumps(asked))
    done = run_process([sys.executable, "-c", CONSUMER], {"HF_HOME": str(project / "home")})
    assert done.returncode == 0, done.stderr[-3000:]
    for name, found in json.loads((project / "found.json").read_text()).items():
        lm, is_masked = models[name], name == "diffusion_run"
        own = lm.tokenizer.encode(TEXT).tolist()
        assert found["ids"] == lm.document_start + own + [lm.predictor.mask_id] * is_masked, name
        if lm.tokenizer.unknown_id not in own:
            assert found["text"] == TEXT
        expected = (
            lm.predictor(torch.tensor([found["ids"]]))[0][0]
            if not is_masked
            else plain_log_probs(lm.model, found["ids"])
        )
        torch.testing.assert_close(torch.tensor(found["log_probs"]), expected, atol=1e-4, rtol=1e-4)
        for beams in () if is_masked else (1, 3):
            samples = lm.generate(PROMPTS, temperature=0, max_new_tokens=5, beams=beams, end_tokens=[])
            assert found[f"beams {beams}"] == [sample.tokens for sample in samples], name
        if lm.chat_format:
            reply = lm.chat(PROMPTS[0], temperature=0, max_new_tokens=40).tokens
            assert found["reply"][: len(reply)] == reply and (
                len(found["reply"]) == len(reply) or reply[-1] != lm.chat_format.end_id
            ), name


def test_the_card_has_the_measured_figures_and_no_folder_of_the_users(lora_run, run, shared, cli, project):
    for each in (run, lora_run):
        assert cli("export", each.path, "--out", each.id, "--json").json["path"] == each.id
        card = (project / each.id / "README.md").read_text()
        assert f"loss {each.best_loss:.4f}" in card and f"{each.best_step} steps" in card
        assert not [file for file in (project / each.id).iterdir() if str(shared).encode() in file.read_bytes()]
    assert not [name for name in load_file(f"{lora_run.id}/model.safetensors") if "lora" in name]


def test_what_cannot_be_exported_is_refused_before_any_work(config, run, word_run, pretrained, project, monkeypatch):
    class Mine(labml_lm.LMConfigs):
        pass

    @option(Mine.norm)
    def mine():
        return lambda layer: torch.nn.LayerNorm(32)

    config |= {"max_steps": 1, "sample_length": 0}
    refusals = [
        (labml_lm.train(config, model="lstm"), "out", "no model like lstm"),
        (labml_lm.train(config, configs=Mine), "out", "norm from your own code"),
        (labml_lm.train(config, tokenizer=str.split), "out", "tokenizer is your own function"),
        (run, "out.gguf", "model=llama"),
        (labml_lm.train(config, model=pretrained["gpt2"].name), "out.gguf", "is a gpt2"),
        (labml_lm.train(config, model="llama", tokenizer="whitespace"), "out.gguf", "cannot cut a text"),
        (labml_lm.train(config, model="llama"), write("taken.gguf", "mine"), "exists"),
        (run, write("taken/a.txt", "mine").parent, "already holds"),
    ]
    monkeypatch.delattr("labml_lm.exporting.export.load_run")
    for each, out, cause in refusals:
        with pytest.raises(UserError, match=cause):
            labml_lm.export(each, out)
    assert not list(project.glob("out*")) and (project / "taken.gguf").read_text() == "mine"
