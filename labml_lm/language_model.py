"""A model with its tokenizer, and all that can be done with one."""

import dataclasses
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .attention_maps import AttentionMaps
from .console import say
from .decoding.chat import Chat, as_messages, reply_of
from .decoding.generator import Generator
from .decoding.results import Piece, Sample, Samples
from .decoding.settings import Chatting, Generation, Translating
from .decoding.templates import is_many, to_ids, token_set
from .decoding.translation import Translator
from .errors import UserError, at_least, located, refuse
from .models.interface import Predictor
from .models.packing import unpack_linear_layers
from .objectives import Objective, objective_of
from .retrieval.building import Builder, IndexReport
from .retrieval.datastore import Datastore
from .retrieval.mixing import Keyed, Retrieving
from .retrieval.neighbors import Neighborhoods, dumping, find_neighbors
from .retrieval.settings import Indexing, Mixing
from .retrieval.sources import choose_texts, share_stored
from .scoring.bleu import Translations, bleu_metric
from .scoring.evaluation import Evaluation, Evaluator
from .scoring.sequences import Score, score_batch
from .scoring.settings import Scoring
from .text.cache import tokenize
from .text.chat_format import ChatFormat, our_template
from .text.chat_template import OF_PAIRS
from .text.corpus import Corpus, Pairs
from .text.dataset import RunText
from .text.files import aligned_lines
from .text.finding import Location
from .text.layouts import CHATS, PAIRS, RUNNING_TEXT
from .text.opening import Opener, refuse_unused
from .text.reading import END, left_out_lines
from .text.tokenizers import Tokenizer

_MAX_ATTENTION_TOKENS = 1024  # the weights grow with its square
_SCORE_SETTINGS = ("seq_len", "context_window", "max_tokens", "start_token", "end_token")


