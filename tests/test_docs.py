"""The docs' own commands and examples run."""

import inspect
import json
import re
import shlex

import pytest
from support import ROOT, write

import labml_lm

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_flags_exist(page, cli):
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link
    for line in re.findall(r"^labml-lm .*", "".join(blocks(page, "sh")).replace("\\\n", ""), re.MULTILINE):
        _, name, *arguments = shlex.split(line, comments=True)
        known = cli(name, "--help").out
        assert [flag for flag in arguments if flag.startswith("--") and flag not in known] == []


@pytest.mark.parametrize("name", labml_lm.__all__)
def test_editors_can_read_the_signatures_of_a_public_name(name):
    public = getattr(labml_lm, name)
    functions = [each for each in (public, *vars(public).values()) if inspect.isfunction(each)]
    assert all(str(inspect.signature(each)).startswith("(") for each in functions)


@pytest.fixture
def scope(monkeypatch, corpus):
    """For a page's examples. The options that they put on our classes are taken off again."""
    write("book.txt", corpus.read_text())
    for cls in (labml_lm.LMConfigs, labml_lm.OptimizerConfigs):
        monkeypatch.setattr(cls, "_calculators", {key: list(options) for key, options in cls._calculators.items()})
    return {"__name__": "__main__"}


def test_the_readmes_example_runs(scope):
    exec("\n".join(blocks(ROOT / "README.md", "python")), scope)
    assert scope["run"].status == "finished"


def test_the_multiple_choice_example_picks_the_likelier_choice(lm):
    rows = [{"query": "the old ", "choices": ["cat", "tca"], "gold": 0}, {"query": "a ", "choices": ["e", "red", "dd"]}]
    write("piqa.jsonl", "\n".join(json.dumps({"gold": 1} | row) for row in rows))
    exec(blocks(ROOT / "docs/evaluation.md", "python")[-1], found := {"lm": lm})
    assert found["accuracy"] == 1


def test_the_examples_of_extending_run_and_their_options_train(scope, config):
    exec("\n".join(blocks(ROOT / "docs/extending.md", "python")).replace('"max_steps": 100', '"max_steps": 3'), scope)
    assert scope["run"].status == "finished"
    swaps = [{"feed_forward": "swiglu"}, {"attention": "sharper"}, {"optimizer": "rmsprop"}, {}]
    swaps += [{"position_bias": "alibi"}, {"position_bias": "sliding_window"}]
    losses = [labml_lm.train(config | keys, valid_every=99).valid.loss for keys in swaps]
    assert len(set(losses)) == len(swaps) and max(losses) < 2
