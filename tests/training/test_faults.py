import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, as_arguments, assert_same_weights, command, read_json, run_process, story, write

import labml_lm
from labml_lm import Every, LMConfigs, UserError
from labml_lm.caller import ENDING_SIGNALS

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


class Signalled(LMConfigs):
    number: int = 0

    def other_metrics(self, output, target):
        if self.progress.steps == 5 and self.mode.is_train and self.number:
            signal.raise_signal(self.number)


@pytest.mark.parametrize("number", [signal.SIGINT, *ENDING_SIGNALS])
def test_signals_save_and_stop(config, number):
    before = signal.signal(number, signal.default_int_handler)  # the tests themselves may run under nohup
    ending = (KeyboardInterrupt, "step 5, and saved.*configs=Signalled")
    kind, message = ending if number == signal.SIGINT else (SystemExit, str(128 + number))
    with pytest.raises(kind, match=message):
        labml_lm.train(config, configs=Signalled, number=int(number))
    run = labml_lm.find_run("latest")
    assert (run.status, run.steps, signal.signal(number, before)) == ("interrupted", 5, signal.default_int_handler)
    assert_same_weights(labml_lm.resume(run, configs=Signalled), labml_lm.train(config))


def test_ctrl_c_in_the_last_step_stops_a_loop_over_configs_too(config):
    with pytest.raises(KeyboardInterrupt, match="had finished") as ending:
        labml_lm.train(config, configs=Signalled, number=int(signal.SIGINT), max_steps=5)
    assert ending.value.run.status == "finished"


def test_a_command_prints_the_run_that_ctrl_c_stopped(config, cli):
    code = "from labml_lm import LMConfigs\nimport signal\nclass C(LMConfigs):\n    def other_metrics(self, *_):\n"
    module = write("stopping.py", code + "        signal.raise_signal(signal.SIGINT)\n")
    result = cli("train", *as_arguments(config), "--user-module", module, "--json")
    assert (result.status, json.loads(result.out)["status"]) == (130, "interrupted") and "labml-lm resume" in result.err


@posix
def test_under_nohup_a_closed_terminal_stops_nothing(config):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert labml_lm.train(config, configs=Signalled, number=int(signal.SIGHUP)).status == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


@posix
@pytest.mark.parametrize("stream", ["stderr", "stdout"])
def test_a_closed_pipe_saves_and_stops(config, monkeypatch, stream):
    class Talking(LMConfigs):
        def other_metrics(self, output, target):
            if self.progress.steps == 5 and self.mode.is_train:
                os.close(reader)
                print("a hook's own line", file=getattr(sys, stream), flush=True)

    reader, writer = os.pipe()
    with open(writer, "w") as pipe, monkeypatch.context() as patch, pytest.raises(SystemExit, match="141"):
        patch.setattr(sys, stream, pipe)
        labml_lm.train(config, configs=Talking)
    assert labml_lm.find_run("latest").steps == 5
    assert_same_weights(labml_lm.resume("latest", configs=Signalled), labml_lm.train(config))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_log_stops_no_training_and_a_full_stdout_gets_a_message(config, monkeypatch, cli):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        assert labml_lm.train(config).status == "finished"
    for device, argument, message in (
        ("full", "runs", "No space"),
        ("full", "--help", "No space"),
        ("", "runs", "is closed"),
    ):
        stdout = open("/dev/full", "w") if device else None  # noqa: SIM115
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stdout)
            found = cli(argument)
        assert found.status == 2 and message in found.err


@pytest.mark.parametrize("part", ["displays.Terminal.line", "writers.TensorBoard.write", "writers.TensorBoard.close"])
def test_a_failing_display_costs_no_training(config, monkeypatch, part):
    monkeypatch.setattr(f"labml_lm.reporting.{part}", lambda *_: 1 / 0)
    assert labml_lm.train(config, writers=["tensorboard"]).status == "finished"


def test_a_reader_on_windows_costs_no_checkpoint(config, monkeypatch):
    paused, replace = labml_lm.train(config, stop_after_steps=2), os.replace

    held = {"last.safetensors", "status.json"}

    def as_on_windows(source, target):
        if held & {Path(source).name, Path(target).name}:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", as_on_windows)
        patch.setattr("labml_lm.storage._READER_SECONDS", 0)
        for step in (5, 7):  # the second time, a reader has the stand-in open
            assert labml_lm.resume(paused, stop_after_steps=step).steps == step
            assert labml_lm.load(paused, checkpoint="last").origin["step"] == step
            held = {"last.safetensors.new"}
    assert_same_weights(labml_lm.resume(paused), labml_lm.train(config))
    assert not list(paused.path.rglob("*.new"))


@posix
def test_a_deleted_working_directory_gets_a_message(config, cli, monkeypatch, project):
    (project / "gone").mkdir()
    monkeypatch.chdir("gone")
    (project / "gone").rmdir()
    assert "has been deleted" in cli("runs").err
    with pytest.raises(UserError, match="has been deleted"):
        labml_lm.train(config)


