"""Validation: every target once, with sums that do not depend on the batches or on the number of processes."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import torch
from labml import tracker
from labml_helpers.train_valid import BatchIndex

from .. import labml_fixes, processes
from ..errors import UserError
from ..objectives import Diffusion
from ..objectives.autoregressive import cross_entropy
from ..runs import Validation
from ..scoring.evaluation import VALID_NOISE, Totals
from ..scoring.sequences import perplexity
from ..text.loaders import Batch
from .batches import reseed
from .update import Update, to_device

if TYPE_CHECKING:
    from ..configs import LMConfigs

_TRUE_LOSS = "cross_entropy.valid"


def validation_step(c: "LMConfigs", update: Update, batch: Batch) -> None:
    batch = to_device(batch, c.device)
    tracker.add("loss.", c.loss(batch).item())
    logits = update.measure(batch[1])
    if logits is not None and not c._has_plain_loss():  # perplexity must not include what the user's loss adds
        total = cross_entropy(logits, *batch[1:3] if isinstance(c.objective, Diffusion) else batch[1:2])
        labml_fixes.track_quietly({_TRUE_LOSS: total.item() / max(int(c.objective.counted(batch).sum()), 1)})


def validate(c: "LMConfigs") -> tuple[Validation, dict[str, float]]:
    """Run `c.step` on each batch. Returns the figures, and the mean over targets of all that the steps tracked."""
    loader, text, is_diffusion = c.valid_loader, c._dataset(), isinstance(c.objective, Diffusion)
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # of the weighted values, and of the weights
    latest: dict[str, float] = {}
    totals, index, n_rows, n_predictions = Totals(), BatchIndex(len(loader), 1), 0, 0
    reseed(c.device, c.seed)  # a user's loader may shuffle, and every process must see the same order
    with (
        labml_fixes.tracking(lambda _, values: latest.update(values), alone=True),
        tracker.namespace("valid"),
        torch.no_grad(),
    ):
        for number, given in zip(range(len(loader)), loader, strict=False):
            first_row, n_rows = n_rows, n_rows + given[1].shape[-1]
            if number % processes.count() != processes.rank():
                continue
            batch, index.idx = c.objective.prepare(given, [VALID_NOISE, 0], first_row), number
            c.step(batch, index)
            tracker.save()
            scored = given[0 if is_diffusion else 1][given[1] >= 0].cpu().numpy()
            if text and scored.max(initial=0) < text.n_tokens:
                totals.count(scored, text.tokenizer)
            else:
                totals.tokens += len(scored)
            n_predictions += int((batch[1] >= 0).sum())
            for name, value in latest.items():
                sums[name] += (value * len(scored), len(scored)) if len(scored) else 0
            latest.clear()
        for module in c._state_modules():  # their figures run over all batches, so only the last ones count
            module.on_epoch_end()
        tracker.save()
    sums |= {name: np.array([value * n_predictions, n_predictions]) for name, value in latest.items()}
    shares = processes.gather(dict(sums))
    merged = {name: sum(share[name] for share in shares if name in share) for share in shares for name in share}
    means = {name: float(total / weight) for name, (total, weight) in merged.items() if weight}  # type: ignore[misc]
    if "loss.valid" not in means:
        raise UserError('Your `step` tracked no loss in validation. Have it call tracker.add("loss.", loss).')
    true_loss = means.pop(_TRUE_LOSS, means["loss.valid"])
    totals = totals.over_processes()
    totals.loss = true_loss * totals.tokens
    figures = Validation(
        means["loss.valid"],
        means.get("accuracy.valid"),
        perplexity(true_loss),
        totals.bits_per_byte(text.tokenizer) if text else None,
        totals.tokens,
        totals.unknown / totals.tokens,
        getattr(loader, "is_capped", False),
        is_diffusion,
        c._repeated_shares().get("valid", 0.0),
    )
    derived = {"perplexity.valid": figures.perplexity, "bits_per_byte.valid": figures.bits_per_byte}
    return figures, means | {name: value for name, value in derived.items() if value is not None}
