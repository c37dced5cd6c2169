"""LoRA (Hu et al., 2021), through peft: each linear layer's weight W stays as it is, and W + (α / rank) B A is used.

A checkpoint holds A and B alone, so it names the base model, and the revision of it that they were trained for.
"""

import hashlib
import os
import warnings
from pathlib import Path
from typing import Any

import xxhash

from ..errors import UserError, first_line, import_extra
from ..pretrained import newest_commit

ALPHA = 16  # whatever the rank, so that one learning rate suits all. It is part of the stored format.


def add_adapters(inner: Any, rank: int) -> None:
    """To every linear layer but the output layer. All other weights are frozen."""
    peft = import_extra("peft", "hf")
    settings = peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules="all-linear")
    try:
        with warnings.catch_warnings(action="ignore"):  # that GPT-2's layers are transposed, which it sees to
            peft.inject_adapter_in_model(settings, inner)
    except ValueError as error:
        raise UserError(f"peft cannot adapt this model, so leave lora_rank out. It says: {first_line(error)}") from None


def merge_adapters(inner: Any) -> None:
    """Leave plain layers that compute the same."""
    adapted = import_extra("peft.tuners.lora", "hf").LoraLayer
    layers = {name: layer for name, layer in inner.named_modules() if isinstance(layer, adapted)}
    for layer in layers.values():
        layer.merge()
    for name, layer in layers.items():
        if not name.endswith(".base_layer"):  # a mixture of experts has one adapter inside another
            inner.set_submodule(name, layer.get_base_layer())
    vars(inner).pop("peft_config", None)


def base_of(name: str, revision: str | None) -> dict[str, str]:
    """Where a model is, with the hub's commit or, for a folder, a hash of its weights."""
    if not os.path.isdir(folder := name.removeprefix("hf:")):
        if revision and os.path.isabs(folder):
            raise UserError(f"This run's base model is no longer in {folder}. Say where it is with model=hf:FOLDER.")
        return {"model": name, "revision": revision or newest_commit(name)}
    digest = xxhash.xxh3_128()
    for path in sorted(Path(folder).glob("*.safetensors")):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return {"model": f"hf:{os.path.abspath(folder)}", "revision": digest.hexdigest()}
