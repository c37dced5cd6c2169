"""Making a new model ready: its seed, its first weights, its precision, and a device that trains it rightly."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .. import processes
from ..caller import own_device_random_state, own_random_state
from ..conversion import takes
from ..devices import CPU, PRECISIONS, checked_device, has_fast_bfloat16
from ..errors import UserError, refuse
from ..migrations import read_tokenizer
from ..models.kernels import use_fast_kernels
from ..models.part_checks import check_forward, check_parts
from ..models.predictors import has_own_code, transformers_in
from ..models.probes import model_fault
from ..models.transformer import Transformer
from ..training.checkpoints import load_weights, read_checkpoint
from ..training.parallel import shard
from .presets import AUTO_NEEDS
from .resolution import Config, resolution

_MPS_LONGEST_SUM = 32_768
LONGEST_CHECK = 1024  # tokens, in the checks of a user's parts
_SHORT_ROW = 32  # tokens in a pair or a chat, for which seq_len is only a limit
_BFLOAT16_FROM = 6e7  # the matrices' weights × a batch's tokens. Below this, casts cost a CPU what the products gain.


@contextmanager
def placing_model(c: Config) -> Iterator[None]:
    """Around the option that makes the model, whoever reads `c.model` first."""
    r = resolution(c)
    with own_random_state(c.seed), own_device_random_state(c.device, c.seed):
        yield
        if isinstance(model := r.tables.computed["model"], nn.Module):
            if r.automatic and not (transformers_in(model) or r.choices.follows_our_recipe):
                raise UserError(AUTO_NEEDS)
            use_fast_kernels(model)
            if not r.is_loading:
                _check_own_code(c, model)
            if origin := r.origin:
                n_known = len(read_tokenizer(origin.path).get("tokens", ()))
                load_weights(model, read_checkpoint(origin.path, "best")[0], n_known)
            if r.is_loading or r.is_trial:
                model.to(c.device)
            else:
                _place_for_training(c, model)


def _check_own_code(c: Config, model: nn.Module) -> None:
    """A model that only holds ours may use it in any way, so there only the parts that were given by key are tried."""
    r = resolution(c)
    is_causal, length = r.choices.objective.is_causal, min(c.seq_len, 32 if r.is_trial else LONGEST_CHECK)
    has_our_forward, trial = type(model).forward is Transformer.forward, (c.device, r.n_tokens_in_use, length)
    if isinstance(model, Transformer) and model.causal != is_causal:
        raise UserError(f"objective={r.choices.objective.name} needs a Transformer with causal={is_causal}.")
    if (has_our_forward and has_own_code(model)) or set(r.own_parts) - {"model"}:
        for transformer in transformers_in(model):
            check_parts(transformer, *trial, " and ".join(r.own_parts))
    if isinstance(model, Transformer) and is_causal and not has_our_forward and takes(model.forward, 1):
        check_forward(model, *trial)


def training_dtype(c: Config) -> torch.dtype:
    if c.precision != "auto":
        return PRECISIONS[c.precision]
    choices = resolution(c).choices
    weights = sum(module.weight.numel() for module in c.model.modules() if isinstance(module, nn.Linear))
    is_transformer = choices.follows_our_recipe or choices.is_from_transformers
    n_tokens = c.batch_size * (c.seq_len if choices.data.is_running_text else _SHORT_ROW)
    pays = c.device.type == "cuda" or (is_transformer and weights * n_tokens >= _BFLOAT16_FROM)
    is_used = pays and has_fast_bfloat16(c.device) and choices.model_kind != "lstm"
    return torch.bfloat16 if is_used else torch.float32


def known_faults(c: Config, model: nn.Module, device: torch.device) -> Iterator[str]:
    """Combinations that give wrong gradients in ways that a small trial does not show. Numbers are torch's issues."""
    rates = [getattr(module, name, 0) for module in model.modules() for name in ("p", "dropout")]
    has_dropout = any(isinstance(rate, float) and rate > 0 for rate in rates)
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    if device.type == "cuda" and recurrent and c.parallel == "fsdp" and processes.count() > 1:
        yield "With parallel=fsdp, cuDNN moves an LSTM's weights, and they would never train. Use parallel=ddp."
    if device.type != "mps":
        return
    longest_sum = max(c.n_tokens, c.seq_len * -(-c.batch_size // c.accumulation_steps))
    faults = {
        "activation_checkpointing with dropout": c.activation_checkpointing and has_dropout,  # 127676
        "an LSTM with dropout between its layers": any(module.dropout for module in recurrent),  # 190056
        "precision=bfloat16 before torch 2.13": c.precision == "bfloat16" and torch.__version__ < "2.13",  # 195910
        f"a vocabulary or a micro-batch of over {_MPS_LONGEST_SUM:,} tokens before torch 2.14": (  # 177116
            longest_sum > _MPS_LONGEST_SUM and torch.__version__ < "2.14"
        ),
    }
    yield from (f"On mps, {what} gives wrong gradients. Use device=cpu." for what, applies in faults.items() if applies)


def _fault(c: Config, model: nn.Module) -> str | None:
    """What is wrong with the model's step on the device. All processes that train together come to one answer."""
    is_on_cpu = c.device == CPU
    fault = None if is_on_cpu else model_fault(model, c.device, resolution(c).n_tokens_in_use, min(c.seq_len, 32))
    if torch.cuda.is_available():  # or no process can have a GPU
        faults = processes.gather("another process cannot use its own" if is_on_cpu else fault)
        fault = None if is_on_cpu else next(filter(None, faults), None)
    return fault


def _place_for_training(c: Config, model: nn.Module) -> None:
    r = resolution(c)
    refuse(known_faults(c, model, c.device))
    r.tables.computed["device"] = checked_device(c.device, _fault(c, model), r.values["device"])
    if c.parallel == "fsdp" and processes.count() > 1:
        shard(model, c.device)  # which moves it there a layer at a time
        return
    if r.choices.has_lora and training_dtype(c) == torch.bfloat16:  # or every step would cast them
        for frozen in (p for p in model.parameters() if not p.requires_grad):
            frozen.data = frozen.data.bfloat16()
    model.to(c.device)
