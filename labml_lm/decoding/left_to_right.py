"""Generating with an autoregressive model: sets up the search and the one streaming decoder, and drains it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import torch

from ..errors import UserError
from . import rules
from .decoder import Decoder
from .detokenizer import Detokenizer
from .generator import Generator, finish_reason
from .results import Piece
from .rules import Row
from .search import Beams, Sampling, Search
from .settings import Generation
from .templates import Template

_MAX_DOCUMENT_TOKENS = 10_000


class LeftToRight(Generator):
    target_shift = 1

    @staticmethod
    def document_room(document_length: int, settings: Generation) -> int:
        """Enough for a long document. A sample ends by itself."""
        return max(min(8 * document_length, _MAX_DOCUMENT_TOKENS), settings.max_new_tokens, settings.min_new_tokens)

    def keep_history(self) -> None:
        raise UserError("Only a diffusion model has a history of steps. This one writes from left to right.")

    def _as_text(self, template: Template, has_slots: bool) -> Template:
        return replace(template, is_text=True).healed(None if self.attention else self.tokenizer.space_id)

    def started(self, template: Template) -> Template:
        """The model needs a token to go on from: those in the KV cache, or else a start token."""
        start = self.start_ids if template.is_text else ()
        prompt = [*(self.memory.tokens if self.memory else start), *template.prompt]
        return replace(template, prompt=prompt or [self.tokenizer.start_id])

    def _may_differ(self, all_fit: bool) -> tuple[bool, bool]:
        """When the window is full, a row's length decides when it forgets."""
        can_pad = self.predictor.takes_masks and not (self.memory or self.attention or self.settings.return_cache)
        return can_pad, all_fit

    def _fill(self, templates: list[Template], numbers: Sequence[int], copies: range) -> list[list[Row]]:
        decoder = self._decoder(templates, numbers, copies)
        for _ in decoder:
            pass
        return [decoder.search.results(at) for at in range(len(templates))]

    def _decoder(self, templates: list[Template], numbers: Sequence[int], copies: range) -> Decoder:
        templates = [self.started(template) for template in templates]
        search, keeps_memory = self._search(templates, numbers, copies), self.settings.return_cache
        return Decoder(self.predictor, templates, search, self.window, self.memory, self.attention, keeps_memory)

    def _search(self, templates: list[Template], numbers: Sequence[int], copies: range) -> Search:
        s, stop = self.settings, self.settings.stop_strings
        n_recent = s.stop_tokens

        def has_ended(row: Row) -> bool:
            template = templates[row.number]
            if row.n_new >= template.length or row.tokens[-1] in self.end_ids:
                return True
            if not stop:
                return False
            recent = row.new_tokens(n_recent)
            is_spaced = 0 in template.spaced and len(recent) == row.n_new
            text = self._text(row.tokens[-len(recent) - 8 : -len(recent)], recent, (), is_spaced)
            return any(string in text for string in stop)

        all_rules = self.rules
        if any(template.spaced for template in templates):
            all_rules = [rules.only_at([template.spaced for template in templates], self._has_space), *all_rules]
        if s.beams > 1:
            return Beams(all_rules, has_ended, s.beams, s.num_samples, s.length_penalty, min(len(self.end_ids), 8))
        seeds = [f"{self.seed} {number}" for number in numbers] if s.temperature else []
        return Sampling(all_rules, has_ended, copies, seeds)

    @cached_property
    def _has_space(self) -> torch.Tensor:
        """Which tokens begin with a space."""
        assert self.tokenizer.space_id is not None
        itos, mark = self.tokenizer.itos, self.tokenizer.itos[self.tokenizer.space_id]
        return torch.tensor([token.startswith(mark) for token in itos], device=self.predictor.device)

    def _stream(self, template: Template) -> Iterator[Piece]:
        return self._pieces(self._decoder([template], [0], range(1)))

    def stream_whole(self, template: Template) -> Iterator[Piece]:
        return chain([Piece.of(self._given_start(template), template.prompt, [])], self.stream(template))

    def _pieces(self, decoder: Decoder) -> Iterator[Piece]:
        s, [template] = self.settings, decoder.templates
        detokenizer = Detokenizer(self.tokenizer, template.prompt, self.separator, s.stop_strings, 0 in template.spaced)
        needs_history = s.rules or s.no_repeat_ngram or s.repetition_penalty != 1
        n_kept = 2 * self.window + s.stop_tokens + 8
        for changed in decoder:
            if s.beams > 1 and decoder.rows:
                continue  # the best beam is not known before the end
            row = changed[0] if decoder.rows else decoder.search.results(0)[0]
            tokens = row.tokens[len(row.tokens) - len(row.logprobs) :]
            spoken = tokens if decoder.rows else self._spoken(tokens)
            piece = Piece.of(detokenizer.push(spoken, is_last=not decoder.rows), tokens, row.logprobs)
            if not decoder.rows:
                n_spoken = row.n_new - len(tokens) + len(spoken)
                piece.cache, piece.finish_reason = row.memory, finish_reason(bool(detokenizer.held), n_spoken, template)
            yield piece
            row.logprobs.clear()
            if len(row.tokens) > 2 * n_kept and not needs_history:
                del row.tokens[:-n_kept]
