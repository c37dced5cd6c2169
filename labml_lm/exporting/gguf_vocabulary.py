"""A tokenizer as llama.cpp has it. That program has its own code for each kind, and a file only names the kind."""

import json
import re
from typing import Any

from ..errors import UserError, import_extra
from .vocabulary import Vocabulary

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's name for each way of cutting a text into words before byte-level BPE, by the steps that it takes.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
}
_SPACE = "▁"  # in a vocabulary of SentencePiece's kind


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [] if part is None else part.get("pretokenizers", part.get("normalizers", [part]))


def _name_of(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel":
        return "spaced" if step["add_prefix_space"] else "ByteLevel" if step["use_regex"] else "bytes"
    return step["pattern"].get("Regex", "") if step["type"] == "Split" else step["type"]


def kind_of(backend: Any) -> tuple[str, str]:
    """llama.cpp's names for the tokenizer and for its pre-tokenizer."""
    state = json.loads(backend.to_str())
    model, steps = state["model"], tuple(map(_name_of, _steps(state["pre_tokenizer"])))
    normalizers = {step["type"] for step in _steps(state["normalizer"])}
    if model["type"] == "BPE" and steps in _PRE_TOKENIZERS and normalizers <= {"NFC"}:
        if model["merges"]:
            return "gpt2", _PRE_TOKENIZERS[steps]
    elif model["type"] == "BPE" and steps in ((), ("Metaspace",)) and normalizers <= {"Prepend", "Replace"}:
        if " " in model["vocab"] and _SPACE in model["vocab"]:
            raise UserError(f"llama.cpp spells a space as {_SPACE}, and this vocabulary has both. Use tokenizer=bpe.")
        return "llama", "default"
    raise UserError(
        "llama.cpp cannot cut a text as this run's tokenizer does. It takes character, byte and bpe, and the "
        "tokenizers of GPT-2, SmolLM, Llama, Mistral and Qwen2."
    )


def add(file: Any, vocabulary: Vocabulary, n_rows: int) -> None:
    """`n_rows` is the size of the embedding, which may be padded."""
    types, backend = import_extra("gguf", "gguf").TokenType, vocabulary.backend
    (kind, pre_tokenizer), added = kind_of(backend), backend.get_added_tokens_decoder()
    merges, tokens = json.loads(backend.to_str())["model"]["merges"], list(map(backend.id_to_token, range(n_rows)))

    def type_of(i: int, token: str | None) -> int:
        if token is None or i in added:
            return types.UNUSED if token is None else types.CONTROL if added[i].special else types.USER_DEFINED
        is_byte = kind == "llama" and re.fullmatch("<0x[0-9A-F]{2}>", token)
        return types.UNKNOWN if i == vocabulary.unknown_id else types.BYTE if is_byte else types.NORMAL

    file.add_tokenizer_model(kind)
    file.add_tokenizer_pre(pre_tokenizer)
    file.add_token_list([_SPACE if token == " " else token or f"[PAD{i}]" for i, token in enumerate(tokens)])
    file.add_token_types([type_of(i, token) for i, token in enumerate(tokens)])
    if kind == "gpt2":
        file.add_token_merges([" ".join(pair) for pair in merges])
    else:  # it merges first what makes the token with the highest score
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        file.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        file.add_add_space_prefix(any(_SPACE in token for token in backend.encode("0").tokens))
    _add_special_tokens(file, vocabulary)


def _add_special_tokens(file: Any, vocabulary: Vocabulary) -> None:
    """llama.cpp has a default id for each, which would make an ordinary token end the text."""
    named = {name: vocabulary.backend.token_to_id(text) for name, text in vocabulary.template_tokens.items()}
    ends = vocabulary.end_ids or [vocabulary.unknown_id or 0]
    file.add_eos_token_id(end := named.get("eos_token", ends[0]))
    file.add_bos_token_id(next(iter(vocabulary.start_ids), named.get("bos_token", end)))
    file.add_unk_token_id(end if vocabulary.unknown_id is None else vocabulary.unknown_id)
    if others := [token for token in ends if token != end]:
        file.add_eot_token_id(others[0])
    file.add_add_bos_token(bool(vocabulary.start_ids))
    file.add_add_eos_token(False)
    if vocabulary.chat_template:
        file.add_chat_template(vocabulary.chat_template)
