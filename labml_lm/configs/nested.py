"""`device.*` and `samples.*`"""

from pathlib import PurePath

import torch
from labml.configs import option

from ..models.probes import working_device
from ..settings import setting
from .base import CheckedConfigs


class DeviceConfigs(CheckedConfigs):
    use_cuda: bool = setting(True, "With false, `auto` means the CPU.")
    cuda_device: int = setting(0, "The GPU that `auto` and `cuda` mean.", minimum=0)
    device: torch.device

    def __init__(self, name: str = "auto") -> None:
        super().__init__(_primary="device")
        self._name = name


@option(DeviceConfigs.device)
def _device(c: DeviceConfigs) -> torch.device:
    return working_device(c._name, c.use_cuda, c.cuda_device)


def _template_problem(template: str) -> str | None:
    try:
        names = {template.format(global_step=step) for step in (1, 2)}
    except KeyError, IndexError, ValueError, AttributeError, TypeError:
        names = set()
    if len(names) < 2:
        return f"samples.filename_template must have the field {{global_step}} and no other, unlike {template!r}."
    if any(PurePath(name).name != name for name in names):
        return "samples.filename_template must be a file's name. Put its folder in samples.save_dir."
    return None


class SampleConfigs(CheckedConfigs):
    enabled: bool = setting(False, "Save samples to files while training.")
    every_n_steps: int = setting(1000, "Optimizer steps between them.", minimum=1)
    num_samples: int = setting(1, "How many each time. By default, batch_size.", minimum=1, maximum=100_000)
    max_new_tokens: int = setting(200, "The length of each.", minimum=0)
    temperature: float = setting(1.0, "0 is greedy.", minimum=0)
    save_dir: str | None = setting(None, "Where they go. By default, the run's samples/.")
    filename_template: str = setting(
        "step_{global_step}.json", "global_step is the optimizer's step.", check=_template_problem
    )
    steps: int | None = setting(None, "Diffusion: the steps of sampling. By default, one for each token.", minimum=1)
    num_restored: int = setting(
        3, "Diffusion: how many validation sequences to mask and restore.", minimum=1, maximum=10_000
    )
    restore_length: int = setting(64, "Diffusion: their length in tokens.", minimum=2)