@dataclass(repr=False, eq=False)
class LanguageModel:
    """What `labml_lm.load` returns. docs/ describes each method's settings."""

    predictor: Predictor
    tokenizer: Tokenizer
    name: str = "model"
    origin: dict[str, Any] = field(default_factory=dict)  # the `run` that it came from, its `checkpoint` and its `step`
    fingerprint: str = ""  # of the weights: a datastore answers only the model that built it
    separator: str | None = None  # between generated tokens, in place of the tokenizer's own way
    translates: bool = False  # whether it was trained on sources and targets
    run_text: RunText = field(default_factory=RunText)
    valid_tokens: int | None = None
    document_length: int = 0  # the mean of those that it was trained on, in tokens. 0 for running text.
    is_pretrained: bool = False
    learnt_chats: bool = False  # whether its run had `chat`
    opener: Opener = field(default_factory=Opener)
    _retrieving: dict[Any, Retrieving] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.objective: Objective = objective_of(self.predictor)
        self.translates = self.translates or self.predictor.has_encoder

    def __repr__(self) -> str:
        return (
            f"LanguageModel({self.name}, {len(self.tokenizer):,} tokens, window {self.predictor.window}, "
            f"{self.predictor.device})"
        )

    def encode(self, text: str) -> list[int]:
        return [*self.tokenizer.bos, *self.tokenizer.encode_prompt(text)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(to_ids(ids, self.tokenizer))

    @property
    def model(self) -> nn.Module:
        """The torch module. Layers that were packed for speed on a CPU become plain ones again."""
        vars(self).pop("_chat", None)  # whose KV cache would outlast a change to the weights
        return unpack_linear_layers(self.predictor.module())

    def attention(self, text: Any) -> AttentionMaps:
        """The attention weights `[layers, heads, T, T]` for a text or its ids. A notebook draws them as heat maps."""
        ids = self.encode(text) if isinstance(text, str) else to_ids(text, self.tokenizer)
        limit = min(self.predictor.window, _MAX_ATTENTION_TOKENS)
        if not 0 < len(ids) <= limit:
            raise UserError(f"attention takes a text of 1 to {limit:,} tokens, and this has {len(ids):,}.")
        with torch.no_grad():
            by_layer = self.predictor.attention(torch.tensor([ids], device=self.predictor.device))
        return AttentionMaps.of(by_layer, [self.tokenizer.spelling(i) or self.tokenizer.itos[i] for i in ids])

    # Generation

    @property
    def document_start(self) -> list[int]:
        """What goes before a prompt. A pretrained model's get the ids that transformers gives them, and no more."""
        return [self.tokenizer.start_id] if self.document_length and not self.is_pretrained else []

    def generator(self, is_exact: bool = False, **settings: Any) -> Generator:
        predictor = self._predictor(settings)
        generator, checked = self.objective.generator, Generation.of(settings)
        if self.document_length and settings.get("max_new_tokens") is None:
            checked = dataclasses.replace(
                checked, max_new_tokens=generator.document_room(self.document_length, checked)
            )
        return generator(
            predictor, self.tokenizer, checked, self.separator, is_exact, document_start=self.document_start
        )

    def _samples(self, generator: Generator, given: Any, is_template: bool, first_number: int = 0) -> Any:
        items = list(given) if is_many(given) else [given]
        numbers, templates = range(first_number, first_number + len(items)), []
        for number, item in zip(numbers, items, strict=True):
            with located(f"Prompt {number + 1}" if len(items) > 1 or number else None):
                templates.append(generator.template(item, is_template))
        results = Samples()
        for item, template, rows in zip(items, templates, generator.rows(templates, numbers), strict=True):
            prompt = item if isinstance(item, str) else self.tokenizer.decode(template.prompt, self.separator)
            samples = [
                generator.filled(row, template) if is_template else generator.sample(row, template, prompt)
                for row in rows
            ]
            results.append(Samples(samples) if generator.settings.num_samples > 1 else samples[0])
        return results if is_many(given) else results[0]

    def generate(self, prompt: Any = "", *, first_number: int = 0, **settings: Any) -> Any:
        """Continue a text or a list of ids, giving a `Sample`. A list of prompts gives a list.

        With `num_samples` above 1, each prompt gives a list. A prompt's place, counted from `first_number`, and the
        seed fix its random draws.
        """
        return self._samples(self.generator(**settings), prompt, False, first_number)

    def fill(self, template: Any, **settings: Any) -> Any:
        """Fill the slots of a template: `[[N]]` in a text, or −1 among ids. The `Sample` holds all of it."""
        return self._samples(self.generator(is_exact=True, **settings), template, True)

    def stream(self, prompt: Any = "", *, template: Any = None, **settings: Any) -> Iterator[Piece]:
        """Yield the text after a prompt, or all of a template, as it is made. A diffusion model yields whole states."""
        generator = self.generator(is_exact=template is not None, **settings)
        if template is None:
            return generator.stream(generator.template(prompt, has_slots=False))
        return generator.stream_whole(generator.template(template, has_slots=True))

    def watch(self, prompt: str = "", *, template: Any = None, **settings: Any) -> None:
        """Show a stream as it is made, in a terminal or a notebook."""
        from .reporting.live_text import show_stream

        show_stream(prompt if template is None else "", self.stream(prompt, template=template, **settings))

    def prefill(self, prompt: Any, **settings: Any) -> Any:
        """Read a prompt once. Pass the result as `cache=` to any number of calls that go on from it."""
        is_spaced = isinstance(prompt, str) and self.tokenizer.encode_prompt(prompt)[-1:] == [self.tokenizer.space_id]
        sample: Sample = self.generate(
            prompt[:-1] if is_spaced else prompt, max_new_tokens=0, return_cache=True, **settings
        )
        return dataclasses.replace(sample.cache, pending=" " * is_spaced)

    # Chat

    @property
    def chat_format(self) -> ChatFormat | None:
        """How this model reads a chat, if it has learnt to reply."""
        if self.translates and not self.learnt_chats:
            return ChatFormat(self.tokenizer, our_template(self.tokenizer, OF_PAIRS))
        replies = self.learnt_chats or (self.is_pretrained and self.tokenizer.chat_template)
        return ChatFormat(self.tokenizer) if replies else None

    def require_chat(self) -> ChatFormat:
        self.objective.require_left_to_right("`chat`")
        if self.predictor.has_encoder:
            raise UserError(f"{self.name} is an encoder-decoder model, which cannot chat. Use `translate`.")
        if not (chat_format := self.chat_format):
            start = f"init_from={self.origin['run']}" if self.origin else "model=hf:NAME"
            raise UserError(
                f"{self.name} has not learnt to reply, and has no chat template. Use `generate`, or teach it:\n"
                f"  labml-lm train {shlex.quote(start)} text=chats.jsonl"
            )
        return chat_format

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.require_chat(), keeps_caches=bool(self.fingerprint))

    def chat(self, messages: Any, *, system: str | None = None, stream: bool = False, **settings: Any) -> Any:
        """The `Reply` to a text, or to a list of messages. With `stream`, its pieces as they are made."""
        chat, messages, mixing = self._chat, as_messages(messages, system), dict(settings)
        if messages[0]["role"] == "system" and self.translates and not self.learnt_chats:
            raise UserError(f"{self.name} was trained on pairs, so it reads no system message.")
        Mixing.taken_from(settings)
        checked = Chatting.of(settings)
        settings = mixing | {"temperature": checked.temperature}
        pieces = chat.stream(messages, checked, lambda **changed: self.generator(**settings | changed))
        return pieces if stream else reply_of(list(pieces), messages)

    # Scoring

    def _evaluator(self, predictor: Predictor, settings: Scoring) -> Evaluator:
        has_ends = self.document_length or (self.is_pretrained and self.tokenizer.end_id is not None)
        return self.objective.evaluator(predictor, self.tokenizer, settings, END if has_ends else "\n")

    def score(
        self, text: Any, *, context: str | Sequence[str] | None = None, loss_mask: Any = None,
        attention_mask: Any = None, position_ids: Any = None, banned_tokens: Iterable[int | str | range] = (),
        per_token: bool = False, **settings: Any,
    ) -> Any:  # fmt: skip
        """A `Score` for a text, or a list for a list. Ids `[B, T]` give a tensor of log-probabilities.

        `context` is a text that stands before each, and is not scored. Or it is a list, with one for each.
        """
        predictor = self._predictor(settings)
        self.objective.require_left_to_right("`score`", "Use `evaluate`.")
        evaluator, banned = self._evaluator(predictor, Scoring.of(settings)), None
        refuse(
            f"`{name}` is a setting of `evaluate`, not of `score`." for name in settings if name not in _SCORE_SETTINGS
        )
        if len(banned_ids := token_set(banned_tokens, self.tokenizer, predictor.device)):
            banned = torch.zeros(predictor.n_tokens, dtype=torch.bool, device=predictor.device).index_fill(
                0, banned_ids, True
            )
        text = list(text) if isinstance(text, Iterator) else text
        texts = [text] if isinstance(text, str) else text
        if not all(isinstance(each, str) for each in texts):
            of_text = [*settings.keys() - {"max_tokens"}, *["context"] * (context is not None)]
            refuse(f"`{name}` goes with text, not with token ids." for name in of_text)
            masks, max_tokens = (loss_mask, attention_mask, position_ids), evaluator.settings.max_tokens
            return score_batch(predictor, text, *masks, banned, per_token, max_tokens)
        if any(given is not None for given in (loss_mask, attention_mask, position_ids)):
            raise UserError("Masks and position ids go with token ids, not with text. Use `lm.encode` first.")
        if context is not None:
            scores = evaluator.continuations(texts, context, banned)
        else:
            found = evaluator.sequences(texts, banned)
            scores = [Score.of(each, *scored, self.tokenizer) for each, scored in zip(texts, found, strict=True)]
        return scores[0] if isinstance(text, str) else scores

    def evaluate(
        self,
        file: Location | None = None,
        *,
        split: str | None = None,
        text: str | None = None,
        source: str | None = None,
        target: str | None = None,
        dump_neighbors: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> Evaluation:
        """The loss on a file, a text, pairs or a split of the run's corpus: by default, on its validation split."""
        predictor, start = self._predictor(settings), time.perf_counter()
        s = Scoring.of(_with_prefix(settings, predictor))
        evaluator = self._evaluator(predictor, s)
        if sum(given is not None for given in (file or source, split, text)) > 1:
            raise UserError("Give one thing to evaluate: a file, a split or a text.")
        if dump_neighbors and (s.per_line or not isinstance(predictor, Retrieving)):
            raise UserError("dump_neighbors needs a datastore, and does not go with per_line.")
        if s.end_token and not s.per_line:
            raise UserError("end_token goes with per_line. In a whole text, each document's end is scored anyway.")
        # A listing follows the file, and has each of its lines.
        is_listed = s.per_line or s.output_word_probs
        keys = ({"shuffle_documents": False} if is_listed else {}) | ({"documents": "file"} if s.per_line else {})
        if text is None:
            given = self.opener.files(file, source, target, keys | s.read_keys, s.source_prefix)
        else:
            given = self.opener.text(text, keys | s.read_keys)
        refuse_unused(s.read_keys, {"given": given})
        own_split = None if given else split or "valid"
        corpus: Corpus = given or self.run_text.corpus(split or "valid")
        if not corpus.layout.is_divisible and (s.per_line or s.start_token):
            raise UserError("per_line and start_token are for plain text, not for pairs or chats.")
        if "source_prefix" in settings and not isinstance(given, Pairs):
            raise UserError("source_prefix goes with a source and a target.")
        if s.per_line:
            result = evaluator.lines(corpus.lines())
        else:
            tokens = (
                self.run_text.tokens(own_split)
                if own_split and not s.start_token
                else tokenize(corpus, self.tokenizer, s.start_token)
            )
            with dumping(predictor, Path(dump_neighbors)) if dump_neighbors else nullcontext() as dump:  # type: ignore[arg-type]
                result = evaluator.corpus(tokens, self.valid_tokens if own_split == "valid" else None, dump)
        if isinstance(predictor, Retrieving):
            scored = tokenize(corpus, self.tokenizer) if s.per_line else tokens
            result.in_datastore = share_stored(scored, predictor.store.tokens, self.tokenizer)
        result.left_out = given.report()["left_out"] if given else []
        result.repeated_share = self.run_text.repeated_share(own_split) if own_split in ("valid", "test") else None
        result.seconds = time.perf_counter() - start
        result.tokens_per_second = result.tokens / result.seconds
        return result

    # Translation

    def translator(self, **settings: Any) -> Translator:
        if not self.translates:
            raise UserError(
                f"{self.name} was not trained on pairs, so it cannot translate. Train with `source` and `target`."
            )
        predictor = self._predictor(settings)
        settings = _with_prefix(self.objective.generator.translation_defaults | settings, predictor)
        checked = Translating.of({"beams": 1} | settings)
        if settings.get("beams") is None:
            beams = 1 if checked.temperature else max(Translating.beams, checked.num_samples)
            checked = dataclasses.replace(checked, beams=beams)
        chat = self.chat_format if self.learnt_chats else None
        return Translator(predictor, self.tokenizer, checked, self.objective.generator, chat)

    def translate(self, source: Any, reference: Any = None, *, encoding: str = "utf-8", **settings: Any) -> Any:
        """A `Translation` for one text, or `Translations` for a list of lines or a `Path`."""
        translator, start = self.translator(**settings), time.perf_counter()
        lines = translator.checked(list(aligned_lines(source, reference, encoding)))
        if isinstance(source, str):
            return next(translator(lines))
        metric = bleu_metric(lines, translator.settings)
        return Translations.of(list(translator(lines)), time.perf_counter() - start, metric)

    # Retrieval

    def _encoder(self, name: str | None) -> Any:
        if name is None:
            return None
        from .retrieval.encoder import Encoder

        return Encoder(name, self.tokenizer, self.predictor.device)

    def _predictor(self, settings: dict[str, Any]) -> Predictor:
        """The model, with the datastore that the settings name mixed in. Takes the retrieval settings out."""
        mixing = Mixing.taken_from(settings)
        if mixing.datastore is None:
            return self.predictor
        self.objective.require_left_to_right("kNN retrieval")
        marker = Path(mixing.datastore).expanduser().resolve() / "datastore.json"
        key = marker, marker.exists() and marker.stat().st_mtime_ns, dataclasses.replace(mixing, datastore="")
        if key not in self._retrieving:
            store = Datastore(mixing.datastore)
            if store.facts["model"] != self.fingerprint:
                raise UserError(
                    f"The datastore {store.path} was built by another model, or another checkpoint. "
                    "Run `index` with this one."
                )
            store.index  # noqa: B018 (read it now, as a part of loading)
            self._retrieving = {key: Retrieving(self.predictor, store, mixing, self._encoder(store.facts["encoder"]))}
        return self._retrieving[key]

    def index(
        self,
        file: Location | None = None,
        *,
        out: str | os.PathLike[str],
        tune: Location | None = None,
        source: str | None = None,
        target: str | None = None,
        tune_source: str | None = None,
        tune_target: str | None = None,
        **settings: Any,
    ) -> IndexReport:
        """Build a datastore in `out`: of a file, of pairs, or by default of the run's training split."""
        s = Indexing.of(settings)
        self.objective.require_left_to_right("kNN retrieval")
        if s.encoder and os.path.isdir(folder := s.encoder.removeprefix("hf:")):  # for use from any other folder
            s = dataclasses.replace(s, encoder=f"hf:{os.path.abspath(folder)}")
        builder = Builder(
            Keyed(self.predictor, s.key, self._encoder(s.encoder)),
            self.tokenizer,
            self.fingerprint,
            Path(out).expanduser(),
            s,
        )
        tune_sides = tune_source or (tune and source), tune_target or (tune and target)
        given = self.opener.files(file, source, target, s.read_keys, s.source_prefix)
        held_out = self.opener.files(tune, *tune_sides, s.read_keys, s.source_prefix)
        refuse_unused(s.read_keys, {"stored": given, "tuning": held_out})
        for corpus in filter(None, (given, held_out)):
            for line in left_out_lines(corpus.report()["left_out"]):
                say(line)
        layout = CHATS if self.learnt_chats else PAIRS if self.translates else RUNNING_TEXT
        layout = CHATS if given and given.layout == CHATS and self.chat_format and not self.translates else layout
        return builder.build(*choose_texts(self.run_text, self.tokenizer, given, held_out, layout))

    def neighbors(
        self, prompt: str, *, datastore: Any, count: int = 8, max_new_tokens: int = 0, **settings: Any
    ) -> Neighborhoods:
        """The nearest stored contexts for the token after a prompt, or for each generated or translated token."""
        refuse(at_least(1, count=count))
        settings |= {"datastore": datastore}
        model = self._predictor(dict(settings))
        assert isinstance(model, Retrieving)
        if self.translates:
            translator = self.translator(**settings)
            template = translator.template(translator.source_ids(prompt))
            [translation] = translator([(prompt, None)])
            return find_neighbors(
                model, self.tokenizer, template.prompt, translation.hypotheses[0].tokens, count, template.source
            )
        settings = {"temperature": 0} | settings | {"max_new_tokens": max_new_tokens}
        generator = self.generator(**settings)
        ids = generator.started(generator.template(prompt, has_slots=False)).prompt
        return find_neighbors(model, self.tokenizer, ids, self.generate(prompt, **settings).tokens, count)


def _with_prefix(settings: dict[str, Any], predictor: Predictor) -> dict[str, Any]:
    """A datastore of pairs remembers the prefix of its sources."""
    if isinstance(predictor, Retrieving):
        return {"source_prefix": predictor.store.facts["source_prefix"]} | settings
    return settings
