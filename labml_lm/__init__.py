"""Train, sample and measure language models from one config dictionary."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from .cli import experiment_main as main
    from .comparing.comparison import compare
    from .configs import LMConfigs, NLPAutoRegressionConfigs, OptimizerConfigs
    from .configs.options.models import build_transformer
    from .errors import UserError
    from .exporting.export import export
    from .language_model import LanguageModel
    from .launch import resume, train
    from .loading import load
    from .models.transformer import Attention, Transformer, linear
    from .runs import Run, find_run, list_runs, plot
    from .training.loop import Every

__all__ = [
    "Attention", "Every", "LMConfigs", "LanguageModel", "NLPAutoRegressionConfigs", "OptimizerConfigs", "Run",
    "Transformer", "UserError", "build_transformer", "compare", "export", "find_run", "linear", "list_runs", "load",
    "main", "plot", "resume", "train",
]  # fmt: skip

# Each name is imported when it is first used, so that `labml-lm --help` does not wait for torch.
_MODULES = {
    "cli": ["main"],
    "comparing.comparison": ["compare"],
    "configs": ["LMConfigs", "NLPAutoRegressionConfigs", "OptimizerConfigs"],
    "configs.options.models": ["build_transformer"],
    "errors": ["UserError"],
    "exporting.export": ["export"],
    "language_model": ["LanguageModel"],
    "launch": ["resume", "train"],
    "loading": ["load"],
    "models.transformer": ["Attention", "Transformer", "linear"],
    "runs": ["Run", "find_run", "list_runs", "plot"],
    "training.loop": ["Every"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), "experiment_main" if name == "main" else name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
