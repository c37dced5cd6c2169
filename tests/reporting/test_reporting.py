import json
import math
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from labml.configs import option
from support import read_json, story, write

import labml_lm
from labml_lm import UserError, console
from labml_lm.escaping import one_line, printable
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
    figure = labml_lm.plot([first, second])
    assert legend_of(figure) == ["dropout=0.1", "dropout=0.0 stop_after_steps=5"]
    assert list(figure.axes[0].lines[1].get_ydata()) == first.metrics["loss.valid"].values
    for one, run in ((first, first), (first.path, first), ("latest", second)):
        assert list(labml_lm.plot(one).axes[0].lines[1].get_ydata()) == run.metrics["loss.valid"].values


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize("count, length", [(1, 0), (2, 69), (9, 20), (30, 3)])
def test_the_legend_is_off_the_curves_and_no_colour_repeats(run, count, length):
    figure = draw({f"{i:0{length}}": run.metrics for i in range(count)})
    figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.get_tightbbox()) for axes in figure.axes)
    assert figure.bbox.contains(legend.x0, legend.y0) and figure.bbox.contains(legend.x1, legend.y1)
    assert len({str(line.get_color()) for line in figure.legends[0].get_lines()}) == max(count, 2)


def test_runs_are_told_apart_by_the_code_of_their_model(config):
    def trained(activation, **keys):
        scope = {"__name__": "__main__"}
        code = (
            "import torch\nclass Bag(torch.nn.Embedding):\n    def forward(self, x): return super().forward(x).{}(), 0"
        )
        exec(code.format(activation), scope)

        class Configs(labml_lm.LMConfigs):
            pass

        Bag = scope["Bag"]
        option(Configs.model, "bag")(lambda c: Bag(c.n_tokens, c.n_tokens))
        return labml_lm.train(config | keys, configs=Configs, model="bag", max_steps=1)

    first, same, other = trained("tanh", seed=1), trained("tanh", seed=2), trained("relu", seed=2)
    assert legend_of(labml_lm.plot([first, same])) == ["seed=1", "seed=2"]
    models = [label.split()[0] for label in legend_of(labml_lm.plot([first, same, other]))]
    assert models[0] == models[1] != models[2] and all(model.startswith("Bag#") for model in models)


def test_an_empty_plot_has_no_made_up_ticks_and_seconds_have_no_prefix(run):
    assert not draw({"": Metrics()}).axes[0].get_xticklabels()
    assert draw({"": run.metrics}, "time").axes[0].xaxis.get_major_formatter()(0.2) == "0.2"


def test_the_first_validation_is_near_the_start_and_a_resume_does_not_repeat_it(config):
    config |= {"valid_every": None, "max_steps": 150, "sample_length": 0, "d_model": 16, "batch_size": 1}
    run = labml_lm.resume(labml_lm.train(config, stop_after_steps=12), stop_after_steps=None)
    assert [tokens // 32 for tokens in run.metrics["loss.valid"].steps] == [10, 12, 30, 60, 90, 120, 150]


def test_a_notebook_shows_the_texts_of_samples_and_marks_what_was_filled(lm):
    for samples in (lm.generate("the", num_samples=2), lm.generate(["a", "the"])):
        assert samples._repr_html_().count("<pre") == 2 and all(each.text in samples._repr_html_() for each in samples)
    filled = lm.fill("the [[3]] cat [[4]].")
    assert "".join(text for text, _ in filled.styled()) == filled.text
    assert [text for text, style in filled.styled() if text and style == "filled"] == [
        filled.text[4:7],
        filled.text[12:16],
    ]


def test_the_first_steps_do_not_flatten_a_plot():
    metrics = Metrics()
    for step in range(1, 5000):
        metrics.add(step, 0, {"loss.train": 1 + 100 / step})
    [axes, _] = draw({"$\\odd": metrics, "empty": Metrics()}).axes
    assert axes.get_ylim()[1] < 1.5
    assert axes.figure._repr_png_()


@given(st.text())
def test_any_text_shows_as_text(text):
    assert not set(printable(text)) & set("\x1b\x07\x08\r\x9b\u202e")
    assert len(f"a{one_line(text)}b".splitlines()) == 1
    assert console.to_html([(text, "value")]).count("<") == 4


def test_control_codes_in_the_corpus_never_reach_the_terminal(config, cli, capsys):
    run = labml_lm.train(config, text=write("odd.txt", "\x1b[2J<b>\x07 " * 300), max_steps=20)
    shown = capsys.readouterr().err + cli("generate", run.path, "--prompt", "<b>", "--temperature", 0).out
    assert r"\x1b[2J" in shown
    assert not set(shown) & set("\x1b\x07\r")
