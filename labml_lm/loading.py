"""Opening a saved run, a Hugging Face model or an ensemble."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .caller import own_random_state
from .configs.reopening import load_run
from .devices import PRECISIONS
from .errors import UserError, one_of, refuse
from .language_model import LanguageModel
from .models.packing import pack_linear_layers
from .models.predictors import Ensemble, predictor_for, transformers_in
from .models.probes import working_device
from .pretrained import is_pretrained
from .runs import Run, RunName, find_run
from .scoring.rows import window_for
from .scoring.settings import Reading
from .text.subwords import Subwords
from .tracing.choosing import with_traced_step

_HUB_SCORING_WINDOW = 2048  # many models have positions for far more than most machines can score at once


def _fingerprint(model: nn.Module) -> str:
    """A hash of values from all over the weights, rounded so that it is the same in either precision."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        flat = parameter.detach().flatten()
        sample = torch.cat([flat[:512], flat[len(flat) // 2 :][:512], flat[-512:]])
        digest.update(sample.to("cpu", torch.bfloat16).view(torch.int16).numpy().data)
    return digest.hexdigest()[:32]


@own_random_state()
def load(
    model: RunName | Sequence[RunName] = "latest",
    config: Mapping[str, Any] | None = None,
    /,
    *,
    configs: type | None = None,
    checkpoint: str = "best",
    traced: bool | None = None,
    **keys: Any,
) -> LanguageModel:
    """A run (its folder, the start of its id, or `latest`), `hf:NAME`, or a list of those as an ensemble.

    Keys such as `device`, `precision` and `seq_len` override the run's own. `traced` says whether decoding runs in
    ONNX Runtime: by default it does once that pays.
    """
    overrides = {**(config or {}), **keys}
    if isinstance(model, list | tuple):
        return _ensemble(
            [load(each, overrides, configs=configs, checkpoint=checkpoint, traced=traced) for each in model]
        )
    precision = overrides.pop("precision", "float32")
    refuse(one_of([*PRECISIONS, "int8"], precision=precision))
    dtype, is_int8 = PRECISIONS.get(precision, torch.float32), precision == "int8"
    if is_int8 and traced is False:
        raise UserError("precision=int8 is a form of the traced step, so it does not go with traced=False.")
    if is_int8 or traced:
        overrides = {"device": "cpu"} | overrides
    if is_pretrained(model):
        module, lm = _open_pretrained(str(model), dtype, overrides)
        has_own_code = False
    else:
        loaded = load_run(find_run(model, Run.can_load), configs, checkpoint, overrides)  # type: ignore[arg-type]
        module, has_own_code = loaded.c.model, loaded.has_own_code
        _cast(module, dtype, with_buffers=has_own_code)
        lm = loaded.language_model()
    lm.fingerprint = _fingerprint(module.requires_grad_(False))
    n_bytes = sum(parameter.nbytes for parameter in module.parameters())
    if not has_own_code and not is_int8:
        pack_linear_layers(module)
    lm.predictor = with_traced_step(lm.predictor, n_bytes, traced, is_int8)
    return lm


def _cast(model: nn.Module, dtype: torch.dtype, with_buffers: bool) -> None:
    """The buffers of the models that we know are for positions, and need float32."""
    frequencies = [(each, each.frequencies) for each in transformers_in(model)]
    if with_buffers:
        model.to(dtype)
    for parameter in () if with_buffers else model.parameters():
        parameter.data = parameter.data.to(dtype)
    for transformer, exact in frequencies:
        transformer.frequencies = exact


def _open_pretrained(name: str, dtype: torch.dtype, overrides: dict[str, Any]) -> tuple[nn.Module, LanguageModel]:
    from .models.huggingface import HuggingFace

    refuse(
        f"{key} cannot be set for {name}. Its keys are device, precision and seq_len."
        for key in overrides.keys() - {"device", "seq_len"}
    )
    seq_len = Reading(seq_len=overrides.get("seq_len")).seq_len
    device = working_device(overrides.get("device", "auto"))
    module = HuggingFace.load(name, dtype).to(device).eval()
    tokenizer = Subwords.pretrained(name, module.tokenizer, adds_bos=module.is_causal)
    predictor = predictor_for(module, len(tokenizer), module.max_window or 1024)
    predictor.window = window_for(predictor, seq_len)
    predictor.scoring_window = seq_len or min(predictor.window, _HUB_SCORING_WINDOW)
    return module, LanguageModel(predictor, tokenizer, name, is_pretrained=True)


def _ensemble(members: list[LanguageModel]) -> LanguageModel:
    if not members:
        raise UserError("An ensemble needs at least one model.")
    first = members[0]
    for other in members[1:]:
        if other.tokenizer.itos != first.tokenizer.itos:
            raise UserError(
                f"{first.name} and {other.name} have different vocabularies, so they cannot form an ensemble."
            )
    if len(members) == 1:
        return first
    name, fingerprint = " + ".join(member.name for member in members), "".join(member.fingerprint for member in members)
    return replace(
        first,
        predictor=Ensemble([member.predictor for member in members]),
        name=name,
        origin={},
        fingerprint=fingerprint,
    )
