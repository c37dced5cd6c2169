"""`best` holds weights. `last` also holds all that an exact resume needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import processes
from ..errors import UserError, one_of, refuse
from ..migrations import todays_weight_name
from ..models.probes import gives_probe, output_probe
from ..storage import read_tensors, write_json, write_tensors
from .carried_state import CarriedState
from .optimizer_state import OptimizerState
from .parallel import gathered, like, to_save, whole
from .schedule import Length, Progress
from .settings import TrainingSettings


def path_of(folder: Path, which: str) -> Path:
    return folder / "checkpoints" / f"{which}.safetensors"


def _named(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removeprefix(prefix + "."): tensor for name, tensor in tensors.items() if name.startswith(prefix + ".")
    }


def read_checkpoint(folder: Path, which: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A run that stopped before its first validation has no best checkpoint, and its last stands in."""
    refuse(one_of(["best", "last"], checkpoint=which))
    paths = [path for path in (path_of(folder, which), path_of(folder, "last")) if path.exists()]
    if not paths:
        raise UserError(
            f"{folder} has no {which} checkpoint: it stopped before the first was saved, or is_save_models was off."
        )
    other = "last" if paths[0].stem == "best" else "best"
    remedy = f"Restore it from a copy. The {other} weights may still load, with --checkpoint {other}."
    tensors, header = read_tensors(paths[0], remedy)
    return tensors, header | {"which": paths[0].stem}


def _state_of(model: nn.Module) -> dict[str, Tensor]:
    """A model may leave out of its checkpoints what it gets from elsewhere, as with LoRA."""
    return getattr(model, "checkpoint_state", model.state_dict)()


def _widened(saved: Tensor, shape: torch.Size, n_known: int) -> Tensor:
    """A weight that goes by the token, with room for new ones. They start at the mean, which is unlikely."""
    changed = [dim for dim in range(saved.ndim) if saved.ndim == len(shape) and saved.shape[dim] != shape[dim]]
    if len(changed) != 1 or not n_known <= saved.shape[dim := changed[0]] < shape[dim]:
        return saved
    known, rest = saved.tensor_split([n_known], dim)  # the rest is a diffusion model's mask
    mean = known.float().mean(dim, keepdim=True).to(saved.dtype)
    return torch.cat([known, mean.repeat_interleave(shape[dim] - saved.shape[dim], dim), rest], dim)


def load_weights(model: nn.Module, tensors: dict[str, Tensor], n_known: int | None = None) -> None:
    """`n_known` is the size of the checkpoint's vocabulary, if the model's has grown from it."""
    state, saved = _state_of(model), _under("model", tensors)
    saved = {name if name in state else todays_weight_name(name): tensor for name, tensor in saved.items()}
    if n_known:
        saved |= {name: _widened(saved[name], state[name].shape, n_known) for name in saved.keys() & state.keys()}
    for name in state.keys() | saved.keys():
        if name not in state or name not in saved or state[name].shape != saved[name].shape:
            raise UserError(
                f"The checkpoint does not fit the model, at {name!r}. Has the model's code or size changed since?"
            )
    model.load_state_dict({name: like(state[name], tensor) for name, tensor in saved.items()}, strict=False)


def refuse_changed_code(model: nn.Module, header: dict[str, Any]) -> None:
    """A run holds no code, so a model of the user's own is tried on the probe that was stored with its weights."""
    if header.get("probe") and not gives_probe(model, header["probe"]):
        raise UserError(
            "The model's code has changed since it was trained: the same weights now give other outputs. Or it has "
            "state that is neither a parameter nor a buffer, and so was not saved. Restore the code or, if the change "
            "is meant, set allow_code_change=true."
        )


@dataclass
class Keeper:
    """Saves and restores a run's state. All processes call it, and the main one writes."""

    folder: Path
    model: nn.Module
    optimizer: OptimizerState
    carried: CarriedState | None
    progress: Progress
    length: Length
    settings: TrainingSettings
    has_stale_best: bool = False  # whether the best loss was measured in another way
    is_finished: bool = False  # whether the checkpoint that was restored leaves nothing to do

    def probe(self) -> dict[str, Any] | None:
        """Outputs to store with the weights of a user's model, which must be gathered and in eval mode."""
        s = self.settings
        return output_probe(self.model, *s.probe_shape) if s.probe_shape and s.is_save_models else None

    def save(self, is_best: bool, is_last: bool, metrics_length: int, probe: dict[str, Any] | None) -> None:
        self.progress.metrics_length = metrics_length
        weights = _named("model", {name: to_save(tensor) for name, tensor in _state_of(self.model).items()})
        state, facts = self.optimizer.saved()
        rest = _named("optimizer", state) | ({"carried": self.carried.merged()} if self.carried else {})
        header = {"progress": asdict(self.progress), "measure": self.settings.validation_keys, "probe": probe}
        header |= {"base": self.settings.base} if self.settings.base else {}

        def write() -> None:
            if is_best:  # first: after a kill between the two, the older `last` still leads here
                write_tensors(path_of(self.folder, "best"), weights, header)
            ending = {"optimizer": facts, "finished": self.length.limits() if is_last else None}
            write_tensors(path_of(self.folder, "last"), weights | rest, header | ending)

        processes.on_main(write)

    def restore(self) -> None:
        """Go back to the last checkpoint, if there is one."""
        if path_of(self.folder, "last").exists():
            tensors, header = read_checkpoint(self.folder, "last")
            load_weights(self.model, tensors)
            if self.settings.checks_code:
                with gathered(self.model):
                    refuse_changed_code(self.model, header)
            self.optimizer.restore(_under("optimizer", tensors), header["optimizer"])
            if self.carried and "carried" in tensors:
                self.carried.state.copy_(tensors["carried"])
            vars(self.progress).update(header["progress"])
            is_over = self.length.fraction(self.progress.steps, self.progress.seconds) >= 1
            self.is_finished = is_over or header["finished"] == self.length.limits()
        if (best := path_of(self.folder, "best")).exists():  # it may be from after the last checkpoint
            try:
                stored, keys = read_tensors(best)[1], self.settings.validation_keys
                self.progress.best_loss = stored["progress"]["best_loss"]
                self.progress.best_step = stored["progress"]["steps"]
                self.has_stale_best = keys is None or stored.get("measure") != keys
            except UserError:  # it is damaged, and the next validation will replace it
                self.progress.best_loss = self.progress.best_step = None

    @contextmanager
    def best_weights(self) -> Iterator[None]:
        """The model has its best weights for a while."""
        current = {name: whole(tensor).to("cpu", copy=True) for name, tensor in _state_of(self.model).items()}
        load_weights(self.model, read_checkpoint(self.folder, "best")[0])
        yield
        load_weights(self.model, _named("model", current))

    def write_status(self, status: str, reason: str | None = None) -> None:
        if processes.is_main():
            progress, n_parameters = self.progress, sum(p.numel() for p in self.model.parameters())
            facts = {"status": status, "steps": progress.steps, "tokens": progress.tokens, "parameters": n_parameters}
            facts |= {"train_seconds": progress.seconds, "valid": progress.valid, "best_loss": progress.best_loss}
            write_json(self.folder / "status.json", facts | {"best_step": progress.best_step, "reason": reason})
