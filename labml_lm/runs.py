"""Runs on the disk: finding them, and reading what they did. Nothing here needs torch."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .console import repeated_note, table, to_html
from .errors import UserError
from .migrations import read_config
from .pretrained import is_pretrained
from .reporting.metrics import Metrics
from .storage import is_locked, read_json
from .text.reading import READ_KEYS

if TYPE_CHECKING:
    from .reporting.plots import Plot

STATUSES = ("running", "finished", "paused", "interrupted", "failed", "killed")
PATH_KEYS = ("text", "valid_text", "test_text", "source", "target", "valid_source", "valid_target")
# The keys that still matter once a run is trained.
MODEL_KEYS = ("device", "precision", "seq_len", "allow_code_change")
SAMPLING_KEYS = ("prompt_separator", "document_length")
CORPUS_KEYS = (*PATH_KEYS, *READ_KEYS, "valid_tokens")
LOADING_KEYS = (*MODEL_KEYS, *SAMPLING_KEYS, *CORPUS_KEYS)


@dataclass
class Validation:
    """The figures of one validation. Losses are in nats per token."""

    loss: float
    accuracy: float | None
    perplexity: float
    bits_per_byte: float | None
    tokens: int
    unknown_share: float = 0.0
    is_capped: bool = False  # whether `valid_tokens` limited it to a subset
    is_upper_bound: bool = False  # as a diffusion model's loss and perplexity are
    repeated_share: float = 0.0  # of the validation text: what the training text holds word for word

    def __post_init__(self) -> None:
        self.perplexity = math.inf if self.perplexity is None else self.perplexity  # which JSON cannot spell

    def __str__(self) -> str:
        parts = [
            f"loss {self.loss:.4f}" + repeated_note(self.repeated_share),
            self.accuracy is not None and f"accuracy {self.accuracy:.1%}",
            f"perplexity {self.perplexity:,.2f}" + " (an upper bound)" * self.is_upper_bound,
            self.bits_per_byte and f"{self.bits_per_byte:.3f} bits per byte",
            self.unknown_share and f"{100 * self.unknown_share:.2g}% unknown tokens",
            f"{self.tokens:,} tokens" + " (a subset, capped by valid_tokens)" * self.is_capped,
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


@dataclass
class Run:
    path: Path
    status: str = "killed"  # one of STATUSES
    steps: int = 0
    tokens: int = 0
    parameters: int = 0
    train_seconds: float = 0.0
    valid: Validation | None = None  # of the last checkpoint's weights, if they were validated
    best_loss: float | None = None
    best_step: int | None = None
    reason: str | None = None  # why it failed

    @classmethod
    def open(cls, path: Path) -> Run:
        facts = read_json(path / "status.json") if (path / "status.json").exists() else {}
        if facts.get("status") == "running" and not is_locked(path):
            facts["status"] = "killed"
        facts["valid"] = facts.get("valid") and Validation(**facts["valid"])
        return cls(path, **facts)

    @property
    def run(self) -> str:
        return str(self.path)

    @property
    def id(self) -> str:
        return self.path.name

    @cached_property
    def stored(self) -> dict[str, Any]:
        return read_config(self.path)

    @property
    def config(self) -> dict[str, Any]:
        """Every key with the value that it had."""
        return self.stored["config"]

    @property
    def read(self) -> dict[str, Any] | None:
        """How many files, documents and tokens the run read, and what it left out."""
        return self.stored["read"]

    @property
    def metrics(self) -> Metrics:
        """Each metric's steps and values, as the file has them now."""
        return Metrics.read(self.path)

    def has_checkpoint(self, checkpoint: str) -> bool:
        return any(self.path.glob(f"checkpoints/{checkpoint}.safetensors"))

    def can_load(self) -> bool:
        return self.has_checkpoint("*") and (self.path / "tokenizer.json").exists()

    def can_resume(self) -> bool:
        return self.has_checkpoint("last") or self.status == "running"

    def can_generate(self) -> bool:
        return self.can_load() and self.config.get("source") is None

    def can_chat(self) -> bool:
        has_learnt = self.config.get("chat") or self.config.get("source") is not None
        replies = has_learnt or (self.path / "huggingface/chat_template.jinja").exists()
        return self.can_load() and replies and self.config.get("objective") != "diffusion"

    def can_translate(self) -> bool:
        return self.can_load() and self.config.get("source") is not None

    def can_export(self) -> bool:
        model = self.config.get("model")
        return self.can_load() and (model in ("transformer", "llama") or is_pretrained(model))

    def plot(self, by: str = "tokens", out: str | os.PathLike[str] | None = None) -> "Plot":
        return plot(self, by, out)

    def to_json(self) -> dict[str, Any]:
        facts = {name: value for name, value in asdict(self).items() if name != "path"}
        return {"run": self.run, **facts, "read": self.read}

    def __fspath__(self) -> str:
        return self.run

    def __str__(self) -> str:
        done = (
            f"{self.steps:,} steps, {self.tokens:,} tokens, {self.train_seconds:.1f} s, {self.parameters:,} parameters"
        )
        rows = [("run", self.path), (self.status, done)]
        rows += [(name, value) for name, value in (("reason", self.reason), ("valid", self.valid)) if value]
        if self.best_loss is not None and self.has_checkpoint("best"):
            step = "" if self.best_step is None else f" at step {self.best_step:,}"
            rows.append(("best", f"loss {self.best_loss:.4f}{step}: the weights that commands load"))
        return table(rows)

    def _repr_html_(self) -> str:
        return to_html([(str(self), "plain")])


