"""From a checked config to a running loop: builds the parts in order, and checks what only the data can tell."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from .. import console, labml_fixes, processes
from ..caller import exiting_on_signals, own_device_random_state, own_random_state, training_alone
from ..devices import PRECISIONS, advising_on_memory, has_fast_bfloat16
from ..errors import UserError, refuse
from ..labml_fixes import internal
from ..models.probes import output_probe
from ..models.transformer import Transformer
from ..objectives.autoregressive import CrossEntropyLoss
from ..runs import Run
from ..storage import to_json
from ..text.dataset import TextDataset
from ..text.loaders import Loader
from ..text.reading import READ_KEYS, ReadOptions
from ..training.checkpoints import load_weights, read_checkpoint
from ..training.compiling import Compiled
from ..training.loop import Loop
from . import messages, stored
from .base import NOT_SET
from .placement import place
from .presets import PRESETS
from .recipes import RecipeConfigs

_COMPILE_FROM_FLOPS = 2e16  # about two minutes of an A100
_COMPILE_FROM_SECONDS = 240
_BFLOAT16_FROM_WEIGHTS = 150_000  # in the matrices: below this, the casts cost a CPU what the products gain


def once(method: Any) -> Any:
    """Remember a method's result on the instance. A config class cannot have properties."""

    @wraps(method)
    def remembered(self: Any) -> Any:
        if (name := f"{method.__name__}_result") not in self.__dict__:
            self.__dict__[name] = method(self)
        return self.__dict__[name]

    return remembered


