"""Whether a config's names and files exist, and whether its keys fit together. Nothing here reads the corpus."""

import os
from collections.abc import Iterator
from typing import Any

from .. import processes
from ..errors import UserError, did_you_mean, import_extra, one_of
from ..pretrained import is_pretrained
from ..text.finding import as_list, find_files
from ..text.subwords import MIN_VOCAB_SIZE
from .base import option_names, overrides
from .choices import PARTS, SHAPE_KEYS
from .presets import AUTO_NEEDS, LENGTHS
from .resolution import Config, Resolution, resolution


def missing_origin(c: Config) -> list[str]:
    try:
        resolution(c).origin  # noqa: B018
    except UserError as error:
        return [f"init_from: {error}"]
    return []


def problems(c: Config) -> list[str]:
    r = resolution(c)
    return [*_origin_problems(r)] or [*_name_problems(r), *_file_problems(r), *_conflicts(r)]


def _origin_problems(r: Resolution) -> Iterator[str]:
    if not (origin := r.origin):
        return
    chosen, code = r.tables.chosen, origin.stored["code"]
    for name in (*SHAPE_KEYS, "vocab_size", "min_count"):
        may_move = name == "model" and origin.config["lora_rank"] and is_pretrained(chosen.get(name))
        if name in origin.config and chosen.get(name, origin.config[name]) != origin.config[name] and not may_move:
            kept = f"init_from keeps the shape and the tokenizer of its run, which has {name}={origin.config[name]}."
            can_adapt = name == "lora_rank" and origin.config.get("model") != "transformer" and origin.can_export()
            yield kept + " To adapt its weights, export it, and use model=hf:FOLDER." * can_adapt
    for name in {"model", "tokenizer", *PARTS} & {*code["from_class"], *code["objects"]}:
        if chosen.get(name) is None and not r.tables.option(name, origin.config.get(name)):
            yield f"The run of init_from took its {name} from your own code. Give the same `{name}` here."
    if chosen.get("preset") == "auto":
        yield "preset=auto chooses a shape, and init_from has one already. Leave `preset` out."


def _name_problems(r: Resolution) -> Iterator[str]:
    values = r.values
    for name, is_object in (("model", lambda value: hasattr(value, "state_dict")), ("tokenizer", callable)):
        if not (is_pretrained(value := values[name]) or is_object(value) or r.tables.option(name, value)):
            yield from one_of([*option_names(r.c, name), "hf:NAME"], **{name: str(value)[:60]})
    needed = (
        "optimizer",
        "objective",
        "samples",
        "device",
        "loss_func",
        "train_loader",
        "valid_loader",
        "schedule",
        "feed_forward",
        "attention",
        "norm",
    )
    yield from (f"{name} is empty. Give it a value, or leave it out." for name in needed if values[name] is None)
    kind, is_option = r.tables.types["schedule"], r.tables.option("schedule", values["schedule"])
    if not (is_option if kind in (str, "str") else "Callable" in str(kind) or kind in (Any, "Any")):
        yield "`schedule` is our key for the learning rate, and your class means something else by it. Rename yours."
    for writer in () if r.is_loading else values["writers"]:
        try:
            import_extra(writer, writer)
        except UserError as error:
            yield str(error)


def _file_problems(r: Resolution) -> Iterator[str]:
    for name, value in ({} if r.is_loading else r.paths).items():
        if not value or not all(isinstance(each, str | os.PathLike) for each in as_list(value)):
            yield f"{name} must be a file, a folder, a glob or a list of those, not {str(value)[:60]!r}."
            continue
        try:
            find_files(value)
        except UserError as error:
            hint = did_you_mean(str(value), option_names(r.c, name)) if "Did you mean" not in str(error) else ""
            yield f"{name}: {error}{hint}"


def _conflicts(r: Resolution) -> Iterator[str]:
    values, choices = r.values, r.choices
    get, kind = values.__getitem__, choices.model_kind

    def are_numbers(*names: str) -> bool:
        """A user's option may give a size, and it is not run here."""
        return all(isinstance(values[name], int) for name in names)

    if kind in ("transformer", "llama") and are_numbers("d_model", "n_heads") and get("d_model") % (2 * get("n_heads")):
        yield (
            f"d_model ({get('d_model')}) must be a multiple of twice n_heads ({get('n_heads')}): "
            "rotary embeddings (RoPE) turn pairs of channels."
        )
    if are_numbers("accumulation_steps", "batch_size") and get("accumulation_steps") > get("batch_size"):
        yield (
            f"accumulation_steps ({get('accumulation_steps')}) cannot be more than batch_size "
            f"({get('batch_size')}), which it divides up."
        )
    if get("tokenizer") == "bpe" and are_numbers("vocab_size") and get("vocab_size") < MIN_VOCAB_SIZE:
        yield f"vocab_size must be at least {MIN_VOCAB_SIZE} for bpe, which has a token for every byte."
    if (get("tokenizer") == "byte" or is_pretrained(get("tokenizer"))) and not r.saved:
        for name in filter(choices.chosen.get, ("vocab_size", "min_count")):
            yield f"tokenizer={get('tokenizer')} has a fixed vocabulary, so `{name}` cannot bound it. Leave that out."
    for first, second in (("source", "target"), ("valid_source", "valid_target")):
        if (get(first) is None) != (get(second) is None):
            yield f"{first} and {second} go together, and one is missing."
    yield from choices.data.conflicts(values)
    yield from choices.objective.conflicts(kind, choices.chosen)
    if kind == "pretrained" and not is_pretrained(get("tokenizer")):
        yield f"{get('model')} was trained with its own tokenizer, so leave `tokenizer` out."
    if choices.has_lora and kind != "pretrained":
        yield "lora_rank adapts a pretrained model, so it needs model=hf:NAME. A run of your own goes on by init_from."
    may_be_sized = kind in ("transformer", "llama") or (kind == "own" and r.tables.option("model", get("model")))
    if choices.preset == "auto" and not r.saved and not (may_be_sized and get("max_seconds")):
        yield AUTO_NEEDS
    if not any(get(name) for name in LENGTHS):
        yield "The run has no length. Set epochs, max_steps or max_seconds."
    if processes.count() > 1 and overrides(r.c, "step") and not r.is_loading:
        yield "An overridden `step` would not share its gradients between processes. Override `loss` instead."
