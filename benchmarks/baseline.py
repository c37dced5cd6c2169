"""The yardstick: nanoGPT's published CPU recipe. B is the seconds that it trains for on Tiny Shakespeare.

A GPT-2 style model of 4 layers, 4 heads and width 128 takes 2,000 AdamW steps on 12 windows of 64 tokens.
"""

import math
import time
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 3 * WIDTH, False))
        self.merge = nn.Linear(WIDTH, WIDTH, False)
        self.expand = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 4 * WIDTH, False), nn.GELU())
        self.shrink = nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.attend(x).chunk(3, -1))
        x = x + self.merge(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.shrink(self.expand(x))


class Model(nn.Module):
    def __init__(self, n_tokens: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(n_tokens, WIDTH))
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.body = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                feeds_residual = "merge" in name or "shrink" in name
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS) if feeds_residual else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(F.embedding(windows[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(F.linear(hidden, self.tokens).flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(step: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / WARMUP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


@dataclass
class Result:
    seconds: float = 0.0  # of training alone
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds and validation loss

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def train(train_ids: Tensor, valid_ids: Tensor, n_tokens: int, n_validations: int = 1) -> Result:
    torch.manual_seed(0)
    model, result = Model(n_tokens), Result()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    windows = train_ids.unfold(0, CONTEXT + 1, 1)
    for step in range(STEPS):
        start = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step)
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        result.seconds += time.perf_counter() - start
        if (step + 1) % (STEPS // n_validations) == 0:
            with torch.no_grad():
                batches = valid_ids.unfold(0, CONTEXT + 1, CONTEXT).split(32)
                loss = sum(model(batch).item() * len(batch) for batch in batches) / sum(map(len, batches))
            result.curve.append((result.seconds, loss))
    return result
