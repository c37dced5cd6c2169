"""`config`, `runs`, `options` and `--version`."""

import shutil
from pathlib import Path

import pytest
import yaml
from support import ROOT, TINY, assert_same_weights, story, write

import labml_lm


@pytest.mark.parametrize(
    "keys",
    [{"prompt": "no\n\t'é: #"}, {"model": "lstm", "ngram_rows": 32768, "tokenizer": "byte", "schedule": "cosine"}],
    ids=str,
)
def test_a_colleague_repeats_a_run_from_its_config(config, keys, cli, monkeypatch):
    text = story() + "no\n\t'é: #"
    run = labml_lm.train(
        config | keys | {"optimizer.betas": (0.5, 0.9)}, text=write("texts/a [1].txt", text[::-1] + text), seed=4
    )
    printed = cli("config", run.path).out
    assert str(Path.cwd()) not in printed
    assert_same_weights(cli("train", run.path / "config.json", "--json").json["run"], run)
    write("colleague/texts/a [1].txt", text[::-1] + text), monkeypatch.chdir("colleague")
    monkeypatch.setitem(labml_lm.configs.presets.TINY, "optimizer.head_rate", 9)  # a later version's default
    repeated = cli("train", write("run.yaml", printed), "--json")
    assert_same_weights(repeated.json["run"], run)
    assert "Not used" not in repeated.err and labml_lm.find_run("latest").config["prompt"] == run.config["prompt"]


def test_a_timed_run_is_repeated_by_its_steps_and_its_chosen_sizes(corpus, cli):
    run = labml_lm.train(text=corpus, max_seconds=0.05, sample_length=0, device="cpu")
    repeated = labml_lm.find_run(cli("train", write("run.yaml", cli("config", "latest").out), "--json").json["run"])
    assert (repeated.steps, repeated.parameters) == (run.steps, run.parameters)
    assert {key for key in run.config if run.config[key] != repeated.config[key]} == {
        "preset",
        "max_seconds",
        "max_steps",
    }


def test_a_copy_of_an_older_runs_config_trains(cli):
    stored = ROOT / "tests/data/format_1"
    shutil.copytree(stored / "corpus", "corpus")
    copy = shutil.copy(stored / "runs/pairs/config.json", "theirs.json")
    assert cli("train", copy, "max_steps=2", "--json").json["steps"] == 2
    assert yaml.safe_load(cli("config", "latest").out)["strict_split"] is False


def test_runs_are_filtered_and_sorted_and_fit_a_terminal(corpus, cli, monkeypatch):
    keys = TINY | {"text": corpus, "valid_tokens": 64, "valid_every": 99, "sample_length": 0}
    long = labml_lm.train(keys, max_steps=20, dropout=0.1, name="a name that is far too long for a column").run
    paused = labml_lm.train(
        keys, max_steps=9, stop_after_steps=1, optimizer="AdamW", prompt="the old dog sees a red cat"
    ).run
    short = labml_lm.train(keys, max_steps=10, n_layers=2, ff_ratio=1, seed=3, dropout=0.1, accumulation_steps=2).run

    def listed(*arguments):
        return [run["run"] for run in cli("runs", *arguments, "--json").json["runs"]]

    assert listed("--sort", "loss") == listed("--sort", "max_steps", "--reverse") == [long, short, paused]
    assert (
        listed("dropout=1e-1", "text=story.txt")
        == listed("optimizer=Muon")
        == listed("--status", "finished")
        == [long, short]
    )
    assert (listed("--limit", 1), listed("--sort", "loss", "--limit", 1), listed("--name", "a *")) == (
        [short],
        [long],
        [long],
    )
    assert "Did you mean 'dropout'" in cli("runs", "dropuot=1").err and "No run matches" in cli("runs", "seed=9").out
    for width in (60, 100):
        monkeypatch.setenv("COLUMNS", str(width))
        shown = cli("runs").out
        assert max(map(len, shown.splitlines())) <= width and "accumulation_steps=2" in shown


@pytest.mark.parametrize("preset", ["tiny", "small"])
def test_options_shows_the_values_that_a_preset_really_uses(config, preset, cli):
    given = {"preset": preset, "tokenizer": "whitespace", "sample_length": 0}
    used = labml_lm.train(given, text=config["text"], stop_after_steps=1).config
    shown = cli("options", *(f"{key}={value}" for key, value in given.items()), "--json").json
    numbers = [key for key in shown if isinstance(used.get(key), float | int) and shown[key]["default"][0].isdigit()]
    assert len(numbers) > 25 and {key: float(shown[key]["default"]) for key in numbers} == {
        key: used[key] for key in numbers
    }
    assert used["optimizer.weight_decay"] > float(shown["optimizer.weight_decay"]["default"].removeprefix("at least "))
    usual = cli("options", f"preset={preset}", "--json").json
    for key in ("optimizer.learning_rate", "optimizer.head_rate"):
        assert f"{preset} {usual[key]['default']}," in cli("options", key).out


def test_the_version_is_shown(cli):
    assert cli("--version").out == f"labml-lm {labml_lm.__version__}\n"
