"""`optimizer.*`"""

from typing import Any

import torch
from labml.configs import meta_config, option
from torch import nn

from ..devices import has_fused_adam
from ..errors import UserError, refuse
from ..labml_fixes import Tables
from ..settings import setting
from ..training.optimizers import AdamW, Muon, Noam, muon_groups
from .base import CheckedConfigs, converted, option_names
from .placement import training_dtype
from .resolution import Config, resolution

_MUON_RATE = 0.02
DEFAULTS: dict[str, dict[str, Any]] = {
    "Muon": {"learning_rate": _MUON_RATE, "weight_decay": 0.1, "momentum": 0.9, "betas": (0.8, 0.95), "eps": 1e-10},
    "AdamW": {"learning_rate": 3e-3, "weight_decay": 0.1, "betas": (0.9, 0.99), "warmup": None},
    "Adam": {"learning_rate": 1e-3, "warmup": None},
    "SGD": {"learning_rate": 0.1},
    "Noam": {"learning_rate": 1.0, "warmup": 2000},
}


def _betas_problem(betas: tuple[float, float]) -> str | None:
    return None if all(0 <= beta < 1 for beta in betas) else f"optimizer.betas must be from 0 to below 1, not {betas}."


class OptimizerConfigs(CheckedConfigs):
    """Set `model`, or `parameters` for any optimizer but Muon. Returned from an option, it stands for its optimizer.

    Your own option for its `optimizer` stands beside ours, and reads `c.parameters`, `c.learning_rate` and the rest.
    """

    optimizer: torch.optim.Optimizer = setting(
        "AdamW", "The optimizer. The presets use Muon for the built-in transformer.", is_fixed=True
    )
    learning_rate: float = setting(0.01, "Scales all groups together. Each optimizer has its own default.", minimum=0)
    weight_decay: float = setting(
        0.0, "Decoupled, except for SGD. Muon and AdamW apply it to matrices only.", minimum=0
    )
    betas: tuple[float, float] = setting((0.9, 0.999), "Adam's decay rates.", check=_betas_problem)
    eps: float = setting(1e-8, "Adam's epsilon.", minimum=0)
    momentum: float = setting(0.9, "For Muon and SGD.", minimum=0, below=1)
    amsgrad: bool = setting(False, "Use the AMSGrad form of Adam, AdamW or Noam.", is_fixed=True)
    warmup: int | None = setting(
        0, "Steps over which the rate rises. None: 100, or a twentieth of a shorter run.", minimum=0
    )
    d_model: int = setting(512, "The width in Noam's formula.", minimum=1)
    embedding_rate: float = setting(5.0, "Muon: the embeddings' Adam rate, as a multiple of learning_rate.", minimum=0)
    head_rate: float = setting(0.15, "Muon: the output layer's Adam rate, as a multiple of learning_rate.", minimum=0)
    ngram_rate: float | None = setting(
        None, "Muon: the n-gram table's rate, as a multiple. None trains it as an embedding.", minimum=0, is_fixed=True
    )
    embedding_decay: float = setting(0.0, "Muon: the weight decay of the embeddings.", minimum=0)
    head_decay: float = setting(0.0, "Muon: the weight decay of the output layer.", minimum=0)
    ngram_decay: float = setting(
        0.0, "Muon: the weight decay of the n-gram table, which would else memorise the text.", minimum=0
    )
    newton_schulz_steps: int = setting(3, "Muon: iterations of the orthogonalisation.", minimum=1, maximum=20)

    model: nn.Module | None = None
    parameters: Any = "_of_model"

    def __init__(self) -> None:
        super().__init__(_primary="optimizer")
        self._recipe: dict[str, Any] = {}  # a preset's values, which suit only the optimizer that it names
        self._n_tokens: int | None = None
        self._is_bfloat16 = False

    def _suggested(self) -> dict[str, Any]:
        tables, recipe = Tables(self), self._recipe
        name = tables.chosen.get("optimizer", recipe.get("optimizer", tables.defaults["optimizer"]))
        fitting = recipe if recipe.get("optimizer") == name else {}
        return DEFAULTS.get(name, {}) | fitting | recipe.get(name, {}) | {"optimizer": name}

    def _finished(self, name: str, value: Any) -> Any:
        if name == "optimizer" and not isinstance(value, Noam):  # whose formula has the warm-up
            _mark_warmup(value, self.warmup)
        return value

    def _groups(self, decays_vectors: bool) -> list[dict[str, Any]]:
        given: list[Any] = list(self.parameters if self.model is None else self.model.parameters())
        if given and isinstance(given[0], dict):
            groups = given
        elif decays_vectors:
            groups = [{"params": given}]
        else:
            groups = [
                {"params": [p for p in given if p.ndim > 1]},
                {"params": [p for p in given if p.ndim < 2], "weight_decay": 0.0},
            ]
        return [group for group in groups if group["params"]]

    def _adam_arguments(self) -> dict[str, Any]:
        is_fusable = self.model is not None and all(
            type(p) is nn.Parameter and p.is_contiguous() and has_fused_adam(p.device) for p in self.model.parameters()
        )
        rest = {"weight_decay": self.weight_decay, "amsgrad": self.amsgrad, "fused": is_fusable or None}
        return {"lr": self.learning_rate, "betas": self.betas, "eps": self.eps, **rest}


