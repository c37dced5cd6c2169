"""The guards for accelerators and other systems, as far as a CPU under Linux can stand in for them."""

import copy
import ctypes
import platform
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from support import assert_same_weights, run_process, story
from torch import nn

import labml_lm
from labml_lm import UserError, devices
from labml_lm.configs import placement
from labml_lm.configs.placement import known_faults
from labml_lm.models import packing, probes
from labml_lm.models.interface import View
from labml_lm.models.lstm import LSTM
from labml_lm.models.transformer import Transformer
from labml_lm.retrieval import faiss_index
from labml_lm.training import cuda_graphs

OTHER = torch.device("cpu", 1)  # computes as the CPU does, but is not the CPU to us, so it gets the trial


class Faulty(nn.Module):
    """On the other device, its outputs are right and one gradient is 40% too large."""

    def __init__(self, is_wrong=True):
        super().__init__()
        self.embedding, self.dropout, self.head = nn.Embedding(30, 8), nn.Dropout(0.5), nn.Linear(8, 30)
        nn.init.zeros_(self.head.weight)  # which would hide every gradient before it
        self.is_wrong, self.error = is_wrong, 0.0

    def to(self, device):
        self.error = 0.4 * (device == OTHER and self.is_wrong)
        return super().to(device)

    def forward(self, data):
        x = self.dropout(self.embedding(data))
        return self.head(x + self.error * (x - x.detach())), None


@pytest.fixture
def accelerator(monkeypatch):
    """Makes a device the one that `auto` and `mps` mean."""

    def use(device):
        monkeypatch.setattr(probes, "pick_device", lambda name, *_: device if name != "cpu" else devices.CPU)
        monkeypatch.setattr("labml_lm.configs.keys.device_problem", lambda name: None)

    return use


def test_a_wrong_gradient_sends_auto_to_the_cpu_and_refuses_a_named_device(config, accelerator, capsys):
    accelerator(OTHER)
    labml_lm.train(config, model=Faulty(is_wrong=False), device="auto")
    assert "parameters on cpu:1 " in capsys.readouterr().err
    model = Faulty()
    labml_lm.train(config, model=model, device="auto")
    said = capsys.readouterr().err
    assert "not cpu:1: its gradient of embedding.weight is" in said and "parameters on cpu " in said and not model.error
    with pytest.raises(UserError, match=r"cpu:1 cannot be used: its gradient"):
        labml_lm.train(config, model=Faulty(), device="mps")


def test_a_device_that_cannot_run_a_step_is_not_used(config, run, accelerator, capsys, pretrained):
    accelerator(torch.device("meta"))  # it is there, and computes nothing, as a card that torch has no kernels for
    assert_same_weights(labml_lm.train(config, device="auto"), labml_lm.train(config))
    assert "a small step fails there" in capsys.readouterr().err
    for model in (run, pretrained["gpt2"].name):
        assert labml_lm.load(model).predictor.device == devices.CPU
        with pytest.raises(UserError, match="meta cannot be used"):
            labml_lm.load(model, device="mps")


def test_right_models_pass_the_trial_as_themselves(pretrained):
    from labml_lm.models.huggingface import HuggingFace

    models = [Transformer(30, 32, 2, 2, dropout=0.1, ngram_rows=9), LSTM(30, 16, 2, 0.3)]
    for model in [*models, *(HuggingFace.load(pretrained[family].name) for family in ("gpt2", "llama"))]:
        assert probes._trial(model, torch.arange(16).view(8, 2), OTHER) is None


def test_a_model_that_keeps_a_mask_for_its_device_passes():
    class Masked(Faulty):
        mask = None

        def forward(self, data):
            self.mask = self.error if self.mask is None else self.mask
            assert self.mask == self.error, "the mask is on another device"
            return super().forward(data)

    assert "gradient" in probes.model_fault(Masked(), OTHER, 30, 8)  # so it got as far as the comparison
    used = Masked()
    used(torch.zeros(1, 1, dtype=torch.long))
    assert probes.model_fault(used, OTHER, 30, 8) is None  # which says nothing of the device


