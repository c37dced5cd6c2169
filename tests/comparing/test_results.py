"""The statistics and the wording of a comparison, on figures that are made up."""

import math
import random
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run_process

from labml_lm import Run
from labml_lm.cli.comparing import grid_from
from labml_lm.comparing import pool
from labml_lm.comparing.formats import as_html
from labml_lm.comparing.pool import Failure, worker_environments
from labml_lm.comparing.result import Comparison, Row
from labml_lm.comparing.statistics import paired_difference, t_quantile
from labml_lm.fingerprint import fingerprint


def comparison(names, losses):
    rows = [
        Row(
            dict(zip(names, keys, strict=True)),
            values,
            [Run(Path("run"), parameters=9)],
            [Failure("NaN", True)] * math.isnan(sum(values)),
        )
        for keys, values in losses.items()
    ]
    return Comparison(rows, "loss")


@pytest.mark.parametrize(("degrees", "published"), [(1, 12.706), (2, 4.303), (4, 2.776), (9, 2.262), (120, 1.980)])
def test_the_t_quantile_is_the_published_one(degrees, published):
    assert t_quantile(degrees) == pytest.approx(published, abs=6e-4)


def test_the_interval_holds_the_true_difference_nineteen_times_in_twenty():
    rng, hits = random.Random(0), 0
    for _ in range(2000):
        luck = [rng.gauss(0, 9) for _ in range(3)]  # of each seed, which pairing takes out
        difference, margin = paired_difference([x + rng.gauss(0.5, 1) for x in luck], luck)
        hits += abs(difference - 0.5) <= margin
    assert hits / 2000 == pytest.approx(0.95, abs=0.012)


def test_the_notes_say_what_is_noise_and_where_the_grid_ends():
    losses = {
        ("a", 1): [2.3, 2.4, 2.5], ("a", 2): [1.0, 2.0, 3.0], ("a", 4): [0.1, 0.1, math.nan],
        ("b", 1): [1.1, 2.1, 3.11], ("b", 2): [4.0, 4.0, 4.0], ("b", 4): [5.0, 5.0, 5.0],
        ("c", 1): [9.0, 9.0, 9.0], ("c", 2): [8.0, 8.0, 8.0], ("c", 4): [1.5, 1.6, 3.0],
    }  # fmt: skip
    found = comparison(["part", "learning_rate"], losses)
    assert found.notes == [
        "The best is part=a learning_rate=2.",
        "part=c learning_rate=4 is within the noise of the best (0.0333 ± 1.1202).",
        "part=b learning_rate=1 is worse, by 0.1033 ± 0.0143.",
        "The best rate for part=b, 1, is at the edge of the grid. Try a lower one.",
        "The best rate for part=c, 4, is at the edge of the grid. Try a higher one.",
        "1 of 3 runs failed with part=a learning_rate=4: NaN",
    ]
    assert str(found).splitlines()[3].split()[:3] == ["a", "4", "diverged"]


def test_a_users_values_stay_text_in_each_format():
    found = comparison(["prompt"], {("=1+1",): [1.0, 2.0], ("<b>|\x1b[2J\n",): [2.0, 4.0]})
    assert "\x1b" not in str(found) + found.to_csv() + found.to_markdown()
    assert "<b>" not in as_html(found._cells(), found.notes, b"") + found.to_markdown()
    assert found.to_markdown().splitlines()[3].replace(r"\|", "").count("|") == 7
    assert found.to_csv().splitlines()[1].startswith("'=1+1,")


@given(st.lists(st.sampled_from(["0.1", "a b", "[0.9,0.99]", "(1,2)", "{a,b}"]), min_size=1))
def test_values_are_split_at_the_commas_outside_brackets(values):
    assert grid_from([f"key={','.join(values)}"]) == {"key": values}


def test_workers_share_out_the_cores_or_the_gpus(monkeypatch):
    monkeypatch.setattr(pool.loky, "cpu_count", lambda only_physical_cores: 4)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")

    def plan(variable, n_jobs=9, workers=None, is_timed=False, device="cpu", n_parameters=1):
        return [each.get(variable) for each in worker_environments(n_jobs, workers, is_timed, {device}, n_parameters)]

    monkeypatch.setattr(pool, "_BYTES_TO_START", 1)
    assert (plan("OMP_NUM_THREADS"), plan("OMP_NUM_THREADS", n_jobs=2)) == (["1"] * 4, ["2"] * 2)
    assert plan("OMP_NUM_THREADS", is_timed=True) == plan("OMP_NUM_THREADS", n_parameters=10**13) == [None]
    assert plan("CUDA_VISIBLE_DEVICES", device="cuda", is_timed=True) == ["3", "5"]
    assert plan("CUDA_VISIBLE_DEVICES", device="cuda", workers=3) == ["3", "5", "3"]
    assert plan("CUDA_VISIBLE_DEVICES", device="cuda:1") == [None]


CODE = """
class Layer:
    width: int = 8
    def forward(self, x: float):
        return helper(x) if x in {"a", "b", "c"} else super().forward(x)
def helper(x, power=2):
    return x ** power * SCALE
SCALE, UNUSED = 3, 4
part = lambda layer: Layer()
"""


def test_a_fingerprint_follows_the_code_that_is_used_and_nothing_else():
    def of(source):
        exec(source, scope := {"__name__": "__main__"})
        return fingerprint(scope["part"])

    assert of(CODE) == of("# moved\n\n" + CODE.replace("3, 4", "3, 5"))
    changes = [("3, 4", "5, 4"), ("power=2", "power=3"), ("** power", "* power"), ('"c"', '"d"')]
    assert len({of(CODE), *(of(CODE.replace(*change)) for change in changes)}) == 5
    script = f"from labml_lm.fingerprint import fingerprint\n{CODE}print(fingerprint(part))"
    assert run_process([sys.executable, "-c", script], {"PYTHONHASHSEED": "7"}).stdout.strip() == of(CODE)


def test_a_package_that_was_installed_for_the_user_is_a_library(project):
    environment = {"PYTHONUSERBASE": str(project)}
    script = """
import pathlib, site, sys
from labml_lm.fingerprint import is_users
for name, folder in (
    ("installed", pathlib.Path(site.getusersitepackages())), ("labml", pathlib.Path.cwd()), ("mine", pathlib.Path.cwd())
):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.py").touch()
    sys.path.insert(0, str(folder))
    sys.modules.pop(name, None)
    print(is_users(__import__(name)))
"""
    assert run_process([sys.executable, "-c", script], environment).stdout.split() == ["False", "False", "True"]


def test_reading_a_classs_annotations_leaves_its_fingerprint():
    exec(CODE, scope := {"__name__": "__main__"})
    before = fingerprint(scope["part"])
    assert scope["Layer"].__annotations__ == {"width": int}
    assert fingerprint(scope["part"]) == before


def test_a_fingerprint_follows_imports_inside_a_function_and_objects_without_a_dict(monkeypatch):
    def part():
        from my_layers import WIDTH

        return WIDTH

    monkeypatch.syspath_prepend(".")
    found = set()
    for value in ("1", "20", "numpy.float32(1)", "numpy.float32(20)", "deque([1])", "deque([20])"):
        Path("my_layers.py").write_text(f"import numpy\nfrom collections import deque\nWIDTH = {value}\n")
        found.add(fingerprint(part))
        del sys.modules["my_layers"]
    assert len(found) == 6


def test_rows_that_are_equal_are_not_called_noise():
    assert "make no difference" in comparison(["preset"], {("a",): [1.0, 2.0], ("b",): [1.0, 2.0]}).notes[1]
