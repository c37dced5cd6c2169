import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import assert_same_weights, read_json, write

import labml_lm
from labml_lm import UserError


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_fine_tuned_model_resumes_loads_and_exports(pretrained, corpus, family, cli):
    shutil.copytree(pretrained[family].name[3:], "original")
    config = {
        "text": corpus,
        "model": "hf:original",
        "seq_len": 16,
        "max_steps": 6,
        "sample_length": 3,
        "device": "cpu",
    }
    whole, paused = labml_lm.train(config), labml_lm.train(config, stop_after_steps=3)
    assert (whole.config["optimizer.optimizer"], whole.config["optimizer.learning_rate"]) == ("AdamW", 5e-5)
    assert whole.metrics["loss.valid"].values[-1] < whole.metrics["loss.valid"].values[0]
    shutil.rmtree("original")  # a run holds all that it needs
    assert_same_weights(labml_lm.resume(paused), whole)
    assert cli("export", whole.path, "--out", "exported").status == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("exported")
    ids = transformers.AutoTokenizer.from_pretrained("exported")("the old king sees", return_tensors="pt").input_ids
    with torch.no_grad():
        assert labml_lm.load(whole, device="cpu").score("the old king sees").loss == pytest.approx(
            model(ids, labels=ids).loss.item(), abs=1e-4
        )


def test_a_masked_model_fine_tunes_as_a_diffusion_model(pretrained, corpus):
    config = {"text": corpus, "model": pretrained["bert"].name, "seq_len": 16, "max_steps": 4, "sample_length": 4}
    run = labml_lm.train(config, objective="diffusion")
    lm = labml_lm.load(run, checkpoint="last")
    assert lm.evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)
    tokens = lm.generate("the", max_new_tokens=40, temperature=50.0).tokens
    assert lm.predictor.mask_id not in tokens
    assert max(tokens) < len(lm.tokenizer)
    with pytest.raises(UserError, match="objective=diffusion"):
        labml_lm.train(config)


def test_a_pretrained_tokenizer_works_alone(pretrained, config):
    run = labml_lm.train(config, tokenizer=pretrained["gpt2"].name)
    reference = transformers.AutoTokenizer.from_pretrained(pretrained["gpt2"].name[3:])
    assert labml_lm.load(run).encode("a red bird") == reference("a red bird").input_ids
    assert run.valid.bits_per_byte


def test_a_folder_without_a_model_is_refused(project):
    with pytest.raises(UserError, match="Cannot load hf:"):
        labml_lm.load(f"hf:{project}")


def test_a_hugging_face_folder_is_not_taken_for_a_damaged_run(pretrained):
    with pytest.raises(UserError, match="Write hf:"):
        labml_lm.load(pretrained["gpt2"].name.removeprefix("hf:"))


def test_no_kernel_comes_from_the_hub_even_if_a_model_asks_for_one(pretrained):
    folder = Path(shutil.copytree(pretrained["llama"].name.removeprefix("hf:"), "model"))
    write(
        folder / "config.json", json.dumps(read_json(folder / "config.json") | {"attn_implementation": "nobody/kernel"})
    )
    lm = labml_lm.load("hf:model", device="cpu")
    assert not lm.predictor.plain.inner.use_kernels
    assert lm.predictor.plain.inner.config._attn_implementation == "sdpa"
    assert (
        lm.score("the red cat").loss == labml_lm.load(pretrained["llama"].name, device="cpu").score("the red cat").loss
    )
