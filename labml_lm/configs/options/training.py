"""The options for the objective, the optimizer, the device and what the loop keeps track of."""

from typing import Any

import torch
from labml.configs import meta_config, option
from torch import nn

from ...objectives import Autoregressive, Diffusion
from ...objectives.autoregressive import CrossEntropyLoss
from ...training.schedule import Progress
from ...training.statistics import Accuracy
from ..nested import DeviceConfigs, SampleConfigs
from ..optimizer import OptimizerConfigs
from ..presets import Recipe
from ..trainer import LMConfigs


@option(LMConfigs.objective)
def autoregressive() -> Autoregressive:
    return Autoregressive()


@option(LMConfigs.objective)
def diffusion(c: LMConfigs) -> Diffusion:
    own = getattr(c.model, "mask_id", None)
    return Diffusion(c._own_dataset().n_tokens if own is None else own)


def optimizer_for(c: LMConfigs, model: nn.Module, recipe: Recipe) -> OptimizerConfigs:
    optimizer = OptimizerConfigs()
    optimizer.model, optimizer._n_tokens = model, c.n_tokens
    optimizer._suggested = {
        name.removeprefix("optimizer."): value for name, value in recipe.items() if name.startswith("optimizer.")
    }
    optimizer._is_bfloat16 = c._dtype_for(model) == torch.bfloat16
    return optimizer


@option(LMConfigs.optimizer)
def _optimizer(c: LMConfigs) -> OptimizerConfigs:
    optimizer = optimizer_for(c, c.model, c._recipe())
    optimizer.d_model = c.d_model
    return optimizer


@option(LMConfigs.loss_func)
def cross_entropy() -> nn.Module:
    return CrossEntropyLoss()


@option(LMConfigs.accuracy)
def _accuracy() -> Accuracy:
    return Accuracy()


@option(LMConfigs.device)
def _device(c: LMConfigs) -> DeviceConfigs:
    return DeviceConfigs(c._setting("device"))


@option(LMConfigs.samples)
def _samples(c: LMConfigs) -> SampleConfigs:
    samples = SampleConfigs()
    samples.num_samples = min(c.batch_size, 100_000)
    return samples


@option(LMConfigs.state_modules)
def _state_modules(c: LMConfigs) -> list[Any]:
    return [c.accuracy]


@option(LMConfigs.progress)
def _progress() -> Progress:
    return Progress()


meta_config(LMConfigs.lm, LMConfigs.progress, LMConfigs.state_modules, LMConfigs.mode)
