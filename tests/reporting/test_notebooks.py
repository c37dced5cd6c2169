"""The notebooks run in a real kernel. Their lengths are cut to seconds."""

import re
import subprocess
import tomllib
from functools import cache
from importlib import metadata

import nbformat
import pytest
from nbclient import NotebookClient
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, write

import labml_lm

SHORT = '"max_steps": 20, "preset": "tiny", "valid_tokens": 2000, "valid_every": 10, "sample_length": 9'
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SWAPPING = ROOT / "notebooks/6_swap_a_part.ipynb"


class Client(NotebookClient):
    n_pictures = 0

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data" and "image/png" in message["content"]["data"]:
            self.n_pictures += 1
        return super().process_message(message, cell, index)


@cache
def outside_the_notebook_extra():
    """The modules that are here, but that `pip install ".[notebook]"` does not bring."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    seen, waiting = set(), [("labml-lm", ""), ("labml-lm", "notebook")]
    while waiting:
        name, extra = waiting.pop()
        seen.add((name, extra))
        if name == "labml-lm":
            needs = project["optional-dependencies"].get(extra, project["dependencies"])
        else:
            needs = [need for found in metadata.distributions(name=name) for need in found.requires or ()]
        for need in map(Requirement, needs):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                waiting += {(canonicalize_name(need.name), each) for each in ("", *need.extras)} - seen
    names = {name for name, _ in seen}
    modules = metadata.packages_distributions().items()
    return [module for module, owners in modules if not names & set(map(canonicalize_name, owners))]


def execute(notebook, **settings):
    """In a subfolder of a git project, and with nothing but the `notebook` extra."""
    subprocess.run(["git", "init", "--quiet"], check=True)
    folder = write("notebooks/.keep", "").parent
    hiding = f"import sys; [sys.modules.setdefault(name) for name in {outside_the_notebook_extra()}]"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(hiding))
    client = Client(notebook, timeout=120, kernel_name="python3", resources={"metadata": {"path": folder}}, **settings)
    client.execute()
    del notebook.cells[0]
    return client


def notebook_of(*sources):
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_can_be_read_without_running_it_and_installs_itself(path):
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    assert "%pip install" in code[0].source and all(cell.execution_count for cell in code)
    assert "image/png" in str(outputs) and not any(output.output_type == "error" for output in outputs)
    assert not re.search(r"(?<![\w.])/[\w/.-]+/logs/", str(outputs))


@pytest.mark.parametrize("path", sorted({*NOTEBOOKS} - {SWAPPING}), ids=lambda path: path.stem)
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
        assert re.search("(?s)parameters on.*at a learning rate.*100%", str(cell.outputs))
    status = ["git", "-c", f"core.excludesFile={ROOT / '.gitignore'}", "status", "--porcelain", "--untracked-files=all"]
    assert subprocess.check_output(status, text=True) == "?? notebooks/.keep\n"
    assert len(labml_lm.list_runs()) == len(trainings) and "wandb" in outside_the_notebook_extra()


def test_a_notebook_answers_the_swiglu_question_in_under_15_lines(corpus):
    notebook = nbformat.read(SWAPPING, 4)
    _, definition, question = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert sum(bool(line.strip()) for cell in (definition, question) for line in cell.source.splitlines()) < 15
    question.source = question.source.replace(
        "compare(", f"compare({ {'text': str(corpus), 'max_steps': 1, 'ngram_rows': 0, 'valid_tokens': 64}!r}, "
    )
    notebook.cells.insert(2, nbformat.v4.new_code_cell(definition.source))  # a cell that is run twice
    execute(notebook)
    progress, result = (output["data"]["text/html"] for output in question.outputs)
    assert "18/18" in progress and result.count("<tr>") == 7 and "The best is" in result and "<img" in result


def test_an_interrupt_saves_and_stops_the_cell_and_a_mistake_is_one_line(config):
    stopping = "[labml_lm.Every(5, lambda c: os.kill(os.getpid(), signal.SIGINT))]"
    notebook = notebook_of(
        "import os, signal, labml_lm\nfrom labml_lm.reporting import plots",
        f"for seed in range(2):\n    labml_lm.train({config!r}, prompt='the', seed=seed, callbacks={stopping})",
        "drawn, draw = [], plots.draw\nplots.draw = lambda runs: "
        "drawn.append(list(runs['']['loss.train'].steps)) or draw(runs)",
        "run = labml_lm.resume(callbacks=[])",
        "assert drawn[0] and drawn[-1] == run.metrics['loss.train'].steps == sorted(set(drawn[-1]))",
        "labml_lm.train(d_modle=3)",
    )
    execute(notebook, allow_errors=True)
    [run] = labml_lm.list_runs()
    [stop], [mistake] = (out.traceback for cell in notebook.cells for out in cell.outputs if out.output_type == "error")
    assert re.fullmatch(rf"Interrupted at step \d, and saved.*labml_lm.resume\('{run.id[:8]}', callbacks=...\)", stop)
    assert mistake.startswith("UserError: ") and "'d_model'" in mistake and "\n" not in mistake
    assert "step 12" in notebook.cells[3].outputs[1]["data"]["text/html"]
