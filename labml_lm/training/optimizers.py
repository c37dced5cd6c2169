"""Muon, AdamW and Noam."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam

from ..devices import has_fast_bfloat16, has_fused_adam
from ..models.predictors import transformers_in
from ..models.transformer import Mix, NGrams, Skips
from .parallel import like, whole

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_STACK_ELEMENTS = 1 << 26  # matrices of one shape are orthogonalised together, as far as this
_DECAY_EVERY = 8  # steps, for a table that is updated by rows: only the decay has to touch all of it


def orthogonalise(x: Tensor, steps: int) -> Tensor:
    """Push all singular values of each wide matrix in `[N, rows, columns]` towards one, by Newton–Schulz."""
    a, b, c = _NEWTON_SCHULZ
    for step in range(steps):
        gram = x @ x.mT
        if step == 0:  # this bound on the largest singular value is tighter than the norm of x, and saves a step
            scale = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True, dtype=torch.float32).add(1e-30).rsqrt()
            x, gram = x * scale.to(x.dtype), gram * scale.square().to(x.dtype)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _stacks(alike: list[tuple[Any, Tensor]]) -> list[list[tuple[Any, Tensor]]]:
    size = max(_STACK_ELEMENTS // alike[0][0].numel(), 1)
    return [alike[start : start + size] for start in range(0, len(alike), size)]


def coalesced(gradient: Tensor) -> Tensor:
    """Autograd forgets that a sparse gradient has each row once, and checking is far quicker than sorting again."""
    return gradient._coalesced_(True) if (gradient._indices()[0].diff() > 0).all() else gradient.coalesce()


def update_rows(table: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
    """RMSprop with one mean square v for each row of a table, so that a step need touch only the rows that it read.

        row ← row − lr · g / √(v + the mean square of the gradient's rows that are not zero)

    Adam moves a row furthest when it is seldom read, and so memorises n-grams that occur once. With the second term, a
    rare row moves in proportion to its evidence.
    """
    gradient, beta = coalesced(table.grad) if table.grad.is_sparse else whole(table.grad), group["betas"][1]
    rows, values = (gradient.indices()[0], gradient.values()) if gradient.is_sparse else (slice(None), gradient)
    if not state:
        state.update(count=0, mean_square=values.new_zeros(len(table)))
    state["count"] += 1
    if state["count"] % _DECAY_EVERY == 0:
        table.mul_(math.exp(-_DECAY_EVERY * group["lr"] * group["weight_decay"]))
    squares, mean_square = torch.linalg.vector_norm(values, dim=1).square_() / values.size(1), state["mean_square"]
    mean_square.mul_(beta)[rows] += (1 - beta) * squares
    typical = squares.sum() / squares.count_nonzero().clamp(min=1)
    spreads = (mean_square[rows] / (1 - beta ** state["count"]) + typical).sqrt_().add_(group["eps"] + 1e-30)
    update = values * (-group["lr"] / spreads[:, None])
    if gradient.is_sparse:
        table.index_add_(0, rows, update)
    else:
        table.add_(like(table, update))


def row_wise_tables(model: nn.Module, optimizer: Optimizer) -> list[NGrams]:
    """The model's n-gram tables that the optimizer updates by rows."""
    weights = {p for group in optimizer.param_groups if group.get("is_table") for p in group["params"]}
    return [module for module in model.modules() if isinstance(module, NGrams) and module.weight in weights]


class _Uncompiled(Optimizer):
    """torch wraps an optimizer's methods in guards for its compiler, which is slow to import. These skip them."""

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)


class AdamW(_Uncompiled, torch.optim.AdamW):
    step = torch.no_grad()(inspect.unwrap(torch.optim.AdamW.step))


