"""Real processes under torchrun, on loopback. Each launch does several things, since starting one is what costs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same_weights, read_json, run_process, sentences, write

import labml_lm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun is tested on Linux")
OWN_PARTS = "dict(norm=lambda layer: torch.nn.LayerNorm(32), feed_forward=lambda layer: torch.nn.Linear(32, 32))"


def torchrun(script, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = write("script.py", f"import json, os, signal, labml_lm, torch\nfrom pathlib import Path\n{script}")
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        *flags,
        path,
    ]


def only_run(name):
    [folder] = Path("logs", name).iterdir()
    return labml_lm.find_run(folder)


@pytest.mark.parametrize("count", [2, 3])
def test_the_number_of_processes_changes_nothing(config, count, pair_run):
    config |= {
        "optimizer": "SGD",
        "batch_size": 7,
        "max_steps": 6,
    }  # rows divide unevenly, and validation has two batches
    variants = {
        "plain": {"match_model": True, "pointer": True, "sampled_softmax": 8},
        "lstm": {"model": "lstm"},
        "sparse": {"model": "lstm", "batch_size": 4, "accumulation_steps": 4, "parallel": "fsdp"},
        "diffusion": {"objective": "diffusion"},
        "fsdp": {"parallel": "fsdp", "optimizer": "Muon", "match_model": True, "pointer": True, "sampled_softmax": 8},
    }
    variants = {name: variants[name] for name in (variants if count == 2 else ("plain", "sparse"))}
    parallel = "ddp" if count == 2 else "fsdp"
    paused = labml_lm.train(config, stop_after_steps=2, name="one")
    result = run_process(torchrun(f"""
config = {config!r}
for name, keys in {variants!r}.items():
    labml_lm.train(config | keys, name=name, stop_after_steps=4)
labml_lm.train(config, **{OWN_PARTS}, parallel={parallel!r}, name="parts")
labml_lm.resume({str(paused.path)!r})
note = labml_lm.Every(1, lambda c: print("called", c.progress.steps))
timed = labml_lm.train(config | {{"max_steps": None, "max_seconds": 0.3}}, name="timed", callbacks=[note])
lm = labml_lm.load({str(paused.path)!r}, device="cpu")
found = [lm.evaluate(max_tokens=64).total_loss, lm.index(out="store").knn_lambda, timed.steps]
found.append(labml_lm.load({str(pair_run.path)!r}).translate({sentences(9, 1)!r}, max_tokens=20).hypotheses)
Path(f"rank{{os.environ['RANK']}}.json").write_text(json.dumps(found))
""", f"--nproc-per-node={count}"))  # fmt: skip
    assert result.returncode == 0, result.stderr
    for name, keys in variants.items():
        alone, together = labml_lm.train(config | keys, stop_after_steps=4), only_run(name)
        assert together.valid.loss == pytest.approx(alone.valid.loss, abs=1e-4)
        assert (together.valid.tokens, together.tokens) == (alone.valid.tokens, alone.tokens)
        assert together.metrics["loss.train"].values == pytest.approx(alone.metrics["loss.train"].values, abs=1e-4)
        assert_same_weights(labml_lm.resume(together), labml_lm.resume(alone), 2e-3 if name == "fsdp" else 1e-5)
    with_parts = labml_lm.train(config, **eval(OWN_PARTS, {"torch": torch}))
    assert_same_weights(only_run("parts"), with_parts, 1e-5)
    assert_same_weights(paused, labml_lm.train(config), 1e-5)
    lm, timed = labml_lm.load(paused, device="cpu"), only_run("timed")
    expected = [pytest.approx(lm.evaluate().total_loss), lm.index(out="alone").knn_lambda, timed.steps]
    expected.append(labml_lm.load(pair_run).translate(sentences(9, 1)).hypotheses)
    assert [read_json(f"rank{rank}.json") for rank in range(count)] == [expected] * count
    assert result.stdout.split("\n")[:-1] == [f"called {step + 1}" for step in range(timed.steps)]
    assert result.stderr.count("100%  step") == 3


def test_two_machines_go_on_after_a_worker_is_killed(config):
    config |= {"optimizer": "SGD", "save_every": 2, "valid_every": 100}
    launch = torchrun(f"""
class Configs(labml_lm.LMConfigs):
    def other_metrics(self, output, target):
        if os.environ["RANK"] == "1" and self.mode.is_train:
            with open("steps", "a") as file:
                print(self.progress.steps, file=file)
            if self.progress.steps == 7 and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
labml_lm.train({config!r}, configs=Configs, name="job")
""", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=2")  # fmt: skip
    nodes = [subprocess.Popen([*launch[:-1], f"--node-rank={rank}", launch[-1]], env=os.environ) for rank in (0, 1)]
    try:
        assert [node.wait(150) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert Path("steps").read_text().split() == [str(step) for step in [*range(1, 8), *range(7, 13)]]
    assert_same_weights(only_run("job"), labml_lm.train(config), 1e-5)


def test_a_restart_never_takes_over_the_run_of_an_earlier_job(config):
    launch = torchrun(f"""
if Path("logs").exists() and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise SystemExit(1)
import subprocess, sys
for _ in range(1 + (not Path("logs").exists())):  # as a shell script under `torchrun --no-python` would
    subprocess.run([sys.executable, "-c", {f"import labml_lm; labml_lm.train({config!r})"!r}], check=True)
""", "--max-restarts=1", "--rdzv-id=same")  # fmt: skip
    assert [run_process(launch).returncode for _ in range(2)] == [0, 0]
    assert [run.steps for run in labml_lm.list_runs()] == [12, 12, 12]
