"""Config classes, their options and presets, and the checks on their keys and values."""

from . import options  # noqa: F401 (registers the options)
from .optimizer import OptimizerConfigs
from .trainer import LMConfigs, NLPAutoRegressionConfigs

__all__ = ["LMConfigs", "NLPAutoRegressionConfigs", "OptimizerConfigs"]