class Muon(_Uncompiled):
    """Muon (Jordan et al., 2024) for the groups marked `is_matrix`, `update_rows` for `is_table`, and else AdamW.

        M ← β M + (1 − β) G
        W ← (1 − lr · weight_decay) W − lr · √max(1, rows / columns) · orthogonalise(β M + (1 − β) G)

    Orthogonalising U S Vᵀ gives about U Vᵀ, so a step moves a matrix as far in rare directions as in common ones.
    """

    def __init__(
        self, groups: Iterable[dict[str, Any]], momentum: float, betas: tuple[float, float], eps: float
    ) -> None:
        defaults = {"momentum": momentum, "betas": betas, "eps": eps, "weight_decay": 0.0, "is_matrix": False}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if group.get("is_table"):
                for table in parameters:
                    update_rows(table, self.state[table], group)
            elif parameters:
                (self._muon if group["is_matrix"] else self._adamw)(parameters, group)

    def _state(self, parameters: list[Any], name: str, is_scalar: bool = False) -> list[Tensor]:
        for p in parameters:
            if name not in self.state[p]:
                self.state[p][name] = torch.zeros((), device=p.device) if is_scalar else torch.zeros_like(p)
        return [self.state[p][name] for p in parameters]

    def _muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        grads, momenta = [p.grad for p in parameters], self._state(parameters, "momentum")
        torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
        if hasattr(grads[0], "device_mesh"):  # in torch 2.11, sharded tensors lack the form for lists
            directions = tuple(grad.lerp(mean, group["momentum"]) for grad, mean in zip(grads, momenta, strict=True))
        else:
            directions = torch._foreach_lerp(grads, momenta, group["momentum"])  # Nesterov's look ahead
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        # bfloat16 is enough, but its rounding is kept out of runs that are otherwise in float32.
        dtype = torch.bfloat16 if group.get("bfloat16") and has_fast_bfloat16(parameters[0].device) else torch.float32
        by_shape = defaultdict(list)
        for p, direction in zip(parameters, directions, strict=True):
            by_shape[p.shape].append((p, direction))
        for members in (stack for alike in by_shape.values() for stack in _stacks(alike)):
            rows, columns = members[0][0].shape
            stack = torch.stack([whole(direction) for _, direction in members]).to(dtype)
            updates = (
                orthogonalise(stack.mT, group["steps"]).mT if rows > columns else orthogonalise(stack, group["steps"])
            )
            targets = [p for p, _ in members]
            shares = [
                like(p, update) for p, update in zip(targets, updates.to(targets[0].dtype).contiguous(), strict=True)
            ]
            torch._foreach_add_(targets, shares, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        means, squares = self._state(parameters, "exp_avg"), self._state(parameters, "exp_avg_sq")
        adam(
            parameters, [p.grad for p in parameters], means, squares, [], self._state(parameters, "step", True),
            fused=has_fused_adam(parameters[0].device), foreach=False, decoupled_weight_decay=True, amsgrad=False,
            maximize=False, lr=group["lr"], eps=group["eps"], beta1=group["betas"][0], beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
        )  # fmt: skip


def _output_layers(model: nn.Module, n_tokens: int | None) -> list[nn.Module]:
    """Our transformer's head, and else the last linear layer if it is wide enough, or any of the vocabulary's width."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    exact = [layer for layer in linear if layer.out_features == n_tokens]
    if ours := [each.head for each in transformers_in(model) if isinstance(each.head, nn.Linear)]:
        return [*ours, *(layer for layer in linear[-1:] if layer in exact)]
    return [*linear[-1:]] if linear and linear[-1].out_features >= (n_tokens or 0) else [*exact]


def muon_groups(model: nn.Module, n_tokens: int | None) -> dict[str, list[nn.Parameter]]:
    """A model's parameters by their role. Muon suits the hidden matrices only."""
    roles: dict[nn.Parameter, str] = {}
    heads = _output_layers(model, n_tokens)
    for module in model.modules():
        for p in module.parameters(recurse=False):
            if module in heads:
                roles[p] = "head"  # also when it is tied to the embedding
            elif isinstance(module, NGrams | nn.Embedding | Mix | Skips):
                roles.setdefault(p, {NGrams: "ngrams", Mix: "mix", Skips: "mix"}.get(type(module), "embedding"))
            else:
                roles.setdefault(p, "matrix" if p.ndim == 2 else "other")
    groups = defaultdict(list)
    for p, role in roles.items():
        groups[role].append(p)
    return groups


class Noam(AdamW):
    """Adam at the rate lr · d_model^-0.5 · min(t^-0.5, t · warmup^-1.5), from "Attention Is All You Need"."""

    def __init__(self, parameters: Any, d_model: int, warmup: int, **arguments: Any) -> None:
        super().__init__(parameters, **arguments)
        self.d_model, self.warmup = d_model, max(warmup, 1)

    def factor(self, t: int) -> float:
        return self.d_model**-0.5 * min(t**-0.5, t * self.warmup**-1.5)

    def step(self, closure: Any = None) -> Any:
        rates = [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            group["t"] = group.get("t", 0) + 1
            group["lr"] = group["last_lr"] = group["lr"] * self.factor(group["t"])
        try:
            return super().step(closure)
        finally:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate
