import pytest
import torch
from labml.configs import option
from support import assert_same_weights, sentences

import labml_lm
from labml_lm import LMConfigs, UserError

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"model": "lstm"},
        {"objective": "diffusion"},
        {"match_model": True},
        {"optimizer": "AdamW", "dropout": 0.1},
        {"compile": True, "activation_checkpointing": True},
    ],
    ids=str,
)
def test_a_gpu_run_learns_resumes_and_agrees_with_the_cpu(config, keys):
    run = labml_lm.resume(
        labml_lm.train(config | keys, device="cuda", max_steps=60, stop_after_steps=20, accumulation_steps=2)
    )
    assert run.valid.loss < run.metrics["loss.train"].values[0] - 0.5
    on_gpu, on_cpu = (labml_lm.load(run, checkpoint="last", device=device) for device in ("cuda", "cpu"))
    assert on_gpu.evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)
    assert on_cpu.evaluate().loss == pytest.approx(run.valid.loss, abs=2e-3)
    settings = {"max_new_tokens": 50, "seed": 0, "top_p": 0.9}
    assert on_gpu.generate(["the", "a red"], **settings)[0].text[:8] == on_cpu.generate("the", **settings).text[:8]
    assert labml_lm.load(run, device="cuda", precision="bfloat16").generate("the").text


def test_float32_on_a_gpu_trains_as_the_cpu_does(config):
    config |= {"optimizer": "SGD", "precision": "float32"}
    assert_same_weights(labml_lm.train(config, device="cuda"), labml_lm.train(config), 1e-4)


@pytest.mark.parametrize("objective", ["autoregressive", "diffusion"])
def test_a_step_never_waits_for_the_gpu(config, objective):
    class Strict(LMConfigs):
        def step(self, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if self.mode.is_train and self.progress.steps > 1 else "default")
            try:
                super().step(batch, batch_idx)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    assert (
        labml_lm.train(
            config, configs=Strict, device="cuda", objective=objective, grad_norm_clip=1, valid_every=100
        ).steps
        == 12
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"accumulation_steps": 3, "dropout": 0.1},
        {"objective": "diffusion", "match_model": True},
        {"optimizer": "Muon", "precision": "bfloat16"},
        {"tokenizer": "bpe", "sampled_softmax": 16},
        {"text": None, "tokenizer": "whitespace", "seq_len": 64},
        {"text": None, "tokenizer": "whitespace", "seq_len": 64, "sampled_softmax": 6},
    ],
    ids=str,
)
def test_cuda_graphs_change_no_result(config, pairs, keys, monkeypatch):
    config |= {"device": "cuda", "precision": "float32", "optimizer": "SGD", "max_steps": 30, "n_layers": 2}
    config |= keys | (pairs if "text" in keys else {})
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    plain = labml_lm.train(config, compile=False)
    assert not replays
    graphed = labml_lm.train(config)
    assert len(replays) >= 15
    assert_same_weights(graphed, plain, 1e-5)
    assert graphed.metrics.keys() == plain.metrics.keys()
    for name in ("loss.train", "accuracy.train", "grad_norm"):
        assert graphed.metrics[name].values == pytest.approx(plain.metrics[name].values, abs=1e-4)


def test_cuda_graphs_follow_an_optimizer_that_replaces_the_weights(config):
    class Replacing(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.data = parameter.data - group["lr"] * parameter.grad

    class Own(LMConfigs):
        pass

    @option(Own.optimizer)
    def replacing(c):
        return Replacing(c.model.parameters(), lr=0.1)

    config |= {"device": "cuda", "precision": "float32", "optimizer": "replacing", "valid_every": 99}
    graphed, plain = (labml_lm.train(config, configs=Own, compile=choice) for choice in (None, False))
    assert_same_weights(graphed, plain, 1e-5)


def test_running_out_of_gpu_memory_gets_advice(config):
    with pytest.raises(UserError, match="accumulation_steps"):
        labml_lm.train(config, device="cuda", d_model=4096, seq_len=1024, batch_size=20_000)


def test_other_models_decode_on_a_gpu_as_on_the_cpu(pretrained, pair_run):
    for family in ("gpt2", "llama"):
        on_gpu, on_cpu = (labml_lm.load(pretrained[family].name, device=device) for device in ("cuda", "cpu"))
        for settings in ({"temperature": 0, "repetition_penalty": 1.3}, {"beams": 3, "no_repeat_ngram": 2}):
            first, second = (lm.generate(["the", "a red dog"], max_new_tokens=9, **settings) for lm in (on_gpu, on_cpu))
            assert [sample.tokens for sample in first] == [sample.tokens for sample in second]
        assert on_gpu.score([[-1, 5, 6, 7]]).item() == pytest.approx(on_cpu.score([[5, 6, 7]]).item(), abs=1e-3)
    for model in (pair_run, pretrained["t5"].name):
        on_gpu, on_cpu = (
            labml_lm.load(model, device=device).translate(sentences(4), alignment=True) for device in ("cuda", "cpu")
        )
        assert on_gpu.hypotheses == on_cpu.hypotheses


def test_retrieval_works_from_a_gpu(run):
    pytest.importorskip("faiss")
    lm = labml_lm.load(run, device="cuda")
    store = lm.index(out="store")
    assert lm.evaluate(datastore=store).loss == pytest.approx(store.loss_after, abs=1e-3)
    assert lm.generate("the", datastore=store, knn_lambda=0.5, beams=2, max_new_tokens=5).text


def test_a_swapped_part_trains_and_a_grid_runs_on_a_gpu(config):
    config |= {"device": "cuda", "position_bias": lambda queries, keys: -0.1 * (queries[:, None] - keys).abs()}
    [row] = labml_lm.compare(config, {"norm": [lambda layer: torch.nn.RMSNorm(32)]}, seeds=2).rows
    assert not row.failures and row.mean < 2


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_chats_fine_tune_on_a_gpu_as_on_the_cpu(chat_model, chats, lora_rank):
    keys = {"model": chat_model.name, "text": chats, "lora_rank": lora_rank, "max_steps": 6}
    expected = labml_lm.train(keys, device="cpu", precision="float32").valid.loss
    assert labml_lm.train(keys, device="cuda", precision="float32").valid.loss == pytest.approx(expected, abs=2e-3)
    run = labml_lm.train(keys, device="cuda")
    assert run.valid.loss == pytest.approx(expected, abs=0.1)
    replies = [labml_lm.load(run, device=device).chat("a cat", temperature=0).tokens[:4] for device in ("cuda", "cpu")]
    assert replies[0] == replies[1]
