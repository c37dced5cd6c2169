"""What a run says of itself as it starts and as it ends."""

import shlex
import sys
from collections import defaultdict
from typing import Any

from .. import console, processes
from ..data_kinds import WINDOW_KEYS
from ..labml_fixes import Tables, is_ours
from ..runs import Run
from ..text.reading import left_out_lines
from ..training.rates import Linear
from .base import CheckedConfigs, values_of
from .choices import PARTS, TRANSFORMER_KEYS
from .forward import forward_of
from .placement import training_dtype
from .resolution import Config, resolution
from .stored import NEEDED_TO_LOAD, given_keys


def summary(c: Config, config: dict[str, Any]) -> str:
    r = resolution(c)
    n_parameters, text = sum(p.numel() for p in c.model.parameters()), r.dataset_in_use
    precision = str(training_dtype(c)).removeprefix("torch.")
    name = r.values["model"] if r.choices.model_kind == "pretrained" else type(c.model).__name__
    lines = [f"{name} of {n_parameters:,} parameters on {c.device} in {precision}"]
    if r.choices.has_lora:
        lines[0] += f", of which LoRA trains {sum(p.numel() for p in c.model.parameters() if p.requires_grad):,}"
    lines[0] += f", in {processes.count()} processes" if processes.count() > 1 else ""
    lines[0] += f", from step {c.progress.steps:,}" if c.progress.steps else ""
    lines[0] += f" of run {r.saved.id[:8]}" if r.saved and c.progress.steps else ""
    lines[0] += f", with the best weights of run {origin.id[:8]}" if (origin := r.origin) else ""
    lines.append(_optimizer_line(c, config))
    if text and (tokens := text.tokenized()):
        report, unit = text.report, r.choices.data.unit
        parts = [f"{console.counted(count, unit)} for {split}" for split, count in report.documents.items()]
        lines.append(f"Read {console.counted(report.text_files + report.tables, 'file')}: {', '.join(parts)}")
        lines += left_out_lines(report.left_out)
        sizes = [
            f"{len(ids):,} {split} tokens"
            + (f" ({100 * ids.n_unknown / len(ids):.2g}% unknown)" if ids.n_unknown else "")
            for split, ids in tokens.items()
        ]
        lines.append(f"{', '.join(sizes)}; a vocabulary of {text.n_tokens:,}")
    given, by_cause = given_keys(c, config), defaultdict(list)
    for name, cause in unused_keys(c).items():
        if name in given and not _is_usual(c, name):
            by_cause[cause].append(name)
    lines += [f"Not used, since {cause}: {', '.join(names)}" for cause, names in by_cause.items()]
    if r.automatic:
        shown = ("d_model", "n_layers", "seq_len", "batch_size", "dropout", "epochs")
        chosen = [f"{name}={value:g}" for name in shown if (value := getattr(c, name))]
        lines.append(f"preset=auto chose {' '.join(chosen)}")
    return "\n".join(lines)