class Setup(RecipeConfigs):
    _compiled: Compiled | None = None
    _loop: Loop
    _set_by_init: set[str]
    _unused = (
        "trainer",
        "validator",
        "training_loop",
        "loop_count",
        "loop_step",
        "save_models_interval",
        "lm",
        "progress",
        "mode",
    )

    def _value_to_compute(self, name: str) -> tuple[Any, bool]:
        is_sized = name in PRESETS["small"] or name in ("dropout", "optimizer")
        if (
            is_sized
            and self._automatic is None
            and self._saved is None
            and self._preset_name() == "auto"
            and self._chosen(name) is NOT_SET
        ):
            from .auto import automatic_recipe

            if folder := labml_fixes.restarted_folder():
                self._earlier = Run(folder).config
            self._automatic = self._earlier or automatic_recipe(self)
        return super()._value_to_compute(name)

    def _dataset(self) -> TextDataset | None:
        """The text, unless the user's own loaders and model never read it."""
        return self._own_dataset() if "text" in internal(self, "cached") else None

    @once
    def _own_dataset(self) -> TextDataset:
        return TextDataset.adopt(self.text)

    def _read_options(self) -> ReadOptions:
        return ReadOptions(**{name: getattr(self, name) for name in READ_KEYS})

    def _new_read_keys(self) -> dict[str, Any]:
        """Those that differ from the run's own or, for a new run, from the defaults."""
        before = Run(self._saved).config if self._saved else asdict(ReadOptions())
        return {name: value for name, value in asdict(self._read_options()).items() if value != before[name]}

    @once
    def _repeated_shares(self) -> dict[str, float]:
        text = self._dataset()
        return {"valid": text.repeated_share("valid")} if text and "valid" in text.tokenized() else {}

    @once
    def _is_built_in(self) -> bool:
        return (
            self._model_kind() in ("transformer", "lstm")
            and not self._overrides("step")
            and not self._overrides("loss")
        )

    @once
    def _skips_unscored(self) -> bool:
        """Half of a pair or of a masked text has no target, and needs no logits. A GPU would stall to find which."""
        is_seen = self._overrides("other_metrics") or not self._has_plain_loss()
        is_sparse = self._is_pairs() or self._setting("objective") == "diffusion"
        return (
            is_sparse
            and not is_seen
            and self._is_built_in()
            and self._model_kind() == "transformer"
            and self.device.type == "cpu"
        )

    def _has_plain_loss(self) -> bool:
        return isinstance(self.loss_func, CrossEntropyLoss) and not self._overrides("loss")

    @once
    def _state_modules(self) -> list[Any]:
        return list(dict.fromkeys(own for own in [self.accuracy, *self.state_modules] if hasattr(own, "set_state")))

    def _dtype_for(self, model: torch.nn.Module) -> torch.dtype:
        if self.precision != "auto":
            return PRECISIONS[self.precision]
        weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
        pays = self.device.type == "cuda" or (isinstance(model, Transformer) and weights >= _BFLOAT16_FROM_WEIGHTS)
        return (
            torch.bfloat16
            if pays and has_fast_bfloat16(self.device) and self._model_kind() != "lstm"
            else torch.float32
        )

    @once
    def _dtype(self) -> torch.dtype:
        return self._dtype_for(self.model)

    def _summary(self) -> str:
        return messages.summary(self)

    @once
    def _resolved(self) -> dict[str, Any]:
        return stored.resolved(self)

    def _measure(self) -> dict[str, Any] | None:
        """All that the validation loss depends on besides the weights. None if the user's code has a say."""
        is_known = self._is_built_in() and self._has_plain_loss() and isinstance(self.valid_loader, Loader)
        return {name: self._resolved().get(name) for name in ("valid_tokens", "valid_loader")} if is_known else None

    def _output_probe(self) -> dict[str, Any] | None:
        if self._model_kind() != "own":
            return None
        return output_probe(self.model, internal(self, "cached").get("n_tokens", 2), min(self.seq_len, 64))

    def _checks_code(self) -> bool:
        """Whether the model should give what it gave when it was saved. A new value for a user's key may alter that."""
        before = Run(self._saved).config if self._saved else {}
        keys = [name for name in before if "." not in name and (name not in self._keys or name == "seq_len")]
        given = internal(self, "values_override")
        return not self.allow_code_change and all(
            to_json(given.get(name, before[name])) == to_json(before[name]) for name in keys
        )

    @contextmanager
    def _computing(self, name: str) -> Iterator[None]:
        if name != "model":
            yield
            return
        # Also when a script reads it before `run`.
        with own_random_state(self.seed), own_device_random_state(self.device, self.seed):
            yield
            if isinstance(model := internal(self, "cached")[name], torch.nn.Module):
                if origin := self._origin():
                    load_weights(model, read_checkpoint(origin.path, "best")[0])
                place(self, model)

    @once
    def _prepare(self) -> None:
        """All that can fail before the first step, and before a run's folder is made."""
        refuse(self._problems())
        given = self._new_read_keys()
        if given.keys() - {"encoding"} and self.text is self._own_dataset():  # a user's own text may read them itself
            self._own_dataset().refuse_unused(given)
        with advising_on_memory():
            for name in ("train_loader", "valid_loader"):
                if not len(getattr(self, name)):
                    raise UserError(f"The {name} is empty: its text is too short.")
            if not isinstance(self.model, torch.nn.Module):
                raise UserError(f"The model option must return a torch.nn.Module, not {type(self.model).__name__}.")
            for name in ("optimizer", "objective", "samples"):
                getattr(self, name)
        if text := self._dataset():
            if self.n_tokens < text.n_tokens:
                raise UserError(
                    f"n_tokens is {self.n_tokens}, but the vocabulary has {text.n_tokens}. To bound it, set vocab_size."
                )
            if not self._overrides("sample") or self.samples.enabled:
                text.tokenizer.encode_prompt(self.prompt)
            for name in ("document_length", "valid_tokens"):  # a run stores them, so that it opens without its corpus
                getattr(self, name)
            self._repeated_shares()
            text.report  # noqa: B018 (while the text is at hand)
            text.release()
        elif self.samples.enabled:
            raise UserError("Saved samples need `text`, for its tokenizer, and your loaders and model do not use it.")
        for name in list(internal(self, "secondary_values")):
            getattr(self, name)
        refuse(
            f"There is no key '{name}.{next(iter(inner))}': {name} has no keys inside."
            for name, inner in internal(self, "secondary_values").items()
        )
        if earlier := self._saved or labml_fixes.restarted_folder():
            stored.check_corpus(self, earlier)

    def _compiling_pays(self) -> bool:
        n_steps = min((self.epochs or 1e18) * len(self.train_loader), self.max_steps or 1e18)
        flops = 6 * sum(p.numel() for p in self.model.parameters()) * n_steps * self.batch_size * self.seq_len
        is_long = flops > _COMPILE_FROM_FLOPS and (self.max_seconds or 1e18) > _COMPILE_FROM_SECONDS
        return self.device.type == "cuda" and isinstance(self.model, Transformer) and is_long and not self._is_pairs()

    def _compile(self) -> None:
        if self._compiling_pays() if self.compile is None else self.compile:
            # Layer by layer: they share one compilation, and hooks around them stay cheap.
            loss = [self.loss_func] if isinstance(self.loss_func, CrossEntropyLoss) else []
            self._compiled = Compiled([*getattr(self.model, "blocks", [self.model]), *loss], bool(self.compile))

    @contextmanager
    def _own_process(self) -> Iterator[None]:
        """Seed all that an option or a hook may draw from, and leave the caller's process as it was."""
        seed = self.seed + 1  # not the model's, or a second model that a hook makes would be its twin
        with training_alone(), exiting_on_signals(), own_random_state(seed), own_device_random_state(self.device, seed):
            yield

    def _run(self) -> Run:
        with self._own_process():
            return self._train(labml_fixes.run_folder())

    def _train(self, folder: Path) -> Run:
        self._prepare()
        before = set(internal(self, "values"))
        self.init()
        self._set_by_init = set(internal(self, "values")) - before
        self._state_modules()  # now, so that the stored config knows whether they are the user's
        with advising_on_memory(), ExitStack() as stack:
            self._compile()
            if self._compiled:
                stack.callback(self._compiled.close)
            self._loop = Loop(self, folder)
            if self._saved and self._loop.keeper.is_finished:
                raise UserError(
                    f"This run has finished, after {self.progress.steps:,} steps and {self.progress.seconds:.1f} s. "
                    "To train it further, give a longer length: max_steps, epochs or max_seconds."
                )
            if (self.stop_after_steps or 1e18) <= self.progress.steps and self._saved:
                raise UserError(
                    f"stop_after_steps is {self.stop_after_steps}, "
                    f"but the run is at step {self.progress.steps} already."
                )
            processes.on_main(lambda: stored.write(self, folder))
            self._publish()
            run = self._loop.run()
        if not console.notebook_shell():
            console.say(messages.farewell(self, run))
        self._loop.interrupts.exit_if_asked()
        return run
