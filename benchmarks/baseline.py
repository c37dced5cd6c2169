"""The yardstick: nanoGPT's published CPU recipe. B is the seconds that it trains for on Tiny Shakespeare.

A GPT-2 style model of 4 layers, 4 heads and width 128 takes 2,000 AdamW steps on 12 windows of 64 tokens. On a GPU, its
recipes run as nanoGPT runs them there: compiled, in bfloat16 and with a fused optimizer.
"""

import math
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WARMUP = 100


@dataclass(frozen=True)
class Recipe:
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    steps: int
    dropout: float = 0.0


ON_CPU = Recipe(layers=4, heads=4, width=128, context=64, batch=12, steps=2000)
ON_GPU = Recipe(layers=6, heads=6, width=384, context=256, batch=64, steps=5000, dropout=0.2)


class Layer(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        width, self.heads, self.drop = recipe.width, recipe.heads, nn.Dropout(recipe.dropout)
        self.attend = nn.Sequential(nn.LayerNorm(width, bias=False), nn.Linear(width, 3 * width, False))
        self.merge = nn.Linear(width, width, False)
        self.expand = nn.Sequential(nn.LayerNorm(width, bias=False), nn.Linear(width, 4 * width, False), nn.GELU())
        self.shrink = nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.attend(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p * self.training, is_causal=True)
        x = x + self.drop(self.merge(y.transpose(1, 2).flatten(2)))
        return x + self.drop(self.shrink(self.expand(x)))


class Model(nn.Module):
    def __init__(self, n_tokens: int, recipe: Recipe) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(n_tokens, recipe.width))
        self.positions = nn.Parameter(torch.empty(recipe.context, recipe.width))
        layers = [Layer(recipe) for _ in range(recipe.layers)]
        self.body = nn.Sequential(nn.Dropout(recipe.dropout), *layers, nn.LayerNorm(recipe.width, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                feeds_residual = "merge" in name or "shrink" in name
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * recipe.layers) if feeds_residual else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(F.embedding(windows[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(F.linear(hidden, self.tokens).flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(step: int, steps: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / WARMUP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (steps - WARMUP))) / 2


@dataclass
class Result:
    seconds: float = 0.0  # of training alone
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds and validation loss

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def train(
    train_ids: Tensor, valid_ids: Tensor, n_tokens: int, n_validations: int, recipe: Recipe, device: str
) -> Result:
    torch.manual_seed(0)
    model, result, is_gpu = Model(n_tokens, recipe).to(device), Result(), device == "cuda"
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=is_gpu or None)
    forward = torch.autocast(device, torch.bfloat16)(torch.compile(model)) if is_gpu else model
    windows, valid = train_ids.to(device).unfold(0, recipe.context + 1, 1), valid_ids.to(device)
    start = time.perf_counter()
    for step in range(recipe.steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, recipe.steps)
        forward(windows[torch.randint(len(windows), (recipe.batch,), device=device)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if is_gpu and step == 0:  # compiling is off the clock, as ours is
            start = time.perf_counter()
        if (step + 1) % (recipe.steps // n_validations) == 0:
            torch.get_device_module(device).synchronize()
            result.seconds += time.perf_counter() - start
            result.curve.append((result.seconds, _loss(model, valid.unfold(0, recipe.context + 1, recipe.context))))
            start = time.perf_counter()
    return result


@torch.no_grad()
def _loss(model: Model, windows: Tensor) -> float:
    model.eval()
    loss = sum(model(batch).item() * len(batch) for batch in windows.split(32)) / len(windows)
    model.train()
    return loss
