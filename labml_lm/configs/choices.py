"""From the user's choices to a value for every key that they left open. Nothing here reads a file or keeps state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..data_kinds import ChatData, DataKind, PairedText, PlainText
from ..objectives import OBJECTIVES, Autoregressive, Objective
from ..pretrained import is_pretrained
from . import presets
from .presets import LENGTHS, PRESETS, Recipe

BUILT_IN_MODELS = ("transformer", "llama", "lstm")
PARTS = ("feed_forward", "attention", "norm", "position_bias")
TRANSFORMER_KEYS = (
    "n_heads", "ff_ratio", "n_local_layers", "ngram_rows", "ngram_order", "ngram_lookahead", "mix_reach",
    "embedding_skip", "match_model", "pointer", *PARTS,
)  # fmt: skip
SHAPE_KEYS = ("objective", "model", "tokenizer", "lora_rank", "d_model", "n_layers", *TRANSFORMER_KEYS)


def kind_of(is_chat: bool, source: Any) -> type[DataKind]:
    return ChatData if is_chat else PlainText if source is None else PairedText


@dataclass(frozen=True)
class Choices:
    """What the user has decided, and the kind of run that follows from it."""

    chosen: Mapping[str, Any]
    own_models: Sequence[str] = ()  # the names of the user's options for `model`
    has_presets: bool = True  # false for labml_nn's class, which follows a preset only if it is told to
    origin: Mapping[str, Any] | None = None  # the config of the run that `init_from` names
    optimizer: Any = None  # `optimizer.optimizer`
    extends_transformer: bool = False  # whether the user's own model has turned out to be, or to hold, ours
    is_sizable: bool = False  # whether it is also made by an option that `auto` can run at several sizes
    is_chat: bool = False

    @cached_property
    def shape(self) -> Recipe:
        """The keys that no preset decides: those that `init_from` keeps, the model and its tokenizer."""
        # In labml_nn's class `model` has no default, so the first option that was registered is it.
        model = self.own_models[0] if self.own_models and not self.has_presets else "transformer"
        kept = {name: self.origin[name] for name in SHAPE_KEYS if name in self.origin} if self.origin else {}
        model = self.chosen.get("model", kept.get("model", model))
        return {"model": model} | ({"tokenizer": model} if is_pretrained(model) else {}) | kept

    def _get(self, name: str) -> Any:
        return self.chosen.get(name, self.shape.get(name))

    @property
    def model_kind(self) -> str:
        """transformer, llama, lstm, pretrained or own."""
        model = self._get("model")
        is_built_in = isinstance(model, str) and model in BUILT_IN_MODELS and model not in self.own_models
        return model if is_built_in else "pretrained" if is_pretrained(model) else "own"

    @property
    def is_from_transformers(self) -> bool:
        return self.model_kind in ("pretrained", "llama")

    @property
    def has_lora(self) -> bool:
        return bool(self._get("lora_rank"))

    @property
    def follows_our_recipe(self) -> bool:
        return self.model_kind in ("transformer", "llama") or self.extends_transformer

    @property
    def has_our_muon(self) -> bool:
        """For a model that follows our recipe."""
        return self.optimizer in (None, "Muon") and "optimizer" not in self.chosen

    @property
    def objective(self) -> type[Objective]:
        objective = self._get("objective")
        return type(objective) if isinstance(objective, Objective) else OBJECTIVES.get(str(objective), Autoregressive)

    @property
    def data(self) -> type[DataKind]:
        return kind_of(self.is_chat, self.chosen.get("source"))

    @property
    def has_words(self) -> bool:
        """Whether the tokenizer's name promises a large vocabulary."""
        tokenizer = self._get("tokenizer")
        return tokenizer in ("bpe", "whitespace", "basic_english") or is_pretrained(tokenizer)

    @cached_property
    def lengths(self) -> Recipe:
        return {name: value for name in LENGTHS if (value := self.chosen.get(name))}

    @cached_property
    def preset(self) -> str | None:
        if (preset := self.chosen.get("preset")) or not self.has_presets:
            return preset
        is_timed = "max_seconds" in self.lengths or not self.lengths
        is_sizable = self.model_kind in ("transformer", "llama") or self.is_sizable
        return "auto" if is_timed and is_sizable and not self.origin else "small"


def adapted(recipe: Recipe, choices: Choices) -> Recipe:
    """A preset, as it applies to this tokenizer, objective, kind of data and model."""
    recipe = presets.for_words(recipe) if choices.has_words else recipe
    recipe = choices.data.adapt(choices.objective.adapt(recipe, choices.data.is_running_text))
    if not (choices.follows_our_recipe or choices.preset == "auto"):
        recipe = recipe | choices.data.for_other_model
        recipe = presets.for_other_model(recipe, choices.model_kind, choices.optimizer, choices.has_lora)
    if choices.preset == "auto":  # which chooses once the text is tokenized: too late for the size of the vocabulary
        batch_size = max(recipe["batch_size"], choices.chosen.get("accumulation_steps", 1))
        return recipe | {"batch_size": batch_size, "vocab_size": None}
    return recipe if choices.chosen.get("tokenizer") == "bpe" else recipe | {"vocab_size": None}


def resolve(choices: Choices, automatic: Recipe | None = None) -> Recipe:
    """Values for the keys that the user has left open. `automatic` is the recipe that `auto` chose, once it has."""
    if choices.origin and not choices.chosen.get("preset"):
        recipe = presets.for_further_training(choices.origin)
        if kind_of(choices.origin["chat"], choices.origin.get("source")) is not choices.data:
            recipe = choices.data.with_batches(recipe)
            recipe |= presets.FINE_TUNING_BATCH if choices.model_kind == "pretrained" else {}
    elif choices.preset is None:
        recipe = presets.LABML_NN | presets.muon_settings(presets.SMALL) | choices.data.without_preset
    else:
        recipe = automatic or adapted(PRESETS.get(choices.preset, presets.SMALL), choices)
    lengths = {name: recipe.get(name) for name in LENGTHS}
    if choices.preset == "auto":
        lengths |= {"max_steps": None, "max_seconds": presets.DEFAULT_SECONDS}
    lengths = dict.fromkeys(LENGTHS) | presets.layered(lengths, choices.lengths)
    if automatic and "max_steps" not in choices.lengths:  # more passes would not make the model better
        lengths["epochs"] = automatic.get("epochs")
    own_schedule = {"decay_share": 0.0} if choices.optimizer == "Noam" else {}
    kind = {"preset": choices.preset, "chat": choices.is_chat}
    return recipe | choices.shape | choices.data.defaults | lengths | own_schedule | kind
