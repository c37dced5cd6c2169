"""Translating lines: with an encoder-decoder model, or with one that was trained on pairs."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch

from .. import processes
from ..errors import UserError
from ..escaping import one_line
from ..models.interface import Predictor
from ..text.batching import batches_by_length
from ..text.chat_format import ChatFormat
from ..text.files import read_lines
from ..text.tokenizers import Tokenizer
from .generator import Generator, masked_text
from .rules import Row
from .settings import Generation, Strategy, Translating, join_pieces
from .templates import Template


@dataclass
class Hypothesis:
    text: str
    tokens: list[int] = field(default_factory=list, repr=False)  # with the end token
    token_logprobs: list[float] = field(default_factory=list, repr=False)
    score: float = 0.0  # the log-probability over (tokens) ^ length_penalty
    alignment: list[tuple[int, int]] = field(default_factory=list, repr=False)  # source token, target token
    steps: int = field(default=0, repr=False)  # a diffusion model's
    history: list[str] = field(default_factory=list, repr=False)  # and its text after each


@dataclass
class Translation:
    id: int  # the line's number, from 0
    source: str
    reference: str | None
    hypotheses: list[Hypothesis]  # best first
    is_skipped: bool = False
    unknown_tokens: int = 0  # in the source: characters or words that the vocabulary lacks

    @property
    def text(self) -> str:
        return self.hypotheses[0].text

    def __str__(self) -> str:
        return one_line(self.text)

    def fairseq_lines(self, print_step: bool = False) -> Iterator[str]:
        """Tab-separated lines as fairseq prints them, with scores in base 2."""
        yield f"S-{self.id}\t{one_line(self.source)}"
        if self.reference is not None:
            yield f"T-{self.id}\t{one_line(self.reference)}"
        for best in self.hypotheses:
            yield f"H-{self.id}\t{best.score / math.log(2)}\t{one_line(best.text)}"
            yield f"P-{self.id}\t" + " ".join(f"{value / math.log(2):.4f}" for value in best.token_logprobs)
            if best.alignment:
                yield f"A-{self.id}\t" + " ".join(f"{source}-{target}" for source, target in best.alignment)
            if print_step:
                yield f"I-{self.id}\t{best.steps}"
            yield from (f"E-{self.id}_{step}\t{one_line(text)}" for step, text in enumerate(best.history))


def read_dictionary(path: Path) -> dict[str, str]:
    """A source word and its translation on each line."""
    entries = {}
    for number, line in enumerate(read_lines(path), 1):
        if len(words := line.split()) == 1:
            raise UserError(f"{path}, line {number} needs a word and its translation, with a space or tab between.")
        if words:
            entries[words[0]] = " ".join(words[1:])
    return entries


class Translator:
    def __init__(
        self,
        predictor: Predictor,
        tokenizer: Tokenizer,
        settings: Translating,
        generator: type[Generator],
        chat: ChatFormat | None = None,  # for a model that was trained on its pairs as chats
    ) -> None:
        self.predictor, self.tokenizer, self.settings, self.chat = predictor, tokenizer, settings, chat
        if tokenizer.end_id is None:
            raise UserError("This model has no end token, so it cannot translate. Train one on `source` and `target`.")
        self.end_id, self.has_encoder = chat.end_id if chat else tokenizer.end_id, predictor.has_encoder
        around = chat.question("a") if chat else [list(tokenizer.bos), [self.end_id]]
        self.before, self.after = around[0], around[-1]  # a source
        # An encoder has its window to itself. Otherwise the source must leave room for the target.
        self.max_source = predictor.window - 2 if self.has_encoder else predictor.window // 2
        shared = {each.name: getattr(settings, each.name) for each in dataclasses.fields(Strategy)}
        generation = Generation(**shared, batch_size=1 << 30, end_tokens=[self.end_id] if chat else None)
        self.generator = generator(predictor, tokenizer, generation, counts_prompt=False)
        if settings.history:
            self.generator.keep_history()
        replace_unk = settings.replace_unk
        self.dictionary = read_dictionary(Path(replace_unk)) if isinstance(replace_unk, str | Path) else replace_unk
        self.n_prefix = len(tokenizer.encode(settings.source_prefix.rstrip()))

    def source_ids(self, source: str) -> list[int]:
        text = self.settings.source_prefix + source.strip()
        return self.chat.question(text)[1] if self.chat else self.tokenizer.encode(text, is_side=True).tolist()

    def is_too_long(self, number: int, ids: list[int]) -> bool:
        if len(ids) > self.max_source and not self.settings.skip_long:
            raise UserError(
                f"Line {number + 1} of the source has {len(ids):,} tokens, and this model takes {self.max_source:,}. "
                "Split the line, or pass --skip-long (skip_long=True) to leave it untranslated."
            )
        return len(ids) > self.max_source

    def checked(self, lines: list[tuple[str, str | None]]) -> list[tuple[str, str | None]]:
        """The same lines, once it is sure that none will be refused halfway through the work."""
        if self.settings.prefix_size and any(reference is None for _, reference in lines):
            raise UserError("prefix_size forces the first tokens of the reference, so it needs one.")
        for number, (source, _) in enumerate(lines):
            if len((self.settings.source_prefix + source).encode()) >= self.max_source:  # a token takes a byte at least
                self.is_too_long(number, self.source_ids(source))
        return lines

    def template(self, ids: list[int], reference: str | None = None) -> Template:
        s = self.settings
        forced = (
            self.tokenizer.encode((reference or "").strip(), is_side=True).tolist()[: s.prefix_size]
            if s.prefix_size
            else []
        )
        start_id = self.predictor.decoder_start_id
        prompt = [*self.before, *ids, *self.after] if start_id is None else [start_id]
        length = int(s.max_len_a * (len(ids) - self.n_prefix) + s.max_len_b)
        length = max(min(length, self.generator.target_room(len(prompt))), len(forced), 1)
        length = min(length, self.predictor.window - len(prompt))
        return Template(prompt, length, forced, ids if self.has_encoder else None)

    def __call__(self, lines: Iterable[tuple[str, str | None]]) -> Iterator[Translation]:
        """A translation for each source and reference of this shard, in order, a buffer at a time."""
        s = self.settings
        shard = islice(enumerate(lines), s.shard_id, None, s.num_shards)
        while buffer := [Translation(number, *line, [Hypothesis("")]) for number, line in islice(shard, s.buffer_size)]:
            ids = {item.id: self.source_ids(item.source) for item in buffer}
            for item in buffer:
                item.is_skipped = self.is_too_long(item.id, ids[item.id])
                item.unknown_tokens = sum(token == self.tokenizer.unknown_id for token in ids[item.id])
            waiting = [item for item in buffer if item.source.strip() and not item.is_skipped]
            lengths = [max(len(ids[item.id]), 1) for item in waiting]
            batches = batches_by_length(lengths, max_tokens=s.max_tokens // s.n_draws)
            found: dict[int, list[Hypothesis]] = {}
            for batch in batches[processes.rank() :: processes.count()]:
                found |= self._batch([waiting[at] for at in batch], ids)
            found = {number: best for share in processes.gather(found) for number, best in share.items()}
            for item in buffer:
                item.hypotheses = found.get(item.id, item.hypotheses)
                yield item

    def _batch(self, batch: list[Translation], ids: dict[int, list[int]]) -> dict[int, list[Hypothesis]]:
        templates = [self.template(ids[item.id], item.reference) for item in batch]
        results, found = self.generator.rows(templates, [item.id for item in batch]), {}
        for item, template, rows in zip(batch, templates, results, strict=True):
            found[item.id] = [self._hypothesis(item, template, row) for row in rows]
            if self.settings.beams == 1:
                found[item.id].sort(key=lambda hypothesis: -hypothesis.score)
        return found

    def _until_end(self, tokens: list[int]) -> list[int]:
        return tokens[: tokens.index(self.end_id) + 1] if self.end_id in tokens else tokens

    def _hypothesis(self, item: Translation, template: Template, row: Row) -> Hypothesis:
        s, tokens = self.settings, self._until_end(row.new_tokens())
        logprobs, words = row.logprobs[: len(tokens)], [token for token in tokens if token != self.end_id]
        replaces = s.replace_unk is not False and s.replace_unk is not None and self.tokenizer.unknown_id in words
        sources = self._aligned(template, words) if words and (s.alignment or replaces) else []
        text = self._replace_unknown(item.source, words, sources) if replaces else self.tokenizer.decode(words)
        return Hypothesis(
            join_pieces(text.strip(), s.remove_bpe),
            tokens,
            logprobs,
            sum(logprobs) / max(len(tokens), 1) ** s.length_penalty,
            [(source, target) for target, source in enumerate(sources)] if s.alignment else [],
            row.n_steps,
            [masked_text(self.tokenizer, self._until_end(state)) for state in row.history],
        )

    def _aligned(self, template: Template, words: list[int]) -> list[int]:
        """For each token, the source token that got the most attention when it was chosen."""
        with self.predictor.inference():
            tokens = torch.tensor([template.prompt + words], device=self.predictor.device)
            weights = self.predictor.alignment(tokens, None if template.source is None else [template.source])
        n_source = len(template.prompt) - len(self.after) if template.source is None else len(template.source)
        first = len(template.prompt) - self.generator.target_shift
        start = len(self.before) + self.n_prefix
        return weights[first : first + len(words), start : max(n_source, start + 1)].argmax(-1).tolist()

    def _replace_unknown(self, source: str, words: list[int], sources: list[int]) -> str:
        source_words, unknown = self.tokenizer.words_of(source.strip()) or [""], self.tokenizer.unknown_id
        assert unknown is not None
        dictionary = self.dictionary if isinstance(self.dictionary, dict) else {}
        aligned = [
            source_words[min(at, len(source_words) - 1)]
            for token, at in zip(words, sources, strict=True)
            if token == unknown
        ]
        first, *rest = self.tokenizer.decode(words).split(self.tokenizer.itos[unknown], len(aligned))
        return first + "".join(dictionary.get(word, word) + after for word, after in zip(aligned, rest, strict=True))
