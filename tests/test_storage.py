"""Only our own files are overwritten, each output is whole or absent, and a run can be shared."""

import json
import os
import socket
import stat
import subprocess
from pathlib import Path

import pytest
import torch
from support import read_json, story, write

import labml_lm
from labml_lm import UserError

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and limits")


@pytest.fixture
def tuned(pretrained, corpus):
    return labml_lm.train(model=pretrained["llama"].name, text=corpus, seq_len=16, max_steps=1, device="cpu")


def test_a_run_holds_its_commit_and_nothing_of_other_files(config, monkeypatch):
    write(".env", "KEY=none\n")
    for step in (
        "init -q",
        "add .env",
        "-c user.name=a -c user.email=a@example.invalid commit -qm s3cret",
        "remote add origin https://me:s3cret@example.invalid/a.git",
    ):
        subprocess.run(["git", *step.split()], check=True)
    write(".env", "KEY=s3cret\n")
    monkeypatch.setenv("TOKEN", "s3cret")
    monkeypatch.setattr(socket, "gethostname", lambda: "s3cret")
    run = labml_lm.train(config, writers=["tensorboard", "wandb"])
    assert "WANDB_SERVICE" not in os.environ
    files = [path for path in run.path.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"s3cret" in path.read_bytes() or "s3cret" in path.name] == []
    assert not {"requirements.txt", "wandb-metadata.json", "source.diff"} & {path.name for path in files}
    assert "https://example.invalid/a.git" in (run.path / "run.yaml").read_text()
    [made_with] = read_json(run.path / "config.json")["made_with"]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    expected = {"labml_lm": labml_lm.__version__, "torch": torch.__version__, "commit": commit, "is_dirty": True}
    assert expected.items() <= made_with.items()


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "jpg", "webp"])
def test_a_plot_replaces_only_a_plot(run, suffix):
    figure, path = run.plot(), Path(f"plot.{suffix}")
    figure.set_size_inches(2, 1)
    figure.savefig(path)  # as the user's own figure would be
    before = path.read_bytes()
    with pytest.raises(UserError, match="is not a plot that labml_lm wrote"):
        figure.save(path)
    assert path.read_bytes() == before
    path.unlink()
    figure.save(path), figure.save(path)


def test_neighbours_replace_only_neighbours(lm):
    store, text = lm.index(out="store", max_entries=200), write("a.jsonl", json.dumps({"text": story(2)}))
    for path in (text, os.devnull):
        with pytest.raises(UserError, match="is not a list of neighbours"):
            lm.evaluate(text, datastore=store, dump_neighbors=path)
    assert read_json(text) == {"text": story(2)}
    for _ in range(2):
        lm.evaluate(text, datastore=store, dump_neighbors="found.jsonl")


def test_two_runs_with_one_save_dir_keep_their_samples(config):
    keys = config | {"samples": {"enabled": True, "every_n_steps": 4, "save_dir": "seen", "max_new_tokens": 2}}
    first, second = labml_lm.train(keys, stop_after_steps=4), labml_lm.train(keys)
    labml_lm.resume(first)
    for run, folder in ((first, Path("seen")), (second, Path("seen", second.id[:8]))):
        assert [read_json(path)["run"] for path in folder.glob("*.json")] == [run.id] * 3
    mine = write("mine/step_8.json", "a user's own")
    labml_lm.train(keys, **{"samples.save_dir": "mine"})
    assert mine.read_text() == "a user's own"


@pytest.mark.parametrize("content", ['{"steps": []}', "not JSON", "[]"])
def test_another_programs_folder_is_not_taken_for_a_datastore(lm, content):
    write("theirs/plan.json", content), write("theirs/datastore.json", content)
    for call in (lambda: lm.index(out="theirs"), lambda: lm.generate("a", datastore="theirs")):
        with pytest.raises(UserError, match=r"something else|not a datastore") as error:
            call()
        assert "delete" not in str(error.value).lower()
    assert sorted(os.listdir("theirs")) == ["datastore.json", "plan.json"]


@posix
def test_files_get_the_umasks_mode(request):
    request.getfixturevalue("pretrained")
    before = os.umask(0o027)
    try:
        run = request.getfixturevalue("tuned")
        files = [*run.path.glob("checkpoints/*"), *labml_lm.export(run, "out").iterdir()]
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_a_file_that_may_not_be_read_is_not_called_damaged(run, monkeypatch):
    opened = Path.open

    def as_another_user(path, *arguments, **keywords):  # permissions do not hold for root, whom CI may run as
        if path.suffix == ".safetensors":
            raise PermissionError(13, "Permission denied")
        return opened(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", as_another_user)
    with pytest.raises(UserError, match=r"^Cannot read .*permission denied"):
        labml_lm.load(run)


@posix
@pytest.mark.parametrize("exists", [False, True])
def test_an_export_is_whole_or_absent(tuned, cli, monkeypatch, exists):
    import resource

    Path("to/out" if exists else "to").mkdir(parents=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write.*room"):
            labml_lm.export(tuned, "to/out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("labml_lm.models.huggingface._rewrite", lambda *_: os.kill(os.getpid(), 15))
        labml_lm.export(tuned, "to/out")
    assert list(Path("to").rglob("*")) == [Path("to/out")] * exists
    assert cli("export", "latest", "--out", "to/out", "--json").json["path"] == str(Path("to/out"))
    assert labml_lm.load("hf:to/out").generate("the", max_new_tokens=2).tokens
    assert not any(str(tuned.config["model"][3:]) in path.read_text() for path in Path("to/out").glob("*.json"))
