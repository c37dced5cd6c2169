"""The user knows which model answered."""

import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, TINY, as_arguments, read_json, story, write

import labml_lm
from labml_lm import UserError
from labml_lm.labml_fixes import project_folders
from labml_lm.launch import run_name

MODEL = """
from labml.configs import option
from torch import nn
from labml_lm import LMConfigs

class Bigram(nn.Module):
    def __init__(self, n_tokens, scale):
        super().__init__()
        self.table, self.scale = nn.Embedding(n_tokens, n_tokens), scale

    def forward(self, data):
        return self.table(data) * self.scale, None

class Mine(LMConfigs):
    scale: float = 1.0

@option(Mine.model)
def bigram(c):
    return Bigram(c.n_tokens, c.scale)
"""


@pytest.fixture
def overfitted():
    """Its best weights are early ones, since the validation text is unlike the training text."""
    keys = {"text": write("a.txt", story(20)), "valid_text": write("b.txt", story(1)[:20] + story(20)[::-1])}
    return labml_lm.train(TINY | keys, max_steps=40, valid_every=5, stop_after_steps=30)


def test_the_best_stands_beside_the_last_and_commands_name_theirs(overfitted, cli):
    run = overfitted
    assert run.best_step < 30
    assert f"valid   loss {run.valid.loss:.4f}" in str(
        run
    ) and f"loss {run.best_loss:.4f} at step {run.best_step}" in str(run)
    for checkpoint, step in (("best", run.best_step), ("last", 30)):
        found = cli("evaluate", "latest", "--checkpoint", checkpoint, "--json")
        assert f"run {run.id[:8]} of a ({checkpoint} checkpoint, step {step})" in found.err
        assert {"run": run.run, "checkpoint": checkpoint, "step": step}.items() <= found.json["model"].items()


def test_the_best_is_measured_anew_when_the_measure_changes(overfitted):
    early = labml_lm.load(overfitted, valid_tokens=32).evaluate().loss
    assert early != pytest.approx(overfitted.best_loss, abs=0.01)
    run = labml_lm.resume(overfitted, valid_tokens=32)
    later = run.metrics["loss.valid"].values[6:]
    assert run.best_loss == pytest.approx(min(early, *later), abs=1e-4)
    assert labml_lm.load(run).evaluate().loss == pytest.approx(run.best_loss, abs=1e-4)


def test_latest_goes_by_a_stored_time_and_fits_the_command(config, pairs, cli):
    old = shutil.copytree(ROOT / "tests/data/format_1/run", "logs/old/run")
    write(Path(old, "run.yaml"), "trial_date: '2020-01-02'\ntrial_time: '10:00:00'\n")
    first, second = (labml_lm.train(config, stop_after_steps=1) for _ in range(2))
    paired, unsaved = (
        labml_lm.train(TINY | pairs, seq_len=99, max_steps=1),
        labml_lm.train(config, is_save_models=False),
    )
    for age, run in enumerate([Path(old), first.path, second.path, paired.path, unsaved.path]):
        os.utime(run / "config.json", (2e9 - age, 2e9 - age))  # as a copy may leave them
    assert [run.id for run in labml_lm.list_runs()] == ["run", first.id, second.id, paired.id, unsaved.id]
    assert labml_lm.find_run("latest").id == unsaved.id and labml_lm.load().origin["run"] == paired.run
    assert second.id[:8] in cli("generate", "latest", "--prompt", "a", "--max-new-tokens", 1).err
    labml_lm.resume(first)
    assert first.id[:8] in cli("generate", "latest", "--prompt", "a", "--max-new-tokens", 1).err
    assert paired.id[:8] in cli("translate", "latest", stdin="a\n").err


def test_latest_is_this_projects_after_a_visit_to_another(config, monkeypatch, project):
    runs = {}
    for name in "ba":
        (project / name).mkdir()
        monkeypatch.chdir(project / name)
        runs[name] = labml_lm.train(config, max_steps=1)
    for name in "ba":
        monkeypatch.chdir(project / name)
        assert labml_lm.find_run("latest").id == runs[name].id


