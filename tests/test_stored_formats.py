"""What was stored in a released format must go on opening, and give what it gave then."""

import shutil

import pytest
from support import ROOT, read_json, story, write

import labml_lm


@pytest.fixture(params=sorted((ROOT / "tests/data").glob("format_*/datastore")), ids=lambda path: path.parent.name)
def stored(request):
    return shutil.copytree(request.param.parent, "stored")


def test_a_stored_run_and_datastore_give_the_same_figures(stored):
    expected, text = read_json("stored/expected.json"), story(5, seed=1)
    lm = labml_lm.load("stored/run", device="cpu")
    assert lm.evaluate(text=text).loss == pytest.approx(expected["loss"], abs=1e-4)
    assert lm.evaluate(text=text, datastore="stored/datastore").loss == pytest.approx(expected["knn_loss"], abs=1e-3)
    assert lm.neighbors("the old", datastore="stored/datastore")[0].neighbors[0].file == "story.txt"
    assert labml_lm.find_run("stored/run").metrics["loss.valid"].values == [expected["valid_loss"]]


def test_a_stored_run_resumes_to_the_same_loss(stored):
    run = labml_lm.resume("stored/run", text=write("story.txt", story(20)))
    assert run.valid.loss == pytest.approx(read_json("stored/expected.json")["final_loss"], abs=1e-3)


@pytest.fixture(
    params=sorted((ROOT / "tests/data").glob("format_*/runs/*/")), ids=lambda path: "-".join(path.parts[-3::2])
)
def paused(request):
    """A paused run of each kind, beside its corpus, and what it gave in the version that made it."""
    shutil.copytree(request.param, "paused")
    shutil.copytree(request.param.parent.parent / "corpus", "corpus")
    return read_json(request.param.parent / "expected.json")[request.param.name]


def test_each_kind_of_run_gives_the_same_text_and_loss(paused):
    lm = labml_lm.load("paused", device="cpu")
    assert lm.evaluate().loss == pytest.approx(paused["valid_loss"], abs=1e-4)
    if lm.translates:
        assert lm.translate("the old cat sees a red dog").text == paused["text"]
    else:
        least = 12 if lm.predictor.mask_id is None else 0
        assert lm.generate("the old", max_new_tokens=24, min_new_tokens=least, seed=1).text == paused["text"]
        assert lm.evaluate(text=story(5, seed=1)).loss == pytest.approx(paused["loss"], abs=1e-4)


def test_each_kind_of_run_resumes_to_the_same_loss(paused):
    run = labml_lm.resume("paused")
    assert (run.status, run.steps) == ("finished", 40)
    assert run.valid.loss == pytest.approx(paused["final_loss"], abs=1e-3)
