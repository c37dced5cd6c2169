"""Which device to use, and how to get the most from it."""

import ctypes
import functools
import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.adam import adam

from . import console, processes
from .caller import environment
from .errors import UserError

CPU = torch.device("cpu")
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@contextmanager
def one_thread() -> Iterator[None]:
    """For the main thread alone: new threads take over the setting, so several would not put it back."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def device_problem(name: str) -> str | None:
    """Why a device cannot be used on this machine."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        return f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}."
    if name.startswith("cuda") and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        return f"device is {name}, but torch finds {torch.cuda.device_count()} CUDA devices here. Use device=auto."
    if name == "mps" and not torch.backends.mps.is_available():
        return "device is mps, but torch finds no Apple GPU here. Use device=auto."
    return None


def pick_device(name: str | torch.device = "auto", use_cuda: bool = True, cuda_device: int = 0) -> torch.device:
    """`auto` never takes MPS, which gives wrong gradients in several cases."""
    name, n_here = str(name), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if name == "auto":
        name = "cuda" if use_cuda and torch.cuda.is_available() else "cpu"
    if name == "mps" and processes.count() > 1:
        raise UserError("Processes cannot share their gradients on mps. Run without torchrun, or use device=cpu.")
    if name.startswith("cuda:") and n_here > 1:
        raise UserError(
            f"device={name} would put all {n_here} processes on one GPU. With device=cuda, each has its own."
        )
    if name == "cuda":
        if 0 < torch.cuda.device_count() < n_here:
            raise UserError(
                f"Each process needs a GPU of its own, and there are {torch.cuda.device_count()} here. "
                "Lower --nproc-per-node, or use device=cpu."
            )
        name = f"cuda:{os.environ.get('LOCAL_RANK', cuda_device)}"  # torchrun gives each process its own GPU
    if problem := device_problem(name):
        raise UserError(problem)
    if name == "cpu":
        _keep_freed_memory()
    return torch.device(name)


def checked_device(device: torch.device, fault: str | None, asked_for: object) -> torch.device:
    """A device that has passed its trial. If it has a fault, `auto` takes the CPU instead."""
    if not fault:
        return device
    if asked_for != "auto":
        raise UserError(f"{device} cannot be used: {fault}. Use device=cpu, or a torch that supports this device.")
    console.say(f"Using the CPU, and not {device}: {fault}.")
    return pick_device("cpu")


@functools.cache
def has_fused_adam(device: torch.device) -> bool:
    try:
        weight, gradient, mean, square = torch.ones(4, 2, device=device)
        settings: dict[str, Any] = {"lr": 0.1, "beta1": 0.5, "beta2": 0.5, "eps": 0.0, "weight_decay": 0.0}
        steps = [torch.zeros((), device=device)]
        adam([weight], [gradient], [mean], [square], [], steps, fused=True, amsgrad=False, maximize=False, **settings)
        return bool((weight < 1).all())
    except RuntimeError:
        return False


def machine_memory() -> float:
    """In bytes. Infinite where the system does not say, as on Windows."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 beats float32 there. Emulated, it is many times slower.

    Intel's AVX-512 BF16 multiplies at half the speed of its float32, so an Intel CPU needs AMX.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = torch.cpu.get_capabilities()
    needed = "amx_bf16" if "Intel" in cpu.get("cpu_name", "") else "avx512_bf16"
    return device.type == "cpu" and cpu.get(needed, False) and torch.backends.mkldnn.is_available()


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def advising_on_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "can't allocate memory|out of memory|not enough memory", str(error)
        ):
            raise
        raise UserError(
            "The device ran out of memory. Raise accumulation_steps or set activation_checkpointing=true, which "
            "keep the batch. Or lower batch_size, seq_len, d_model or n_layers, or use parallel=fsdp under torchrun."
        ) from None


def needs_to_ask_for_huge_pages() -> bool:
    """Whether Linux gives pages of 2 MB on request alone. With those of 4 KB, a step can take half as long again."""
    with suppress(OSError):
        return "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


if needs_to_ask_for_huge_pages():
    with environment(THP_MEM_ALLOC_ENABLE="1"):
        torch.empty(1, device=CPU)  # torch reads the variable once, for the process's first tensor


@functools.cache
def _keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel after every step.

    Faulting the same pages in again takes about a quarter of a small model's step.
    """
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        # Up to glibc 2.34 the limit is 32 MB. Setting the other alone would turn off glibc's own, growing threshold.
        if mallopt(m_mmap_threshold, 128 << 20) or mallopt(m_mmap_threshold, 32 << 20):
            mallopt(m_trim_threshold, 512 << 20)
