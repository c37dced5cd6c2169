"""From prompts and settings to samples: builds the rules, forms the batches, and drains the decoder."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, product
from typing import Any

import torch

from ..errors import UserError
from ..models.interface import Predictor
from ..text.tokenizers import Characters, Tokenizer
from . import rules
from .decoder import Attention, Decoder, Memory
from .detokenizer import Detokenizer
from .results import Piece, Sample, State
from .rules import Row, Rule
from .search import Beams, Sampling, Search
from .settings import Generation
from .templates import SLOT, Template, to_ids, token_set
from .unmasking import Unmasker

MASK = "░"
_LEFT_TO_RIGHT = (
    "beams", "repetition_penalty", "no_repeat_ngram", "min_new_tokens", "stop", "end_tokens", "max_memory_length",
    "cache", "return_cache", "attention_mask", "position_ids", "attention_bias",
)  # fmt: skip


def masked_text(
    tokenizer: Tokenizer, ids: Sequence[int], before: Sequence[int] = (), separator: str | None = None
) -> str:
    """The text of ids among which some are still slots."""
    detokenizer, text = Detokenizer(tokenizer, before, separator), ""
    for is_slot, run in groupby(ids, lambda token: token == SLOT):
        tokens = list(run)
        text += MASK * len(tokens) if is_slot else detokenizer.push(tokens, is_last=True)
    return text


class Generator:
    """Carries out one call. With `is_exact`, no token ends a sample before its template does."""

    def __init__(
        self,
        predictor: Predictor,
        tokenizer: Tokenizer,
        settings: Generation,
        separator: str | None = None,
        is_exact: bool = False,
        counts_prompt: bool = True,  # in the rules against repetition
        document_start: Sequence[int] = (),  # what a model of documents has seen before each
    ) -> None:
        self.counts_prompt, self.document_start = counts_prompt, document_start
        self.predictor, self.tokenizer, self.settings, self.separator = predictor, tokenizer, settings, separator
        self.is_diffusion = predictor.mask_id is not None
        if self.is_diffusion:
            self._refuse_left_to_right()
        self.window = min(settings.max_memory_length or predictor.window, predictor.window)
        self.seed = secrets.randbits(62) if settings.seed is None else settings.seed
        own_ends = [token for token in (tokenizer.end_id, *predictor.end_ids) if token is not None]
        ends = token_set(own_ends if settings.end_tokens is None else settings.end_tokens, tokenizer, predictor.device)
        self.end_ids = set() if is_exact else set(ends.tolist())
        self.rules = self._rules(ends, is_exact)
        self.memory: Memory | None = settings.cache
        if self.memory is not None and getattr(self.memory, "predictor", None) is not predictor:
            raise UserError("`cache` must be the cache of a sample from this same model.")
        self.attention = self._attention()
        # A caller's own mask is made for the ids of `lm.encode`, which has the BOS token and nothing else in front.
        self.opening = tokenizer.bos or (() if self.attention else document_start)

    def _refuse_left_to_right(self) -> None:
        for name in _LEFT_TO_RIGHT:
            value, default = getattr(self.settings, name), getattr(Generation, name)
            if value is not default and (default is None or (value != default and value != [])):
                raise UserError(
                    f"`{name}` needs left-to-right probabilities, and a diffusion model has none: "
                    "it reveals its tokens in any order."
                )

    def _rules(self, ends: torch.Tensor, is_exact: bool) -> list[Rule]:
        s, tokenizer = self.settings, self.tokenizer
        banned: list[Any] = token_set(s.banned_tokens, tokenizer, self.predictor.device).tolist()
        banned += ends.tolist() if is_exact else []
        banned += [tokenizer.unknown_id] if isinstance(tokenizer, Characters) else []  # it is no character
        banned += [self.predictor.mask_id] if self.predictor.mask_id in range(len(tokenizer)) else []
        banned_ids = token_set(banned, tokenizer, self.predictor.device)
        if len(banned_ids) == len(tokenizer):
            raise UserError("Every token is banned.")
        is_drawing = s.temperature > 0 and s.beams == 1
        chosen = [
            s.repetition_penalty != 1 and rules.repetition_penalty(s.repetition_penalty, self.counts_prompt),
            s.no_repeat_ngram and rules.block_ngrams(s.no_repeat_ngram, self.counts_prompt),
            s.min_new_tokens and rules.min_length(s.min_new_tokens, ends),
            banned and rules.ban(banned_ids),
            *s.rules,
            is_drawing and s.temperature != 1 and rules.temperature(s.temperature),
            s.top_k and rules.top_k(s.top_k),
            s.top_p and s.top_p < 1 and rules.top_p(s.top_p),
            s.min_p and rules.min_p(s.min_p),
        ]
        return [rule for rule in chosen if rule]

    def _attention(self) -> Attention | None:
        s, found = self.settings, []
        given = [
            ("attention_mask", torch.bool, 2),
            ("position_ids", torch.long, 1),
            ("attention_bias", torch.float32, 2),
        ]
        for name, dtype, ndim in given:
            tensor = None if getattr(s, name) is None else torch.as_tensor(getattr(s, name)).to("cpu", dtype)
            if tensor is not None and (tensor.ndim != ndim or len(set(tensor.shape)) > 1 or not tensor.numel()):
                raise UserError(f"{name} must have the shape [{', '.join('L' * ndim)}], not {list(tensor.shape)}.")
            found.append(tensor)
        return Attention(*found) if any(tensor is not None for tensor in found) else None

    def template(self, given: Any, has_slots: bool) -> Template:
        """For a prompt, or for a template with slots. Either is a text or a sequence of ids."""
        pending = self.memory.pending if self.memory else ""
        if isinstance(given, str):
            ids = to_ids(pending + given, self.tokenizer, has_slots, is_rest=self.memory is not None)
        else:
            ids = to_ids(pending, self.tokenizer, is_rest=True) + to_ids(given, self.tokenizer, has_slots)
        template = Template.of(ids) if has_slots else Template(ids, self.settings.max_new_tokens)
        if not isinstance(given, str):
            return template
        if self.is_diffusion:  # a template may be any part of a text
            return template if has_slots else replace(template, prompt=[*self.opening, *template.prompt])
        return replace(template, is_text=True).healed(None if self.attention else self.tokenizer.space_id)

    def started(self, template: Template) -> Template:
        """A left-to-right model needs a token to go on from: those in the cache, or else a start token."""
        opening = self.opening if template.is_text else ()
        prompt = [*(self.memory.tokens if self.memory else opening), *template.prompt]
        return replace(template, prompt=prompt or [self.tokenizer.start_id])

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

        own_rules = self.rules
        if any(template.spaced for template in templates):
            own_rules = [rules.only_at([template.spaced for template in templates], self._has_space), *own_rules]
        if s.beams > 1:
            return Beams(own_rules, has_ended, s.beams, s.num_samples, s.length_penalty, min(len(self.end_ids), 8))
        seeds = [f"{self.seed} {number}" for number in numbers] if s.temperature else []
        return Sampling(own_rules, has_ended, copies, seeds)

    @cached_property
    def _has_space(self) -> torch.Tensor:
        """Which tokens begin with a space."""
        assert self.tokenizer.space_id is not None
        itos, mark = self.tokenizer.itos, self.tokenizer.itos[self.tokenizer.space_id]
        return torch.tensor([token.startswith(mark) for token in itos], device=self.predictor.device)

    def _decoder(self, templates: list[Template], numbers: Sequence[int], copies: range) -> Decoder:
        templates = [self.started(template) for template in templates]
        search, keeps_memory = self._search(templates, numbers, copies), self.settings.return_cache
        return Decoder(self.predictor, templates, search, self.window, self.memory, self.attention, keeps_memory)

    def unmasker(self, templates: list[Template], numbers: Sequence[int], copies: range) -> Unmasker:
        s = self.settings
        canvases = [template.ids() for template in templates for _ in copies]
        seeds = [f"{self.seed} {number} {copy}" for number in numbers for copy in copies]
        return Unmasker(
            self.predictor, canvases, self.rules, seeds, not s.temperature, s.steps, s.unmask == "confidence"
        )

    def batches(self, templates: list[Template]) -> Iterator[list[int]]:
        """The indices of templates that can run together and give what they would alone, longest first."""
        can_pad = self.predictor.takes_views and not (self.memory or self.attention or self.settings.return_cache)
        n_cached = len(self.memory.tokens if self.memory else self.opening)
        longest = [max(sizes) for sizes in zip(*((len(each.prompt), each.length) for each in templates), strict=True)]
        all_fit = n_cached + sum(longest) < self.window  # if not, when a row forgets depends on its length
        pads = can_pad and (all_fit or not self.is_diffusion)
        mixes_lengths = all_fit and (pads or not self.is_diffusion)
        groups: dict[Any, list[int]] = defaultdict(list)
        for i, each in enumerate(templates):
            n_prompt = len((each if self.is_diffusion else self.started(each)).prompt)
            groups[None if pads else n_prompt, None if mixes_lengths and each.length else each.length].append(i)
        size = max(self.settings.batch_size // self.settings.n_draws, 1)
        for group in groups.values():
            group.sort(key=lambda i: -len(templates[i].source or templates[i].prompt))
            yield from (group[start : start + size] for start in range(0, len(group), size))

    def rows(self, templates: list[Template], numbers: Sequence[int]) -> list[list[Row]]:
        """Each template's results. Its number seeds its random draws."""
        results: list[list[Row]] = [[] for _ in templates]
        draws, size = range(self.settings.n_draws), self.settings.batch_size
        for batch, start in product(self.batches(templates), draws[::size]):
            chosen = [templates[i] for i in batch], [numbers[i] for i in batch], draws[start : start + size]
            engine = self.unmasker(*chosen) if self.is_diffusion else self._decoder(*chosen)
            for _ in engine:
                pass
            for at, i in enumerate(batch):
                results[i] += (
                    engine.search.results(at)
                    if isinstance(engine, Decoder)
                    else self.unmasked(engine, at, len(batch), templates[i])
                )
        return results

    @staticmethod
    def unmasked(unmasker: Unmasker, at: int, n_templates: int, template: Template) -> list[Row]:
        start, copies = len(template.prompt), len(unmasker.ids) // n_templates
        rows, end = range(at * copies, (at + 1) * copies), start + template.length
        return [
            Row(at, unmasker.ids[i, :end].tolist(), unmasker.logprobs[i, start:end].tolist(), template.length)
            for i in rows
        ]

    def _text(self, before: Sequence[int], tokens: list[int], stop: Sequence[str], is_spaced: bool = False) -> str:
        return Detokenizer(self.tokenizer, before, self.separator, stop, is_spaced).push(tokens, is_last=True)

    def _spoken(self, tokens: list[int]) -> list[int]:
        return tokens[:-1] if tokens and tokens[-1] in self.end_ids else tokens

    def _first_document(self, tokens: list[int]) -> list[int]:
        """A diffusion model fills all of its slots, which may take several documents."""
        if not self.document_start:
            return tokens
        ends = (i + 1 for i, token in enumerate(tokens) if token in self.end_ids)
        return tokens[: next(ends, None)]

    def sample(self, row: Row, template: Template, prompt: str) -> Sample:
        """What follows a prompt."""
        before, tokens = row.tokens[: len(row.tokens) - len(row.new_tokens())], self._first_document(row.new_tokens())
        spoken, logprobs, stop = self._spoken(tokens), row.logprobs[: len(tokens)], self.settings.stop_strings
        text = self._text(before, spoken, stop, 0 in template.spaced)
        if stop and text != self._text(before, spoken, (), 0 in template.spaced):
            reason = "stop"
        else:
            reason = "length" if len(spoken) == template.length else "end"
        return Sample(text, tokens, sum(logprobs), logprobs, prompt, row.memory, reason)

    def filled(self, row: Row, template: Template) -> Sample:
        """All of a template."""
        sample, start = self.sample(row, template, ""), self._given_start(template)
        return replace(sample, text=start + sample.text, tokens=template.prompt + sample.tokens)

    def _given_start(self, template: Template) -> str:
        return self.tokenizer.decode(template.prompt, self.separator) + " " * (0 in template.spaced)

    def stream(self, template: Template, number: int = 0) -> Iterator[Piece]:
        if self.settings.num_samples > 1:
            raise UserError("A stream has one sample. For several, use `generate`.")
        if self.is_diffusion:
            return self._states(template, number)
        return self._pieces(self._decoder([template], [number], range(1)))

    def stream_whole(self, template: Template) -> Iterator[Piece]:
        """A stream that has the template's given start in it too."""
        pieces, text = self.stream(template), self._given_start(template)
        if self.is_diffusion:
            return (State.of(text + state, template.prompt + state.tokens, state.logprobs) for state in pieces)
        return chain([Piece.of(text, template.prompt, [])], pieces)

    def _states(self, template: Template, number: int) -> Iterator[Piece]:
        unmasker = self.unmasker([template], [number], range(1))
        for _ in chain([None], unmasker):
            [row] = self.unmasked(unmasker, 0, 1, template)
            tokens = self._first_document(row.new_tokens())
            text = masked_text(self.tokenizer, tokens, template.prompt, self.separator)
            yield State.of(text, tokens, row.logprobs[: len(tokens)])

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
            yield Piece.of(detokenizer.push(spoken, is_last=not decoder.rows), tokens, row.logprobs)
            row.logprobs.clear()
            if len(row.tokens) > 2 * n_kept and not needs_history:
                del row.tokens[:-n_kept]
