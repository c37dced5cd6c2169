"""What a model is trained to do. An objective turns a loader's batch into a task, and has a loss for it."""

from .autoregressive import Autoregressive
from .diffusion import Diffusion

Objective = Autoregressive | Diffusion

__all__ = ["Autoregressive", "Diffusion", "Objective"]
