"""Putting a model on its device, once that is known to train it rightly."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import processes
from ..devices import CPU, checked_device
from ..errors import refuse
from ..labml_fixes import internal
from ..models.probes import model_fault
from ..training.parallel import shard

_MPS_LONGEST_SUM = 32_768


def known_faults(c: Any, model: nn.Module, device: torch.device) -> Iterator[str]:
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


def _fault(c: Any, model: nn.Module) -> str | None:
    """What is wrong with the model's step on the device. All processes that train together come to one answer."""
    n_tokens = internal(c, "cached").get("n_tokens", 2)  # a user's model may never have read it
    is_on_cpu = c.device == CPU
    fault = None if is_on_cpu else model_fault(model, c.device, n_tokens, min(c.seq_len, 32))
    if torch.cuda.is_available():  # or no process can have a GPU
        faults = processes.gather("another process cannot use its own" if is_on_cpu else fault)
        fault = None if is_on_cpu else next(filter(None, faults), None)
    return fault


def place(c: Any, model: nn.Module) -> None:
    if not c._is_loading:
        refuse(known_faults(c, model, c.device))
        internal(c, "cached")["device"] = checked_device(c.device, _fault(c, model), c._setting("device"))
    if c.parallel == "fsdp" and processes.count() > 1 and not c._is_loading:
        shard(model, c.device)  # which moves it there a layer at a time
    else:
        model.to(c.device)