def test_a_changed_tokenizer_is_noticed(config):
    run = labml_lm.train(config, tokenizer=lambda text: [*text], max_steps=1)
    assert labml_lm.load(run, tokenizer=list).encode("a")
    with pytest.raises(UserError, match="tokenizer's code has changed"):
        labml_lm.load(run, tokenizer=lambda text: [*text.lower()])


def test_changed_code_is_noticed(config, cli):
    (
        write("first.py", MODEL),
        write("same.py", MODEL + "\n# a comment"),
        write("other.py", MODEL.replace("* self", "* 2 * self")),
    )
    loss = cli("train", *as_arguments(config), "stop_after_steps=4", "--user-module", "first.py", "--json").json[
        "best_loss"
    ]
    assert cli("evaluate", "latest", "--user-module", "same.py", "--json").json["loss"] == pytest.approx(loss, abs=1e-4)
    assert cli("evaluate", "latest", "--user-module", "same.py", "scale=2").status == 0
    for command in ("evaluate", "resume"):
        assert "code has changed" in cli(command, "latest", "--user-module", "other.py").err
        assert cli(command, "latest", "--user-module", "other.py", "allow_code_change=true").status == 0


@pytest.mark.parametrize("name", ["tokenizers.py", "random.py", "my-model.v2.py"])
def test_a_user_module_may_have_any_name(config, cli, name):
    found = cli("train", *as_arguments(config), "--user-module", write(name, MODEL), "--json")
    assert read_json(Path(found.json["run"], "config.json"))["config"]["model"] == "bigram"


def test_every_command_that_ends_has_json(cli):
    commands = cli("--help").out.partition("Commands:")[2].split("\n")
    names = [line.split()[0] for line in commands if line.strip()]
    assert len(names) > 10
    assert [name for name in names if "--json" not in cli(name, "--help").out] == ["dashboard"]


def test_a_diffusion_model_of_pairs_scores_as_its_trainer_did(pairs):
    run = labml_lm.train(TINY | pairs, objective="diffusion", seq_len=128, max_steps=5, valid_every=9)
    assert labml_lm.load(run, checkpoint="last").evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)


def test_auto_stores_no_vocabulary_size_that_it_did_not_use(corpus, monkeypatch):
    from labml_lm.configs import auto, presets

    monkeypatch.setattr(auto, "LADDER", [auto.Rung(0, 0, 0, presets.TINY | {"vocab_size": 24576})])  # as `base` has
    assert labml_lm.train(text=corpus, tokenizer="bpe", max_seconds=0.01, device="cpu").config["vocab_size"] is None


def test_a_job_goes_on_in_its_folder_when_machines_join(config, monkeypatch):
    from labml_lm.labml_fixes import experiment

    def attempt(*agents, **keys):
        monkeypatch.setattr(experiment, "_job_marks", lambda: dict.fromkeys(agents, "attempt_0"))
        return labml_lm.train(config | keys)

    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "logs/attempt_0/0/error.json")
    first = attempt("a", stop_after_steps=4)
    assert attempt("a", "b").path == first.path
    assert attempt("c").path != first.path


@pytest.mark.parametrize("mark", [".labml.yaml", ".git", "pyproject.toml", "logs/.dashboard", "logs/a/b/config.json"])
def test_a_notebook_in_a_subfolder_shares_the_projects_runs(project, monkeypatch, mark):
    write(mark, "")
    monkeypatch.chdir(write("notebooks/deep/a.ipynb", "").parent)
    assert project_folders() == (project / "logs", project / "data")


@pytest.mark.parametrize(
    ("text", "name"),
    [("books/emma.txt.gz", "emma"), ("reviews/*.jsonl.zst", "reviews"), ("code/**/*.py", "code"), ("../*.txt", "lm")],
)
def test_a_run_is_named_after_its_text(text, name):
    assert run_name(None, {"text": text}) == name


def test_runs_in_the_home_folder_capture_no_project_and_a_folder_keeps_the_runs_that_it_has(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    for path in ("logs/a/b/config.json", "new/a.txt", "clone/.git", "clone/old/logs/a/b/config.json"):
        write(path, "")
    for folder in (project / "new", project / "clone/old"):
        monkeypatch.chdir(folder)
        assert project_folders()[0] == folder / "logs"
