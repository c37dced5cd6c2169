"""From prompts and settings to samples: builds the rules and forms the batches, for any order of generating."""

import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any, ClassVar

import torch

from ..console import Styled
from ..errors import UserError
from ..models.interface import Predictor
from ..text.batching import batches_by_length
from ..text.tokenizers import Characters, Tokenizer
from . import rules
from .decoder import CustomAttention, Memory
from .detokenizer import Detokenizer
from .results import Piece, Sample
from .rules import Row, Rule
from .settings import Generation
from .templates import SLOT, Template, to_ids, token_set

MASK = "░"


def masked_text(
    tokenizer: Tokenizer, ids: Sequence[int], before: Sequence[int] = (), separator: str | None = None
) -> str:
    """The text of ids among which some are still slots."""
    detokenizer, text = Detokenizer(tokenizer, before, separator), ""
    for is_slot, run in groupby(ids, lambda token: token == SLOT):
        tokens = list(run)
        text += MASK * len(tokens) if is_slot else detokenizer.push(tokens, is_last=True)
    return text


def finish_reason(has_stopped: bool, n_spoken: int, template: Template) -> str:
    return "stop" if has_stopped else "length" if n_spoken == template.length else "end"


class Generator(ABC):
    """Carries out one call. With `is_exact`, no token ends a sample before its template does."""

    target_shift: ClassVar[int]  # how far a token stands after the position that predicts it
    translation_defaults: ClassVar[dict[str, Any]] = {}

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
        self._check_settings()
        self.window = min(settings.max_memory_length or predictor.window, predictor.window)
        self.seed = secrets.randbits(62) if settings.seed is None else settings.seed
        usual_ends = [token for token in (tokenizer.end_id, *predictor.end_ids) if token is not None]
        ends = token_set(
            usual_ends if settings.end_tokens is None else settings.end_tokens, tokenizer, predictor.device
        )
        self.end_ids = set() if is_exact else set(ends.tolist())
        self.rules = self._rules(ends, is_exact)
        self.memory: Memory | None = settings.cache
        if self.memory is not None and getattr(self.memory, "predictor", None) is not predictor:
            raise UserError("`cache` must be the KV cache of a sample from this same model.")
        self.attention = self._attention()
        # A caller's own mask is made for the ids of `lm.encode`, which has the BOS token and nothing else in front.
        self.start_ids = tokenizer.bos or (() if self.attention else document_start)

    @staticmethod
    def document_room(document_length: int, settings: Generation) -> int:
        """The default `max_new_tokens` for a model of documents of this mean length."""
        return settings.max_new_tokens

    def _check_settings(self) -> None:  # noqa: B027 (not every order has some)
        """Refuse those that this order of generating cannot follow."""

    def target_room(self, n_prompt: int) -> int:
        """The most tokens that a translation can have."""
        return self.predictor.window - n_prompt

    @abstractmethod
    def keep_history(self) -> None:
        """From now on, each row keeps its tokens after every step."""

    @abstractmethod
    def _as_text(self, template: Template, has_slots: bool) -> Template:
        """A template that was given as text, with what the model expects around one."""

    def started(self, template: Template) -> Template:
        """The template with all that the model reads before it."""
        return template

    @abstractmethod
    def _may_differ(self, all_fit: bool) -> tuple[bool, bool]:
        """Whether the prompts of one batch may differ in length, and whether what follows them may."""

    @abstractmethod
    def _fill(self, templates: list[Template], numbers: Sequence[int], copies: range) -> list[list[Row]]:
        """The results for each template of one batch."""

    @abstractmethod
    def _stream(self, template: Template) -> Iterator[Piece]: ...

    @abstractmethod
    def stream_whole(self, template: Template) -> Iterator[Piece]:
        """A stream that has the template's given start in it too."""

    def _rules(self, ends: torch.Tensor, is_exact: bool) -> list[Rule]:
        s, tokenizer = self.settings, self.tokenizer
        banned: list[Any] = token_set(s.banned_tokens, tokenizer, self.predictor.device).tolist()
        banned += ends.tolist() if is_exact else []
        banned += [tokenizer.unknown_id] if isinstance(tokenizer, Characters) else []  # it is no character
        banned += [self.predictor.mask_id] if self.predictor.mask_id in range(len(tokenizer)) else []
        banned_ids = token_set(banned, tokenizer, self.predictor.device)
        banned_ids = banned_ids[banned_ids < self.predictor.n_tokens]  # a tokenizer may have spare ids
        if len(banned_ids) >= min(len(tokenizer), self.predictor.n_tokens):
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

    def _attention(self) -> CustomAttention | None:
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
        return CustomAttention(*found) if any(tensor is not None for tensor in found) else None

    def template(self, given: Any, has_slots: bool) -> Template:
        """For a prompt, or for a template with slots. Either is a text or a sequence of ids."""
        pending = self.memory.pending if self.memory else ""
        if isinstance(given, str):
            ids = to_ids(pending + given, self.tokenizer, has_slots, is_rest=self.memory is not None)
        else:
            ids = to_ids(pending, self.tokenizer, is_rest=True) + to_ids(given, self.tokenizer, has_slots)
        template = Template.of(ids) if has_slots else Template(ids, self.settings.max_new_tokens)
        return self._as_text(template, has_slots) if isinstance(given, str) else template

    def _batches(self, templates: list[Template]) -> Iterator[list[int]]:
        """The indices of templates that can run together and give what they would alone."""
        n_cached = len(self.memory.tokens if self.memory else self.start_ids)
        longest = [max(sizes) for sizes in zip(*((len(each.prompt), each.length) for each in templates), strict=True)]
        pads, mixes_lengths = self._may_differ(all_fit=n_cached + sum(longest) < self.window)
        groups: dict[Any, list[int]] = defaultdict(list)
        for i, each in enumerate(templates):
            n_prompt = None if pads else len(self.started(each).prompt)
            groups[n_prompt, None if mixes_lengths and each.length else each.length].append(i)
        size = max(self.settings.batch_size // self.settings.n_draws, 1)
        for group in groups.values():
            lengths = [len(templates[i].source or templates[i].prompt) for i in group]
            yield from ([group[at] for at in batch] for batch in batches_by_length(lengths, size))

    def rows(self, templates: list[Template], numbers: Sequence[int]) -> list[list[Row]]:
        """Each template's results. Its number seeds its random draws."""
        results: list[list[Row]] = [[] for _ in templates]
        draws, size = range(self.settings.n_draws), self.settings.batch_size
        for batch, start in product(self._batches(templates), draws[::size]):
            found = self._fill([templates[i] for i in batch], [numbers[i] for i in batch], draws[start : start + size])
            for i, rows in zip(batch, found, strict=True):
                results[i] += rows
        return results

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
        has_stopped = bool(stop) and text != self._text(before, spoken, (), 0 in template.spaced)
        reason = finish_reason(has_stopped, len(spoken), template)
        return Sample(text, tokens, sum(logprobs), logprobs, prompt, row.memory, reason)

    def filled(self, row: Row, template: Template) -> Sample:
        """All of a template."""
        sample, start = self.sample(row, template, ""), self._given_start(template)
        parts: Styled = [(start, "subtle")]
        detokenizer = Detokenizer(self.tokenizer, template.prompt, self.separator, is_spaced=0 in template.spaced)
        done = 0
        for is_filled, steps in groupby(range(len(sample.tokens)), lambda step: template.at(step) == SLOT):
            end = done + len(detokenizer.push([sample.tokens[step] for step in steps]))
            parts.append((sample.text[done:end], "filled" if is_filled else "subtle"))
            done = end
        parts.append((sample.text[done:], "filled"))  # half a character, if the text ends in one
        return replace(sample, text=start + sample.text, tokens=template.prompt + sample.tokens, parts=parts)

    def _given_start(self, template: Template) -> str:
        return self.tokenizer.decode(template.prompt, self.separator) + " " * (0 in template.spaced)

    def stream(self, template: Template) -> Iterator[Piece]:
        if self.settings.num_samples > 1:
            raise UserError("A stream has one sample. For several, use `generate`.")
        return self._stream(template)