def test_auto_never_takes_mps_and_processes_never_share_a_device(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (devices.pick_device("auto", use_cuda=False).type, devices.pick_device("mps").type) == ("cpu", "mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.pick_device("auto") == devices.CPU
    for name, value in {"MASTER_ADDR": "localhost", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    for name, message in (("mps", "cannot share their gradients"), ("cuda:0", "on one GPU")):
        with pytest.raises(UserError, match=message):
            devices.pick_device(name)


@pytest.mark.parametrize(
    ("device", "model", "keys", "version", "message"),
    [
        ("mps", Transformer(9, 8, 1, 2, dropout=0.1), {"activation_checkpointing": True}, "2.14", "checkpointing"),
        ("mps", Transformer(9, 8, 1, 2), {"activation_checkpointing": True}, "2.13", None),
        ("mps", LSTM(9, 8, 2, 0.1), {}, "2.14", "LSTM with dropout"),
        ("mps", LSTM(9, 8, 2), {"precision": "bfloat16"}, "2.12", "bfloat16"),
        ("mps", LSTM(9, 8, 2), {"n_tokens": 50_257}, "2.13", "32,768"),
        ("mps", LSTM(9, 8, 2), {"seq_len": 8192}, "2.13", "32,768"),
        ("mps", LSTM(9, 8, 2), {"seq_len": 8192, "precision": "bfloat16"}, "2.14", None),
        ("cuda", LSTM(9, 8, 1), {"parallel": "fsdp"}, "2.13", "parallel=ddp"),
        ("cuda", LSTM(9, 8, 2, 0.1), {}, "2.13", None),
    ],
    ids=range(9),
)
def test_combinations_that_are_known_to_be_wrong_are_refused(monkeypatch, device, model, keys, version, message):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr("labml_lm.processes.count", lambda: 2)
    usual = {"n_tokens": 9, "seq_len": 8, "batch_size": 8, "accumulation_steps": 1, "precision": "auto"}
    c = SimpleNamespace(**usual | {"parallel": "ddp", "activation_checkpointing": False} | keys)
    assert [message in fault for fault in known_faults(c, model, torch.device(device))] == [True] * bool(message)


@pytest.fixture
def compiler(monkeypatch):
    """Gives torch.compile another back end, since its own takes a minute."""
    compile_with = torch.compile
    yield lambda backend: monkeypatch.setattr(
        torch, "compile", lambda function: compile_with(function, backend=backend)
    )
    torch.compiler.reset()


def test_compiling_is_off_the_clock(config, compiler, monkeypatch):
    now, hours = time.perf_counter, []
    monkeypatch.setattr(
        "labml_lm.training.schedule.time", SimpleNamespace(perf_counter=lambda: now() + 3600 * len(hours))
    )
    compiler(lambda graph, inputs: hours.append(1) or graph)
    run = labml_lm.train(config, compile=True, max_seconds=600, valid_every=6)
    assert hours and run.steps == 12 and run.train_seconds < 600


def test_a_compiled_model_can_be_copied_and_is_left_as_it_was(config, compiler):
    compiler("eager")
    model, copies, data = Faulty(is_wrong=False), [], torch.zeros(2, 1, dtype=torch.long)
    keep = labml_lm.Every(4, lambda c: copies.append((copy.deepcopy(c.model), c.model(data)[0])))
    labml_lm.train(config, model=model, compile=True, callbacks=[keep], valid_every=99)
    assert "forward" not in vars(model) and not copies[0][1].equal(copies[-1][1])
    assert all(copied(data)[0].equal(output) for copied, output in copies)


def test_a_compiler_that_fails_is_done_without_unless_it_was_asked_for(config, compiler, capsys, monkeypatch):
    def without_triton(graph, inputs):
        raise OSError("no C compiler")

    compiler(without_triton)
    monkeypatch.setattr("labml_lm.configs.assembly.compiling_pays", lambda *_: True)  # as for a long run on CUDA
    assert_same_weights(labml_lm.train(config), labml_lm.train(config, compile=False))
    assert "Training goes on without it" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"torch\.compile does not work here"):
        labml_lm.train(config, compile=True)


@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("AMD EPYC", ["avx512_bf16"], True),
        ("AMD Ryzen 7", ["avx2"], False),
        ("Intel Xeon", ["avx512_bf16"], False),
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], True),
        ("Apple M2", ["bf16"], False),
    ],
)
def test_a_cpu_gets_bfloat16_only_where_that_is_faster(name, features, expected, monkeypatch):
    assert "cpu_name" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name} | dict.fromkeys(features, True))
    assert devices.has_fast_bfloat16(devices.CPU) == (expected and torch.backends.mkldnn.is_available())


def test_private_and_fused_calls_may_be_missing(config, monkeypatch, pretrained):
    expected = labml_lm.train(config), labml_lm.load(pretrained["padded"].name).score("the old").logprob

    def gone(*arguments, **keywords):
        raise RuntimeError("not in this torch")

    monkeypatch.setattr(torch, "_fused_adamw_", gone), monkeypatch.setattr(torch, "_fused_adam_", gone)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", gone)
    probed = (devices.has_fused_adam, packing._can_pack)
    try:
        [probe.cache_clear() for probe in probed]
        assert labml_lm.train(config).valid.loss == pytest.approx(expected[0].valid.loss, abs=1e-3)
        assert labml_lm.train(config, optimizer="AdamW").steps == 12
        assert labml_lm.load(pretrained["padded"].name).score("the old").logprob == pytest.approx(expected[1], abs=1e-3)
    finally:
        [probe.cache_clear() for probe in probed]


