import json
import shutil

import peft
import pytest
import torch
import transformers
from labml.configs import option
from support import (
    TINY,
    assert_same_weights,
    chat,
    german,
    json_lines,
    randomised,
    sentences,
    translating_chats,
    weights,
    write,
)

import labml_lm
from labml_lm import UserError
from labml_lm.storage import read_tensors

QUICK = {"max_steps": 4, "valid_every": 99, "sample_length": 0, "device": "cpu"}


def reply_loss(model, tokenizer, chats):
    """The mean over the assistant's tokens, by transformers alone."""
    batch = tokenizer.apply_chat_template(
        chats, return_dict=True, return_assistant_tokens_mask=True, padding=True, return_tensors="pt"
    )
    return model(batch["input_ids"], labels=batch["input_ids"].masked_fill(batch["assistant_masks"] == 0, -100)).loss


@pytest.mark.parametrize("keys", [{}, {"accumulation_steps": 3, "activation_checkpointing": True}])
def test_steps_equal_those_of_a_plain_loop_on_the_assistants_tokens(chat_model, keys):
    train, valid = translating_chats(12)[:7], translating_chats(12)[7:]
    files = {"text": write("a.jsonl", json_lines(train)), "valid_text": write("b.jsonl", json_lines(valid))}
    sgd = {"optimizer": "SGD", "optimizer.momentum": 0, "schedule": "constant", "grad_norm_clip": 0, "max_steps": 2}
    run = labml_lm.train(QUICK | files | sgd | keys, model=chat_model.name, batch_size=7)
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(chat_model.name[3:]), []
    before, optimizer = reply_loss(model, chat_model.tokenizer, valid).item(), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := reply_loss(model, chat_model.tokenizer, train)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.metrics["loss.train"].values == pytest.approx(losses, abs=1e-4)
    after = reply_loss(model, chat_model.tokenizer, valid).item()
    assert run.metrics["loss.valid"].values == pytest.approx([before, after], abs=1e-4)
    assert labml_lm.load(run).evaluate().loss == pytest.approx(after, abs=1e-4)
    assert labml_lm.load(chat_model.name).evaluate("b.jsonl").loss == pytest.approx(before, abs=1e-4)


def test_columns_go_to_a_chat_model_as_a_question_and_its_answer(chat_model, pretrained, capsys):
    lines = sentences(30)
    write(
        "a.json",
        json.dumps([{"do": line[:9], "on": line[9:] * (i % 2), "out": german(line)} for i, line in enumerate(lines)]),
    )
    as_chats = [chat(f"{line[:9]}\n{line[9:] * (i % 2)}".strip(), german(line)) for i, line in enumerate(lines)]
    keys = QUICK | {"text": "a.json", "source": "{do}\n{on}", "target": "out"}
    run = labml_lm.train(keys, model=chat_model.name, sample_length=3)
    assert " → " in capsys.readouterr().err
    assert_same_weights(run, labml_lm.train(QUICK, text=write("a.jsonl", json_lines(as_chats)), model=chat_model.name))
    lm = labml_lm.load(run)
    translation = lm.translate(lines[0], beams=1, max_len_a=0, max_len_b=6)
    assert translation.hypotheses[0].tokens == lm.chat(lines[0], temperature=0, max_new_tokens=6).tokens
    assert lm.evaluate("a.json").loss == pytest.approx(lm.evaluate("a.jsonl").loss, abs=1e-6)
    store = lm.index(out="store")
    assert store.entries == lm.evaluate(split="train").tokens and lm.neighbors(lines[0], datastore="store")
    assert not labml_lm.train(keys, model=pretrained["llama"].name, seq_len=64).config["chat"]
    assert not labml_lm.train(keys, model=chat_model.name, seq_len=64, chat=False).config["chat"]


def test_a_hook_that_needs_every_logit_gets_them_and_the_same_run(chat_model, chats):
    class Watching(labml_lm.LMConfigs):
        def other_metrics(self, output, target):
            assert output.shape == (*target.shape, chat_model.model.config.vocab_size)

    keys = QUICK | {"model": chat_model.name, "text": chats}
    usual, watched = labml_lm.train(keys), labml_lm.train(keys, configs=Watching)
    assert (watched.valid.loss, watched.valid.accuracy) == pytest.approx(
        (usual.valid.loss, usual.valid.accuracy), abs=1e-4
    )