RunName = Run | str | os.PathLike[str]


def run_folders() -> list[Path]:
    from .labml_fixes import project_folders

    return sorted(file.parent for file in project_folders()[0].glob("*/*/config.json"))


def list_runs() -> list[Run]:
    """This project's runs. The one that was started or resumed last is at the end."""

    def opened(folder: Path) -> Run:
        try:
            run = Run.open(folder)
            run.stored = read_config(folder)
        except UserError:
            run = Run(folder, "unreadable")
            run.stored = {
                "config": {},
                "given": [],
                "read": None,
                "started_at": (folder / "config.json").stat().st_mtime,
            }
        return run

    return sorted(map(opened, run_folders()), key=lambda run: run.stored["started_at"])


def find_run(name: RunName, is_fit: Callable[[Run], bool] = lambda run: True) -> Run:
    """A run from its folder, a unique prefix of its id, or `latest`: the newest that is fit, if any is."""
    name = os.fspath(name)
    if os.path.isfile(Path(name).expanduser() / "config.json") and name:
        if any(Path(name).expanduser().glob("model*.safetensors")):
            raise UserError(f"{name} holds a Hugging Face model, not a run. Write hf:{name}")
        return Run.open(Path(name).expanduser().resolve())
    folders = run_folders()
    matches = [folder for folder in folders if name and folder.name.startswith(name)]
    if name == "latest":
        runs = list_runs()
        matches = [run.path for run in ([*filter(is_fit, runs)] or runs)[-1:]]
    if len(matches) > 1:
        raise UserError(f"{name!r} begins the ids of several runs: {', '.join(folder.name for folder in matches[:5])}.")
    if not matches:
        remedy = "`labml-lm runs` lists them." if folders else "This project has none yet: start with `labml-lm train`."
        raise UserError(f"There is no run {name!r}. Name a run's folder, the start of its id, or `latest`. {remedy}")
    return Run.open(matches[0])


def as_settings(run: Run, keys: Iterable[str]) -> str:
    """Some of a run's keys as KEY=VALUE, in brief."""

    def short(value: Any) -> str:
        text = Path(value).name if isinstance(value, str) and os.path.isabs(value) else str(value)
        return text if len(text) <= 24 else text[:21] + "..."

    return " ".join(f"{key}={short(run.config[key])}" for key in keys if run.config.get(key) is not None)


def differences(runs: Sequence[Run]) -> list[str]:
    """For each run, its model if the user's code for that differs, and the keys that someone set and that differ."""
    given = dict.fromkeys(key for run in runs for key in run.stored["given"])
    keys = [key for key in given if any(run.config.get(key) != runs[0].config.get(key) for run in runs)]
    models = [run.stored.get("code", {}).get("model") or "" for run in runs]
    is_shown = len(set(models) - {""}) > 1 or (len(set(models)) > 1 and not keys)
    return [f"{model * is_shown} {as_settings(run, keys)}".strip() for run, model in zip(runs, models, strict=True)]


def plot(runs: RunName | Iterable[RunName], by: str = "tokens", out: str | os.PathLike[str] | None = None) -> "Plot":
    """The loss and accuracy of one run or of many, by `tokens` or by `time`, as a matplotlib figure and in `out`."""
    from .reporting.plots import draw

    found = [find_run(run) for run in ([runs] if isinstance(runs, Run | str | os.PathLike) else runs)]
    labels = [label[:60] for label in differences(found)]
    if len(set(labels)) < len(labels) or not all(labels):
        labels = [f"{run.id[:8]} {label}" for run, label in zip(found, labels, strict=True)]
    figure = draw({label: run.metrics for label, run in zip(labels, found, strict=True)}, by)
    if out is not None:
        figure.save(Path(out))
    return figure