@posix
def test_a_running_run_is_readable_and_locked_and_a_killed_one_resumes(config):
    process = subprocess.Popen(
        command("train", *as_arguments(config | {"max_steps": 10**6, "valid_every": 3})),
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        next(line for line in process.stderr if "step 9 " in line)
        run = labml_lm.find_run("latest")
        assert run.status == "running"
        assert len(run.metrics["loss.valid"].steps) >= 3
        with pytest.raises(UserError, match="Another process is training"):
            labml_lm.resume(run)
    finally:
        process.kill()
        process.communicate()
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"loss.train": 1')
    killed = labml_lm.find_run("latest")
    assert killed.status == "killed"
    assert killed.plot().axes[0].lines
    resumed = labml_lm.resume(killed, stop_after_steps=killed.steps + 10)
    steps = [
        row["step"]
        for row in map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
        if "loss.train" in row
    ]
    assert steps == sorted(set(steps))
    assert steps[-1] == resumed.tokens


@posix
def test_random_kills_change_nothing():
    result = run_process([sys.executable, ROOT / "benchmarks/soak.py", "--kills", "2"])
    assert result.returncode == 0, result.stdout + result.stderr


@posix
def test_a_full_disk_leaves_the_checkpoint_before(config):
    import resource

    paused, limits = labml_lm.train(config, stop_after_steps=4), resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = Every(5, lambda c: resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1])))
    try:
        with pytest.raises(UserError, match=r"Cannot write.*safetensors.*room"):
            labml_lm.resume(paused, save_every=5, callbacks=[fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(paused.path / "checkpoints")) == ["best.safetensors", "last.safetensors"]
    assert_same_weights(labml_lm.resume(paused, callbacks=[]), labml_lm.train(config))


@pytest.mark.parametrize("blocked", ["logs", "data"])
def test_a_folder_that_cannot_be_written_is_named(config, blocked):
    write(blocked, "a file in the way, which stops root too")
    with pytest.raises(UserError, match=f"Cannot write.*{blocked}"):
        labml_lm.train(config)


@pytest.mark.parametrize(
    "damage",
    [lambda content: content[:-100], lambda content: content[:-1] + bytes([content[-1] ^ 1])],
    ids=["cut", "flipped"],
)
def test_a_damaged_checkpoint_is_refused_and_the_other_still_loads(config, damage):
    run = labml_lm.train(config, stop_after_steps=4)
    path, metrics = run.path / "checkpoints/last.safetensors", run.metrics
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"last.safetensors is damaged.*--checkpoint best"):
        labml_lm.resume(run)
    assert labml_lm.load(run).generate("a").text
    assert run.metrics == metrics


def test_a_newer_format_is_refused(config):
    path = labml_lm.train(config).path / "config.json"
    path.write_text(json.dumps(read_json(path) | {"format": 99}))
    with pytest.raises(UserError, match=r"newer.*Upgrade"):
        labml_lm.load("latest")
    assert [run.status for run in labml_lm.list_runs()] == ["unreadable"]


def test_a_run_with_half_a_config_keeps_no_other_from_loading(config):
    run = labml_lm.train(config)
    write("logs/other/run/config.json", '{"format": 2}')
    assert labml_lm.load().origin["run"] == run.run


def test_a_changed_corpus_stops_a_resume_and_a_copy_does_not(config):
    run = labml_lm.train(config, text=write("a.txt", story()), stop_after_steps=4)
    write("a.txt", story(seed=1))
    with pytest.raises(UserError, match="corpus has changed"):
        labml_lm.resume(run)
    with pytest.raises(UserError, match="corpus has changed"):
        labml_lm.load(run).evaluate()
    assert_same_weights(
        labml_lm.resume(run, text=write("b.txt", "\ufeff" + story().replace("\n", "\r\n"))), labml_lm.train(config)
    )


def test_running_out_of_memory_gets_advice(config):
    class Greedy(LMConfigs):
        def loss(self, batch):
            return batch[0].new_empty(2**55)

    with pytest.raises(UserError, match="accumulation_steps"):
        labml_lm.train(config, configs=Greedy)


def test_runs_go_to_the_marked_project_root(config, monkeypatch, project):
    write(".labml.yaml", "")
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    assert labml_lm.train(config).path.parent == project / "logs/story"


def test_a_slip_in_a_callback_costs_no_training(config):
    with pytest.raises(ZeroDivisionError):
        labml_lm.train(config, valid_every=100, callbacks=[Every(7, lambda c: 1 / 0)])
    resumed = labml_lm.resume("latest", callbacks=[Every(7, lambda c: 1 / 0)])
    assert_same_weights(resumed, labml_lm.train(config))


def test_a_slip_in_validation_costs_no_training(config):
    class Slipping(LMConfigs):
        def other_metrics(self, output, target):
            assert self.mode.is_train

    with pytest.raises(AssertionError):
        labml_lm.train(config, configs=Slipping, valid_every=7)
    assert labml_lm.load(checkpoint="last").origin["step"] == 7


def test_a_resume_that_cannot_be_exact_leaves_the_run_alone(config):
    unsaved, paused = labml_lm.train(config, is_save_models=False), labml_lm.train(config, stop_after_steps=2)
    before = [(run.metrics, run.config) for run in (unsaved, paused)]
    with pytest.raises(UserError, match="no last checkpoint"):
        labml_lm.resume(unsaved, max_steps=20)
    with pytest.raises(UserError, match=r"optimizer\.optimizer cannot change"):
        labml_lm.resume(paused, optimizer="AdamW")
    assert [(run.metrics, run.config) for run in map(labml_lm.find_run, (unsaved, paused))] == before
