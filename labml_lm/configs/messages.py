"""What a run says of itself as it starts and as it ends."""

import shlex
import sys
from collections.abc import Iterator
from typing import Any

from .. import console, processes
from ..runs import Run
from ..text.reading import left_out_lines
from .base import is_ours
from .stored import NEEDED_TO_LOAD, given_keys


def summary(c: Any) -> str:
    n_parameters, text = sum(p.numel() for p in c.model.parameters()), c._dataset()
    precision = str(c._dtype()).removeprefix("torch.")
    lines = [f"{type(c.model).__name__} of {n_parameters:,} parameters on {c.device} in {precision}"]
    lines[0] += f", in {processes.count()} processes" if processes.count() > 1 else ""
    lines[0] += f", from step {c.progress.steps:,}" if c.progress.steps else ""
    lines[0] += f" of run {c._saved.name[:8]}" if c._saved and c.progress.steps else ""
    lines[0] += f", with the best weights of run {origin.id[:8]}" if (origin := c._origin()) else ""
    if text and (tokens := text.tokenized()):
        report, unit = text.report, "pair" if c._is_pairs() else "document"
        parts = [f"{console.counted(count, unit)} for {split}" for split, count in report.documents.items()]
        lines.append(f"Read {console.counted(report.text_files + report.tables, 'file')}: {', '.join(parts)}")
        lines += left_out_lines(report.left_out)
        sizes = [
            f"{len(own):,} {split} tokens"
            + (f" ({100 * own.n_unknown / len(own):.2g}% unknown)" if own.n_unknown else "")
            for split, own in tokens.items()
        ]
        lines.append(f"{', '.join(sizes)}; a vocabulary of {text.n_tokens:,}")
    lines += [f"Not used, since {why}: {', '.join(names)}" for why, names in _unused_keys(c)]
    if c._automatic:
        shown = ("d_model", "n_layers", "seq_len", "batch_size", "dropout", "epochs")
        chosen = [f"{name}={value:g}" for name in shown if (value := getattr(c, name))]
        lines.append(f"preset=auto chose {' '.join(chosen)}")
    return "\n".join(lines)


def _unused_keys(c: Any) -> Iterator[tuple[str, list[str]]]:
    """Keys that the user set for a part that this run lacks, by cause. One config often serves several models."""
    kind, optimizer, is_diffusion = c._model_kind(), c._optimizer_name(), c._setting("objective") == "diffusion"
    of_transformer = ["n_heads", "ff_ratio", "n_local_layers", "ngram_rows"]
    of_muon = ["embedding_rate", "head_rate", "ngram_decay", "newton_schulz_steps"]
    not_of_optimizer = {
        "Muon": ["amsgrad", "d_model"],
        "AdamW": [*of_muon, "momentum", "d_model"],
        "Adam": [*of_muon, "momentum", "d_model"],
        "Noam": [*of_muon, "momentum"],
        "SGD": [*of_muon, "betas", "eps", "amsgrad", "d_model"],
    }
    of_diffusion = ["samples.steps", "samples.num_restored", "samples.restore_length"]
    causes = {
        "the model is an LSTM": kind == "lstm" and [*of_transformer, "activation_checkpointing"],
        "the model is pretrained": kind == "pretrained" and [*of_transformer, "d_model", "n_layers", "dropout"],
        f"the optimizer is {optimizer}": [f"optimizer.{name}" for name in not_of_optimizer.get(optimizer, [])],
        "samples.enabled is off": not c.samples.enabled
        and [f"samples.{name}" for name in c.samples._keys if name != "enabled"],
        "the objective is not diffusion": c.samples.enabled and not is_diffusion and of_diffusion,
        "the batches are not random windows": (c._is_pairs() or c._setting("train_loader") == "sequential_train_loader")
        and ["dataloader_shuffle_with_replacement"],
        "the validation text is named": (c.valid_text or c.valid_source) and ["strict_split"],
        "pairs are shuffled in each epoch": c._is_pairs() and ["shuffle_documents"],
        "there is one process": processes.count() == 1 and ["parallel"],
        "no checkpoints are kept": not c.is_save_models and ["save_every"],
    }
    given = given_keys(c)
    for cause, names in causes.items():
        if unused := [name for name in names or () if name in given]:
            yield cause, unused


def farewell(c: Any, run: Run) -> str:
    """What happened, where it is, and the next command to try."""
    own_code = run.stored["code"]["from_class"]
    file = getattr(sys.modules.get(type(c).__module__), "__file__", "") if not is_ours(type(c)) else ""
    file = file or "YOUR_FILE.py"
    module = (
        f" --user-module {shlex.quote(file)}"
        if own_code and (run.status != "finished" or NEEDED_TO_LOAD & set(own_code))
        else ""
    )
    if run.status != "finished":
        command = f"labml-lm resume {run.id[:8]}{module}"
    elif c._is_pairs():
        command = f"labml-lm translate {run.id[:8]} SOURCE_FILE{module}"
    elif c._dataset() and c.document_length and not c.prompt:
        command = f"labml-lm generate {run.id[:8]} --num-samples 5{module}"
    else:
        prompt = c.prompt.strip().partition("\n")[0].replace("\\", "\\\\") if c._dataset() else ""
        command = f"labml-lm generate {run.id[:8]} --prompt {shlex.quote(prompt)}{module}"
    is_useful = c.is_save_models and c._dataset()
    return f"\n{run}" + (f"\n\nNext, try: {command}" if is_useful else "")