def test_a_mask_of_padding_is_contiguous():
    view = View(real=torch.ones(5, 3, dtype=torch.bool).T)  # as labml's layout gives it
    assert view.additive(view.allowed(5, 5, devices.CPU, causal=False), torch.float32).is_contiguous()


def test_windows_words_for_no_memory_get_the_advice():
    with pytest.raises(UserError, match="accumulation_steps"), devices.advising_on_memory():
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.")


def test_an_older_glibc_gets_a_threshold_that_it_takes(monkeypatch):
    taken = {}

    def mallopt(parameter, value):
        return int(not (parameter == -3 and value > 32 << 20) and not taken.update({parameter: value}))

    (
        monkeypatch.setattr(platform, "system", lambda: "Linux"),
        monkeypatch.setattr(platform, "libc_ver", lambda: ["glibc"]),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(mallopt=mallopt))
    devices._keep_freed_memory.__wrapped__()
    assert taken == {-3: 32 << 20, -1: 512 << 20}


def test_faiss_works_from_a_process_of_its_own_as_on_macos(run, monkeypatch):
    expected = labml_lm.load(run).index(out="here", max_entries=300)
    loss = labml_lm.load(run).evaluate(text=story(2), datastore=expected, knn_lambda=0.5).loss
    monkeypatch.setattr(faiss_index, "NEEDS_OWN_PROCESS", True)
    monkeypatch.setitem(sys.modules, "faiss", None)  # this process must not load it
    lm = labml_lm.load(run)
    store = lm.index(out="größer 語", max_entries=300)
    assert store.loss_after == expected.loss_after
    assert lm.evaluate(text=story(2), datastore=store, knn_lambda=0.5).loss == pytest.approx(loss)
    script = "import sys, labml_lm.retrieval.faiss_index; sys.exit('torch' in sys.modules)"
    assert run_process([sys.executable, "-c", script]).returncode == 0


@pytest.mark.skipif(not devices.needs_to_ask_for_huge_pages(), reason="huge pages are not given on request")
def test_large_tensors_are_marked_for_huge_pages_and_the_environment_is_left_alone():
    script = """
import os, re, labml_lm, torch
labml_lm.train
kept = torch.empty(1 << 22)
print(bool(re.search(r"VmFlags:.* hg", open("/proc/self/smaps").read())), "THP_MEM_ALLOC_ENABLE" in os.environ)
"""
    assert run_process([sys.executable, "-c", script]).stdout.split() == ["True", "False"]


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({}, torch.float32),
        ({"seq_len": 256}, torch.bfloat16),
        ({"d_model": 128}, torch.bfloat16),
        ({"seq_len": 256, "model": "lstm"}, torch.float32),
    ],
    ids=str,
)
def test_a_cpu_with_bfloat16_uses_it_once_a_step_has_enough_work(corpus, monkeypatch, keys, dtype):
    monkeypatch.setattr(placement, "has_fast_bfloat16", lambda device: True)
    conf = labml_lm.LMConfigs()
    conf._set_values({"text": corpus, "preset": "tiny"} | keys)
    assert placement.training_dtype(conf) == dtype


@pytest.mark.parametrize(
    "keys",
    [{"accumulation_steps": 3}, {"objective": "diffusion"}, {"tokenizer": "bpe", "sampled_softmax": 16}],
    ids=str,
)
def test_the_step_for_cuda_graphs_trains_as_the_plain_one(config, keys, monkeypatch):
    """All but the recording, which needs a GPU."""
    config |= keys | {"optimizer": "SGD", "valid_every": 99}
    plain, calls = labml_lm.train(config), []
    monkeypatch.setattr("labml_lm.configs.assembly.can_be_replayed", lambda c: True)
    monkeypatch.setattr(cuda_graphs, "Replayed", lambda function: lambda *batch: calls.append(1) or function(*batch))
    graphed = labml_lm.train(config)
    assert len(calls) == 11 * keys.get("accumulation_steps", 1)  # the last step is observed
    assert_same_weights(graphed, plain, 1e-5)
    for name in ("loss.train", "accuracy.train", "grad_norm"):
        assert graphed.metrics[name].values == pytest.approx(plain.metrics[name].values, abs=1e-4)
