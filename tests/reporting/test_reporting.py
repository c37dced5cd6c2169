import json
import math
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_json, story, write

import labml_lm
from labml_lm import UserError, console
from labml_lm.reporting.metrics import Metrics
from labml_lm.reporting.plots import draw
from labml_lm.training.sampling import entropy


def test_saved_samples(config, corpus):
    run = labml_lm.train(
        config, accumulation_steps=2, samples={"enabled": True, "every_n_steps": 5, "max_new_tokens": 30}
    )
    assert sorted(path.name for path in (run.path / "samples").iterdir()) == ["step_10.json", "step_5.json"]
    saved, train = read_json(run.path / "samples/step_10.json"), corpus.read_text()[: int(0.9 * len(story()))]
    assert len(set(saved["text"])) == config["batch_size"]
    entropies = [-sum(n / 30 * math.log(n / 30) for n in Counter(text).values()) for text in saved["text"]]
    assert saved["entropy"] == pytest.approx(sum(entropies) / 8) == run.metrics["samples.entropy"].values[-1]
    assert saved["config"] == run.config
    for text, copied in zip(saved["text"], saved["copied"], strict=True):
        assert copied in train
        assert not any(text[i : i + len(copied) + 1] in train for i in range(30 - len(copied)))
    assert entropy([]) == 0


def test_samples_go_where_they_are_told_or_fail_at_the_start(config):
    samples = {"enabled": True, "every_n_steps": 12, "save_dir": "out", "filename_template": "s{global_step:03}.json"}
    labml_lm.train(config, samples=samples)
    assert Path("out/s012.json").exists()
    with pytest.raises(UserError, match="Cannot write"):
        labml_lm.train(config, samples=samples | {"save_dir": write("file", "") / "out"})


def test_tensorboard_and_wandb_get_the_metrics_and_the_tables(config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    samples = {"enabled": True, "every_n_steps": 12, "max_new_tokens": 4}
    run = labml_lm.train(config, objective="diffusion", writers=["tensorboard", "wandb"], samples=samples)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss.valid")] == pytest.approx(run.metrics["loss.valid"].values)
    assert "generated_samples/text_summary" in events.Tags()["tensors"]
    [table] = map(read_json, run.path.glob("wandb/offline*/files/media/table/generated_samples*"))
    assert table["columns"] == [
        "step",
        "original",
        "masked",
        "generated",
        "mask_ratio",
        "masked_tokens",
        "total_tokens",
    ]
    assert table["data"] == [
        list(row.values()) for row in read_json(run.path / "samples/step_12.json")["generated_samples"]
    ]
    assert json.dumps(run.valid.loss)[:12].encode() in next(run.path.glob("wandb/offline*/*.wandb")).read_bytes()


def test_a_missing_extra_gives_its_install_command(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r'pip install ".\[wandb\]"'):
        labml_lm.train(config, writers="wandb")


def test_runs_are_listed_found_and_compared(config, cli):
    first, second = labml_lm.train(config, dropout=0.1), labml_lm.train(config, stop_after_steps=5)
    assert labml_lm.find_run(first.id[:7]).path == first.path
    lines = cli("runs").out.splitlines()
    assert lines[1].split()[:3] + lines[1].split()[4:] == [
        first.id[:8],
        "story",
        "finished",
        f"{first.best_loss:.4f}",
        "dropout=0.1",
    ]
    assert "paused" in lines[2]
    assert cli("plot", first.id[:8], "latest", "--out", "a.png", "--by", "time").status == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    loss, _ = labml_lm.plot([first, second]).axes
    assert [text.get_text() for text in loss.get_legend().get_texts()] == [
        "dropout=0.1",
        "dropout=0.0 stop_after_steps=5",
    ]
    assert list(loss.lines[1].get_ydata()) == first.metrics["loss.valid"].values


def test_the_first_steps_do_not_flatten_a_plot():
    metrics = Metrics()
    for step in range(1, 5000):
        metrics.add(step, 0, {"loss.train": 1 + 100 / step})
    [axes, _] = draw({"$\\odd": metrics, "empty": Metrics()}).axes
    assert axes.get_ylim()[1] < 1.5
    assert axes.figure._repr_png_()


@given(st.text())
def test_any_text_shows_as_text(text):
    assert not set(console.printable(text)) & set("\x1b\x07\x08\r\x9b\u202e")
    assert len(f"a{console.one_line(text)}b".splitlines()) == 1
    assert console.to_html([(text, "value")]).count("<") == 4


def test_control_codes_in_the_corpus_never_reach_the_terminal(config, cli, capsys):
    run = labml_lm.train(config, text=write("odd.txt", "\x1b[2J<b>\x07 " * 300), max_steps=20)
    shown = capsys.readouterr().err + cli("generate", run.path, "--prompt", "<b>", "--temperature", 0).out
    assert r"\x1b[2J" in shown
    assert not set(shown) & set("\x1b\x07\r")