def test_lora_checkpoints_hold_adapters_that_peft_reads_as_we_do(lora_run, chat_model, chats):
    adapters = weights(lora_run)
    assert len(adapters) == 2 * 7 * 2 and all(".lora_" in name and each.any() for name, each in adapters.items())
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model.name[3:])
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=16, target_modules="all-linear"))
    named = {name.replace("model.inner", "base_model.model"): each for name, each in adapters.items()}
    assert not model.load_state_dict(named, strict=False).unexpected_keys
    lm = labml_lm.load(lora_run, checkpoint="last")
    assert lm.evaluate(chats).loss == pytest.approx(
        reply_loss(model, chat_model.tokenizer, translating_chats()).item(), abs=1e-4
    )
    assert lm.evaluate().loss == pytest.approx(lora_run.valid.loss, abs=1e-4)
    assert lora_run.valid.loss < lora_run.metrics["loss.valid"].values[0] - 0.05


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_lora_resumes_exactly_and_only_on_its_own_base(chat_model, chats, precision):
    shutil.copytree(chat_model.name[3:], "base")
    keys = QUICK | {"model": "hf:base", "text": chats, "lora_rank": 2, "precision": precision}
    whole, paused = labml_lm.train(keys), labml_lm.train(keys, stop_after_steps=2)
    assert whole.config["optimizer.learning_rate"] == 5e-4
    assert len(read_tensors(paused.path / "checkpoints/last.safetensors")[1]["base"]["revision"]) == 32
    randomised(transformers.AutoModelForCausalLM.from_pretrained("base"), seed=1).save_pretrained("base")
    for use in (labml_lm.resume, labml_lm.load):
        with pytest.raises(UserError, match="other weights"):
            use(paused)
    shutil.rmtree("base")
    with pytest.raises(UserError, match="no longer in"):
        labml_lm.export(paused, "out")
    assert labml_lm.export(paused, "out", model=chat_model.name).is_dir()
    further = labml_lm.train(init_from=paused, model=chat_model.name, text=chats, max_steps=1, sample_length=0)
    assert further.metrics["loss.valid"].values[0] == pytest.approx(paused.valid.loss, abs=0.02)
    assert_same_weights(labml_lm.resume(paused, model=chat_model.name), whole)


def test_lora_on_a_mixture_of_experts_loads_as_it_was_trained(chat_model, chats):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_key_value_heads=2, vocab_size=300, num_local_experts=2)
    for part in (randomised(transformers.MixtralForCausalLM(config)), chat_model.tokenizer):
        part.save_pretrained("experts")
    run = labml_lm.train(QUICK | {"optimizer.learning_rate": 0.01}, model="hf:experts", text=chats, lora_rank=2)
    assert labml_lm.load(run).evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)


def test_lora_takes_a_hub_model_at_its_commit(chat_model, chats, project, monkeypatch):
    """In a cache of downloads, as the hub's client lays one out."""
    repository, first, second = project / "hub/models--someone--model", "a" * 40, "b" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project / "hub"))
    shutil.copytree(chat_model.name[3:], repository / "snapshots" / first)
    write(repository / "refs/main", first)
    run = labml_lm.train(QUICK, model="hf:someone/model", text=chats, lora_rank=2)
    base = read_tensors(run.path / "checkpoints/best.safetensors")[1]["base"]
    assert base == {"model": "hf:someone/model", "revision": first}
    newer = shutil.copytree(chat_model.name[3:], repository / "snapshots" / second)
    randomised(transformers.AutoModelForCausalLM.from_pretrained(newer), seed=1).save_pretrained(newer)
    write(repository / "refs/main", second)
    assert labml_lm.load(run).evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"lora_rank": 2}, "needs model=hf:NAME"),
        ({"objective": "diffusion"}, "left to right"),
        ({"train_loader": "sequential_train_loader"}, "cannot be sequential"),
        ({"documents": "line"}, "does not apply to chats"),
        ({"text": "python_docs", "chat": True}, "needs chats"),
    ],
)
def test_what_does_not_go_with_chats_is_refused(chats, keys, cause):
    with pytest.raises(UserError, match=cause):
        labml_lm.train({"text": chats, "preset": "tiny"} | keys)


@pytest.mark.parametrize(
    "keys",
    [{"tokenizer": "whitespace"}, {"tokenizer": "bpe", "model": "llama"}, {"tokenizer": "byte", "model": "lstm"}],
)
def test_our_own_models_learn_to_reply(keys):
    chats = [chat(f"{line}?", "yes" if "king" in line else "no") for line in sentences(60)]
    write("a.jsonl", json_lines(chats))
    run = labml_lm.train(TINY | keys, text="a.jsonl", seq_len=99, max_steps=40, valid_every=99)
    reply = labml_lm.load(run).chat("the old king sees a red dog?", temperature=0)
    assert reply in ("yes", "no") and reply.finish_reason == "end"


def test_a_subclass_may_choose_chats_by_an_option(chats):
    class Mine(labml_lm.LMConfigs):
        text = str(chats)

    @option(Mine.seq_len)
    def longer():
        return 300

    assert labml_lm.train(QUICK, configs=Mine, preset="tiny", max_steps=1).read["documents"]["train"] > 40


def test_a_run_names_its_pretrained_model(lora_run, chat_model):
    assert (lora_run.path / "output.txt").read_text().startswith(f"{chat_model.name} of ")