def _optimizer_line(c: Config, config: dict[str, Any]) -> str:
    name, warmup = config.get("optimizer.optimizer", type(c.optimizer).__name__), config.get("optimizer.warmup", 0)
    rate = config.get("optimizer.learning_rate", float(c.optimizer.param_groups[0]["lr"]))
    is_flat = isinstance(c.schedule, Linear) and not c.decay_share
    parts = [
        f"{name} at a learning rate of {rate:g}",
        warmup != 0 and ("a short warm-up" if warmup is None else f"a warm-up of {warmup:,} steps"),
        not is_flat and f"{config.get('schedule', 'your own')} schedule",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def unused_keys(c: Config) -> dict[str, str]:
    """The keys for a part that this run lacks, each with the cause. One config often serves several models."""
    r = resolution(c)
    choices = r.choices
    kind, optimizer = choices.model_kind, choices.optimizer
    of_muon = [f"{part}_{kind}" for part in ("embedding", "head", "ngram") for kind in ("rate", "decay")]
    of_muon.append("newton_schulz_steps")
    not_of_optimizer = {
        "Muon": ["amsgrad", "d_model"],
        "AdamW": [*of_muon, "momentum", "d_model"],
        "Adam": [*of_muon, "momentum", "d_model"],
        "Noam": [*of_muon, "momentum"],
        "SGD": [*of_muon, "betas", "eps", "amsgrad", "d_model"],
    }
    not_of_llama = [name for name in TRANSFORMER_KEYS if name not in ("n_heads", "ff_ratio")]
    causes = {
        "the model is an LSTM": kind == "lstm" and [*TRANSFORMER_KEYS, "activation_checkpointing"],
        "the model is Llama": kind == "llama" and not_of_llama,
        "the model is pretrained": kind == "pretrained" and [*TRANSFORMER_KEYS, "d_model", "n_layers", "dropout"],
        "your model does not read them": kind == "own" and [name for name in PARTS if name not in r.tables.computed],
        "the run needs every logit, or the vocabulary is small": not forward_of(c).sampled and ["sampled_softmax"],
        f"the optimizer is {optimizer}": [f"optimizer.{name}" for name in not_of_optimizer.get(optimizer, [])],
        **choices.objective.unused_keys,
        "samples.enabled is off": not c.samples.enabled
        and [f"samples.{name}" for name in c.samples._rules if name != "enabled"],
        "the batches are not random windows": r.values["train_loader"] == "sequential_train_loader" and WINDOW_KEYS,
        "the validation text is named": (c.valid_text or c.valid_source) and ["strict_split"],
        **choices.data.unused_keys,
        f"the schedule is {r.values['schedule']}": r.values["schedule"] in ("cosine", "constant") and ["decay_share"],
        "there is one process": processes.count() == 1 and ["parallel"],
        "no checkpoints are kept": not c.is_save_models and ["save_every"],
    }
    return {name: cause for cause, names in causes.items() for name in names or ()}


def _is_usual(c: Config, name: str) -> bool:
    """Whether a key has the value that it would have had anyway, as most have in a run's whole config."""
    parent, _, inner = name.rpartition(".")
    conf = resolution(c).tables.nested.get(parent, c)
    if not isinstance(conf, CheckedConfigs):
        return False
    tables = Tables(conf)
    from_our_option = tables.on_instance if parent else {}
    return values_of(conf).get(inner) == (tables.defaults | conf._suggested() | from_our_option).get(inner)


def interruption(c: Config, run: Run) -> str:
    """After Ctrl-C: where the run stands, and how to go on from Python."""
    name, code = repr(run.id[:8]), run.stored["code"]
    if run.status != "interrupted":
        return f"Interrupted, but the run had {run.status} at step {run.steps:,}. It is labml_lm.find_run({name})"
    if not c.is_save_models:
        return f"Interrupted at step {run.steps:,}. Nothing was saved, since is_save_models is off."
    needed = [f"configs={type(c).__name__}"] * (not is_ours(type(c))) + [f"{key}=..." for key in code["objects"]]
    return (
        f"Interrupted at step {run.steps:,}, and saved. To go on: run = labml_lm.resume({', '.join([name, *needed])})"
    )


def farewell(c: Config, run: Run) -> str:
    """What happened, where it is, and the next command to try."""
    own_code = run.stored["code"]["from_class"]
    file = getattr(sys.modules.get(type(c).__module__), "__file__", "") if not is_ours(type(c)) else ""
    file = file or "YOUR_FILE.py"
    module = (
        f" --user-module {shlex.quote(file)}"
        if own_code and (run.status != "finished" or NEEDED_TO_LOAD & set(own_code))
        else ""
    )
    if not (c.is_save_models and resolution(c).dataset_in_use):
        return f"\n{run}"
    if run.status == "finished":
        command = resolution(c).choices.data.next_command(run.id[:8], c.prompt, c.document_length)
    else:
        command = f"labml-lm resume {run.id[:8]}"
    return f"\n{run}\n\nNext, try: {command}{module}"
