"""The options for the objective, the optimizer, the device and what the loop keeps track of."""

from typing import Any

from labml.configs import meta_config, option
from torch import nn

from ...objectives import Autoregressive, Diffusion
from ...objectives.losses import CrossEntropyLoss
from ...training import rates
from ...training.schedule import Progress
from ..decays import with_decays
from ..hooks import Accuracy
from ..keys import LMConfigs
from ..nested import DeviceConfigs, SampleConfigs
from ..optimizer import OptimizerConfigs, optimizer_for
from ..resolution import resolution


@option(LMConfigs.objective)
def autoregressive() -> Autoregressive:
    return Autoregressive()


@option(LMConfigs.objective)
def diffusion(c: LMConfigs) -> Diffusion:
    """A pretrained model has a mask token. Any other has one more embedding than there are tokens."""
    mask_id = getattr(c.model, "mask_id", None)
    return Diffusion(resolution(c).dataset.n_tokens if mask_id is None else mask_id, c.mask_skew)


@option(LMConfigs.optimizer)
def _optimizer(c: LMConfigs) -> OptimizerConfigs:
    optimizer = optimizer_for(c)
    optimizer._recipe = with_decays(c, optimizer._recipe)
    return optimizer


@option(LMConfigs.schedule)
def linear(c: LMConfigs) -> rates.Schedule:
    return rates.Linear(c.decay_share)


@option(LMConfigs.schedule)
def cosine() -> rates.Schedule:
    return rates.cosine


@option(LMConfigs.schedule)
def constant() -> rates.Schedule:
    return rates.constant


@option(LMConfigs.loss_func)
def cross_entropy() -> nn.Module:
    return CrossEntropyLoss()


@option(LMConfigs.accuracy)
def _accuracy() -> Accuracy:
    return Accuracy()


@option(LMConfigs.device)
def _device(c: LMConfigs) -> DeviceConfigs:
    return DeviceConfigs(resolution(c).values["device"])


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
