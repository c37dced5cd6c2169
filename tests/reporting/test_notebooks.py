"""The notebooks run in a real kernel. Their lengths are cut to seconds."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

SHORT = '"max_steps": 20, "preset": "tiny", "valid_tokens": 2000, "valid_every": 10, "sample_length": 9'
SWAPPING = ROOT / "notebooks/6_swap_a_part.ipynb"


class Client(NotebookClient):
    n_pictures = 0

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data" and "image/png" in message["content"]["data"]:
            self.n_pictures += 1
        return super().process_message(message, cell, index)


def execute(notebook):
    client = Client(notebook, timeout=120, kernel_name="python3")
    client.execute()
    return client


@pytest.mark.parametrize(
    "path", sorted({*(ROOT / "notebooks").glob("*.ipynb")} - {SWAPPING}), ids=lambda path: path.stem
)
def test_a_notebook_runs_with_a_figure_that_updates_in_place(path, request):
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = re.sub(r'"max_seconds": \d+', SHORT, cell.source)
        if "SmolLM2" in cell.source:
            cell.source = re.sub('hf:[^"]+', request.getfixturevalue("chat_model").name, cell.source)
        cell.source = cell.source.replace("lm.index(", "lm.index(max_entries=5000, ")
    client = execute(notebook)
    trainings = [
        cell
        for cell in notebook.cells
        if cell.cell_type == "code" and re.search(r"labml_lm\.train\(|conf\.run\(", cell.source)
    ]
    assert client.n_pictures >= 2 * len(trainings) > 0
    for cell in trainings:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1
        assert len(cell.outputs) <= 3


def test_a_notebook_answers_the_swiglu_question_in_under_15_lines(corpus):
    notebook = nbformat.read(SWAPPING, 4)
    definition, question = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert sum(bool(line.strip()) for cell in (definition, question) for line in cell.source.splitlines()) < 15
    question.source = question.source.replace(
        "compare(", f"compare({ {'text': str(corpus), 'max_steps': 1, 'ngram_rows': 0, 'valid_tokens': 64}!r}, "
    )
    notebook.cells.insert(0, nbformat.v4.new_code_cell(definition.source))  # a cell that is run twice
    execute(notebook)
    progress, result = (output["data"]["text/html"] for output in question.outputs)
    assert "18/18" in progress and result.count("<tr>") == 7 and "The best is" in result and "<img" in result


def test_an_interrupted_kernel_saves_and_the_plot_carries_on(config):
    cells = [
        "import os, signal, labml_lm\nfrom labml_lm.reporting import plots",
        f"run = labml_lm.train({config!r}, prompt='the', callbacks=[labml_lm.Every(5, lambda c: "
        "os.kill(os.getpid(), signal.SIGINT))])",
        "assert run.status == 'interrupted' and run.steps < 12",
        "drawn, draw = [], plots.draw\nplots.draw = lambda runs: "
        "drawn.append(list(runs['']['loss.train'].steps)) or draw(runs)",
        "run = labml_lm.resume(run.path, callbacks=[])",
        "assert drawn[0] and drawn[-1] == run.metrics['loss.train'].steps == sorted(set(drawn[-1]))",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in cells])
    execute(notebook)
    assert "step 12" in notebook.cells[4].outputs[1]["data"]["text/html"]
