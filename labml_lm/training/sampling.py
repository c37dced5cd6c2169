"""Samples while training: the one that is shown at each validation, and those that are saved every so many steps."""

import glob
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..console import Styled
from ..decoding.generator import masked_text
from ..decoding.results import Sample
from ..decoding.templates import SLOT
from ..errors import UserError
from ..labml_fixes import track_quietly
from ..reporting.reporter import Reporter
from ..reporting.writers import Table
from ..storage import write_json
from ..text.overlap import longest_copied

if TYPE_CHECKING:
    from ..configs import LMConfigs

MASK_RATIOS = (0.1, 0.7)


@dataclass(frozen=True)
class Every:
    """Calls `action(c)` after every `steps` optimizer steps: in one process, without dropout, and off the clock."""

    steps: int
    action: Callable[[Any], object]

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int) or self.steps < 1 or not callable(self.action):
            raise UserError(
                f"Every takes a positive number of steps and a function, not {self.steps!r} and {self.action!r}."
            )


def entropy(tokens: Sequence[int]) -> float:
    """Of the tokens' own histogram, in nats."""
    return sum(count / len(tokens) * math.log(len(tokens) / count) for count in Counter(tokens).values())


def draw_samples(c: "LMConfigs", count: int, length: int, temperature: float, steps: int | None = None) -> list[Sample]:
    """Continuations of the prompt or, for a model of pairs, translations of it."""
    settings: dict[str, Any] = {"num_samples": count, "temperature": temperature, "seed": c.seed + c.progress.steps}
    settings |= {"steps": steps} if steps else {}
    if not c.lm.is_pairs:
        samples = c.lm.generate(c.prompt, max_new_tokens=length, **settings)
        return samples if count > 1 else [samples]
    found = c.lm.translate(c.prompt, beams=1, skip_long=True, **settings).hypotheses
    return [
        Sample(one.text, one.tokens, sum(one.token_logprobs), one.token_logprobs, c.prompt + " → ") for one in found
    ]


def default_prompt(c: "LMConfigs") -> str:
    """The start of the training text, up to the end of a word. For pairs, the first source of the validation set.

    A sample of documents needs no prompt: it starts where a document does.
    """
    if c.document_length:
        return ""
    text = c._own_dataset()
    is_pairs, tokenizer = text.corpus("train").is_pairs, text.tokenizer
    ids = (
        text.tokens("valid" if is_pairs else "train")
        .take(slice(1024 if is_pairs else 24))
        .tolist()[len(tokenizer.bos) :]
    )
    ids = ids[: ids.index(tokenizer.end_id)] if tokenizer.end_id in ids else ids
    start = tokenizer.decode([token for token in ids if token != tokenizer.unknown_id]).replace("\ufffd", "").strip()
    return start if is_pairs or not start else start[:40].rsplit(maxsplit=1)[0]


def _restorations(c: "LMConfigs", reporter: Reporter) -> Table:
    """Mask parts of the validation text, have a diffusion model restore them, and show what it got right."""
    s, tokenizer, tokens = c.samples, c.lm.tokenizer, c._own_dataset().tokens("valid")
    rng, length = np.random.default_rng([c.seed, c.progress.steps]), min(s.restore_length, c.seq_len, len(tokens))
    originals = tokens.take(rng.integers(len(tokens) - length + 1, size=(s.num_restored, 1)) + np.arange(length))
    templates = originals.copy()
    for row in templates:
        low = math.ceil(MASK_RATIOS[0] * length)
        row[rng.permutation(length)[: rng.integers(low, max(int(MASK_RATIOS[1] * length), low) + 1)]] = SLOT
    results = c.lm.fill(templates, temperature=s.temperature, steps=s.steps, seed=c.seed + c.progress.steps)
    rows = []
    for original, template, result in zip(originals.tolist(), templates.tolist(), results, strict=True):
        n_masked, marked = template.count(SLOT), Styled()
        for true, given, made in zip(original, template, result.tokens, strict=True):
            style: Any = "plain" if given != SLOT else "right" if made == true else "wrong"
            marked.append((tokenizer.spelling(made), style))
        row_of_table = {
            "step": c.progress.steps,
            "original": tokenizer.decode(original),
            "masked": masked_text(tokenizer, template),
        }
        row_of_table |= {
            "generated": result.text,
            "mask_ratio": n_masked / length,
            "masked_tokens": n_masked,
            "total_tokens": length,
        }
        n_right = sum(style == "right" for _, style in marked)
        reporter.line([("original: ", "subtle"), (str(row_of_table["original"]), "plain")])
        reporter.line(
            [
                (f"masked, {n_masked} of {length} ({n_masked / length:.0%}): ", "subtle"),
                (str(row_of_table["masked"]), "plain"),
            ]
        )
        reporter.line([(f"restored, {n_right} of {n_masked} right: ", "subtle"), *marked])
        rows.append(row_of_table)
    return rows


def samples_folder(c: "LMConfigs", run_folder: Path) -> Path:
    """If `save_dir` has files of such names that are not this run's, the run takes a folder of its own inside."""
    if not c.samples.save_dir:
        return run_folder / "samples"
    folder, mark = (
        Path(c.samples.save_dir).expanduser(),
        f'"run": {json.dumps(run_folder.name, ensure_ascii=False)}'.encode(),
    )

    def is_own(path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return mark in file.read(512)
        return False

    names = re.sub(r"\{.*\}", "*", glob.escape(c.samples.filename_template))
    while not all(map(is_own, folder.glob(names))):
        folder /= run_folder.name[:8]
    return folder


def save_samples(c: "LMConfigs", run_folder: Path, reporter: Reporter) -> None:
    s, step = c.samples, c.progress.steps
    samples = draw_samples(c, s.num_samples, s.max_new_tokens, s.temperature, s.steps)
    stretches = longest_copied([sample.tokens for sample in samples], c._own_dataset().tokens("train"))
    texts, copied = [sample.text for sample in samples], [c.lm.tokenizer.decode(stretch) for stretch in stretches]
    mean_entropy = sum(entropy(sample.tokens) for sample in samples) / len(samples)
    content = {
        "run": run_folder.name,
        "step": step,
        "prompt": c.prompt,
        "text": texts,
        "entropy": mean_entropy,
        "copied": copied,
    }
    track_quietly({"samples.entropy": mean_entropy, "samples.copied_tokens": sum(map(len, stretches)) / len(samples)})
    reporter.table(
        "samples", [{"step": step, "text": text, "copied": own} for text, own in zip(texts, copied, strict=True)]
    )
    if c.lm.predictor.mask_id is not None and not c.lm.is_pairs:
        content["generated_samples"] = restored = _restorations(c, reporter)
        reporter.table("generated_samples", restored)
    write_json(
        samples_folder(c, run_folder) / s.filename_template.format(global_step=step),
        content | {"config": c._resolved()},
    )
