"""The cells of a grid. Each is prepared as for training, so that every mistake shows before any run starts."""

import copy
import math
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from torch import nn

from ..configs import LMConfigs, NLPAutoRegressionConfigs, OptimizerConfigs, inspection
from ..configs.base import flattened
from ..configs.budget import MAX_VALID_TOKENS
from ..configs.presets import layered
from ..console import ProgressBar
from ..errors import UserError, first_line, located, refuse
from ..escaping import one_line
from ..fingerprint import fingerprint
from ..labml_fixes import added_options
from ..runs import Run, find_run
from ..workers import pickled_with_code
from .formats import label, spelt

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Cell:
    """One combination of the varied keys."""

    keys: dict[str, Any]  # those, as the config has parsed them
    pickled: bytes  # its class, all its values, and the user's options on our classes
    identity: str  # of all that decides its result, but the seed
    n_parameters: int
    device: str  # cpu, cuda for any GPU, or the one that was named
    is_timed: bool

    def run_id(self, seed: int) -> str:
        return fingerprint([self.identity, seed])

    def __str__(self) -> str:
        return label(self.keys)


def checked_grid(
    cls: type, config: dict[str, Any], vary: Mapping[str, Iterable[Any]], seeds: int
) -> tuple[list[Cell], str]:
    """The cells, and the metric by which their runs compare: loss, or bits_per_byte."""
    varied, config = _combinations(vary, seeds), flattened(cls, config)
    all_values = [_pinned(layered(config, flattened(cls, keys)) | {"seed": 0}) for keys in varied]
    names = [one_line(label(keys)) or None for keys in varied]
    refuse(_first_problems(cls, all_values, names))
    found = []
    with ProgressBar("Checking the grid", len(all_values)) as bar:
        for values, name in zip(all_values, names, strict=True):
            with located(name):
                found.append(inspection.prepared(cls, _with_copied_modules(values)))
            bar.advance(1)
    refuse(
        f"Varying {key} would change nothing, since {found[0].unused[key]}."
        for key in vary
        if all(key in facts.unused for facts in found)
    )
    metric, common, cells = _metric(found, names), _common_validation(found), []
    for keys, values, facts in zip(varied, all_values, found, strict=True):
        values = common | values | ({"valid_every": facts.valid_every} if facts.valid_every else {})
        parsed = {
            key: _numbered(value, [each[key] for each in varied]) if callable(value) else facts.given.get(key, value)
            for key, value in keys.items()
        }
        identity = fingerprint([facts.definition, values.get("valid_tokens")])
        cells.append(Cell(parsed, _pickled(cls, values), identity, facts.n_parameters, facts.device, facts.is_timed))
    refuse(
        f"{first} and {second} are the same config. Give each value once."
        for first, second in (combinations(cells, 2) if len({cell.identity for cell in cells}) < len(cells) else ())
        if first.identity == second.identity
    )
    return cells, metric


def _combinations(vary: Mapping[str, Iterable[Any]], seeds: int) -> list[dict[str, Any]]:
    if not isinstance(vary, Mapping):
        raise UserError("vary must be a dict of lists, such as {'n_layers': [2, 4]}.")
    lists = {}
    for key, values in vary.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (values := list(values)):
            raise UserError(f"vary needs a list of values for {key}, not {values!r}.")
        lists[key] = values
    if "seed" in lists:
        raise UserError("compare varies the seed itself. Say how many with `seeds`.")
    if (n_runs := seeds * math.prod(map(len, lists.values()))) > MAX_RUNS:
        raise UserError(f"This grid has {n_runs:,} runs, and the limit is {MAX_RUNS:,}.")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def _numbered(given: Any, all_given: list[Any]) -> Any:
    """A function or a module for the table. Those that have one name, such as <lambda>, are numbered."""
    alike = list({id(each): each for each in all_given if spelt(each) == spelt(given)})
    return f"{spelt(given)} #{alike.index(id(given)) + 1}" if len(alike) > 1 else given


def _pinned(values: dict[str, Any]) -> dict[str, Any]:
    """`latest` would soon mean a run of the grid. Samples would only cost time, since nobody sees them."""
    origin = {"init_from": find_run("latest", Run.can_load).run} if values.get("init_from") == "latest" else {}
    return {"sample_length": 0} | values | origin


def _first_problems(cls: type, all_values: list[dict[str, Any]], names: list[str | None]) -> list[str]:
    """Those that need no text. One that many cells share is told once."""
    cells_by_problem: dict[str, list[str | None]] = {}
    for values, name in zip(all_values, names, strict=True):
        try:
            inspection.configured(cls, values)
        except UserError as error:
            cells_by_problem.setdefault(str(error), []).append(name)
    return [
        problem if len(cells) == len(names) else f"{cells[0]}: {problem}" for problem, cells in cells_by_problem.items()
    ]


def _with_copied_modules(values: dict[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) if isinstance(value, nn.Module) else value for key, value in values.items()}


def _metric(found: list[inspection.Facts], names: list[str | None]) -> str:
    """A loss per token compares only on the same tokens. Bits per byte compare on the same text."""
    if len({facts.valid_ids for facts in found}) == 1:
        return "loss"
    if other := next(
        (name for facts, name in zip(found, names, strict=True) if facts.valid_text != found[0].valid_text), None
    ):
        raise UserError(
            f"{names[0]} and {other} are validated on different texts, so their losses do not compare. "
            "Give all the same valid_text."
        )
    if inexact := [name for facts, name in zip(found, names, strict=True) if not facts.spells_valid_text]:
        raise UserError(
            "Different vocabularies compare in bits per byte, which needs tokens that give back the validation text "
            f"exactly. Those of {inexact[0]} do not: they drop spaces or case, or some are unknown. Compare byte, bpe "
            "or character tokenizers, or keep to one."
        )
    return "bits_per_byte"


def _common_validation(found: list[inspection.Facts]) -> dict[str, Any]:
    """A run may validate on a subset to save time. Unless all would take the same one, they take the whole."""
    subsets = {facts.valid_subset for facts in found}
    is_common = subsets == {None} or (len(subsets) == 1 and not any(facts.is_timed for facts in found))
    return {} if is_common else {"valid_tokens": MAX_VALID_TOKENS}


def _pickled(cls: type, values: dict[str, Any]) -> bytes:
    options = added_options([LMConfigs, NLPAutoRegressionConfigs, OptimizerConfigs])
    try:
        return pickled_with_code((cls, values, options))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"The runs train in other processes, and something that your config uses cannot be sent there "
            f"({first_line(error)}). Create it inside an option or a hook."
        ) from None