meta_config(OptimizerConfigs.model, OptimizerConfigs.parameters)


def _mark_warmup(optimizer: torch.optim.Optimizer, steps: int | None) -> None:
    """The loop finds the warm-up in the parameter groups."""
    for group in optimizer.param_groups if steps != 0 else ():
        group["warmup_steps"] = steps


@option(OptimizerConfigs.parameters)
def _of_model(c: OptimizerConfigs) -> list[nn.Parameter] | None:
    return None if c.model is None else list(c.model.parameters())


def optimizer_recipe(c: Config) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in c._suggested().items() if key.startswith("optimizer.")}


def optimizer_for(c: Config) -> OptimizerConfigs:
    """For a config's model, with the values of its recipe."""
    optimizer = OptimizerConfigs()
    optimizer.model, optimizer.d_model, optimizer._n_tokens = c.model, c.d_model, c.n_tokens
    optimizer._recipe = optimizer_recipe(c)  # only now, since it depends on what the model is
    optimizer._is_bfloat16 = training_dtype(c) == torch.bfloat16
    return optimizer


def with_optimizer_key(c: Config, values: dict[str, Any]) -> dict[str, Any]:
    """`optimizer=AdamW` is short for `optimizer.optimizer=AdamW`."""
    name = values.get("optimizer")
    is_ours_or_mistaken = name in option_names(OptimizerConfigs(), "optimizer") or not option_names(c, "optimizer")
    if isinstance(name, str) and not Tables(c).option("optimizer", name) and is_ours_or_mistaken:
        values["optimizer.optimizer"] = values.pop("optimizer")
    return values


def with_optimizer_settings(c: Config, made: Any) -> Any:
    """A torch optimizer that the user's option has made, with the `optimizer.*` keys that the user has set."""
    r = resolution(c)
    if not isinstance(made, torch.optim.Optimizer) or "optimizer" not in r.tables.waiting:
        return made
    if "optimizer" in r.tables.waiting["optimizer"]:  # one of ours was asked for by name
        return optimizer_for(c)
    given, problems = converted(OptimizerConfigs(), r.tables.waiting.pop("optimizer"), "optimizer.")
    unknown = given.keys() - {"learning_rate", "warmup", *made.defaults}
    refuse([*problems, *(f"optimizer.{name} means nothing to your {type(made).__name__}." for name in unknown)])
    first_rate = made.param_groups[0]["lr"]
    for group in made.param_groups:
        group.update({name: value for name, value in given.items() if name in made.defaults})
        if "learning_rate" in given:  # the groups keep their ratios
            group["lr"] = given["learning_rate"] * (group["lr"] / first_rate if first_rate else 1)
    _mark_warmup(made, given.get("warmup", 0))
    r.optimizer_settings = {f"optimizer.{name}": value for name, value in given.items()}
    return made


@option(OptimizerConfigs.optimizer, "Muon")
def _muon(c: OptimizerConfigs) -> Muon:
    if c.model is None:
        raise UserError(
            "Muon treats a model's layers differently, so set the OptimizerConfigs' `model`, not its `parameters`."
        )
    rate = c.learning_rate
    table = {"lr": rate * c.embedding_rate} if c.ngram_rate is None else {"lr": rate * c.ngram_rate, "is_table": True}
    settings: dict[str, dict[str, Any]] = {
        "matrix": {
            "lr": rate,
            "weight_decay": c.weight_decay,
            "is_matrix": True,
            "steps": c.newton_schulz_steps,
            "bfloat16": c._is_bfloat16,
        },
        "embedding": {"lr": rate * c.embedding_rate, "weight_decay": c.embedding_decay},
        "ngrams": table | {"weight_decay": c.ngram_decay},
        "mix": {"lr": rate},
        "head": {"lr": rate * c.head_rate, "weight_decay": c.head_decay},
        "other": {"lr": rate * c.head_rate},
    }
    roles = muon_groups(c.model, c._n_tokens)
    return Muon(
        [{"params": roles[role], **rates} for role, rates in settings.items() if role in roles],
        c.momentum,
        c.betas,
        c.eps,
    )


@option(OptimizerConfigs.optimizer, "AdamW")
def _adamw(c: OptimizerConfigs) -> torch.optim.Optimizer:
    return AdamW(c._groups(decays_vectors=False), **c._adam_arguments())


@option(OptimizerConfigs.optimizer, "Adam")
def _adam(c: OptimizerConfigs) -> torch.optim.Optimizer:
    return torch.optim.Adam(c._groups(decays_vectors=True), decoupled_weight_decay=True, **c._adam_arguments())


@option(OptimizerConfigs.optimizer, "SGD")
def _sgd(c: OptimizerConfigs) -> torch.optim.Optimizer:
    return torch.optim.SGD(c._groups(decays_vectors=True), c.learning_rate, c.momentum, weight_decay=c.weight_decay)


@option(OptimizerConfigs.optimizer, "Noam")
def _noam(c: OptimizerConfigs) -> torch.optim.Optimizer:
    return Noam(c._groups(decays_vectors=True), c.d_model, c.warmup or 0, **c._adam_arguments())
