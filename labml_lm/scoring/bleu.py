"""A set of translations, scored by sacrebleu."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..decoding.translation import Translation
from ..errors import import_extra


@dataclass
class Translations:
    hypotheses: list[str] = field(repr=False)  # the best text for each line
    bleu: float | None
    chrf: float | None
    signature: str | None
    skipped: int
    seconds: float
    sentences_per_second: float
    tokens_per_second: float
    lines: list[Translation] = field(repr=False)

    @classmethod
    def of(cls, lines: list[Translation], seconds: float, is_tokenized: bool) -> "Translations":
        texts, bleu, chrf, signature = [line.text for line in lines], None, None, None
        if lines and lines[0].reference is not None:
            sacrebleu, references = import_extra("sacrebleu", "bleu"), [[line.reference for line in lines]]
            metric = sacrebleu.BLEU(tokenize="none" if is_tokenized else "13a", force=is_tokenized)
            bleu, signature = metric.corpus_score(texts, references).score, str(metric.get_signature())
            chrf = sacrebleu.CHRF().corpus_score(texts, references).score
        n_tokens = sum(len(line.hypotheses[0].tokens) for line in lines)
        skipped = sum(line.is_skipped for line in lines)
        return cls(texts, bleu, chrf, signature, skipped, seconds, len(lines) / seconds, n_tokens / seconds, lines)

    def __iter__(self) -> Iterator[Translation]:
        return iter(self.lines)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Translation:
        return self.lines[index]

    def __str__(self) -> str:
        return "\n".join(map(str, self.lines))

    def score_line(self) -> str:
        return f"BLEU {self.bleu:.2f}  chrF {self.chrf:.2f}  {self.signature}"

    def speed_line(self) -> str:
        skipped = f"; {self.skipped:,} skipped as too long" if self.skipped else ""
        speeds = f"{self.sentences_per_second:,.1f} sentences/s, {self.tokens_per_second:,.0f} tokens/s"
        return f"{len(self):,} lines in {self.seconds:.1f} s ({speeds}){skipped}"

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lines"}
