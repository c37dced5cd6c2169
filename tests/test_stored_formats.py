"""What was stored in a released format must go on opening, and give what it gave then."""

import shutil

import pytest
from support import ROOT, read_json, story, write

import labml_lm


@pytest.fixture(params=sorted((ROOT / "tests/data").glob("format_*")), ids=lambda path: path.name)
def stored(request):
    return shutil.copytree(request.param, "stored")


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
