"""Any of our tokenizers as one of the `tokenizers` library, which is what other programs read."""

import json
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from ..language_model import LanguageModel
from ..text.reading import END
from ..text.subwords import Subwords
from ..text.tokenizers import UNKNOWN, Bytes, Characters, Tokenizer

_END_SPELLING = "<|endoftext|>"  # other programs cut a text at a NUL character
_UNKNOWN_CHARACTER = "<|unknown|>"  # in a text, <unk> is five characters
_MASK = "<|mask|>"


def _of_words(name: str, vocabulary: dict[str, int]) -> Any:
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, UNKNOWN))
    if name == "whitespace":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S+|\n"), "removed", invert=True)
        spaced = [decoders.WordPiece("\0", cleanup=False), decoders.Fuse(), decoders.Replace(Regex(" ?\n ?"), "\n")]
        backend.decoder = decoders.Sequence(spaced)
    else:  # basic_english
        dropped = [normalizers.Replace('"', ""), normalizers.Replace(Regex("<br />|[;:]"), " ")]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *dropped])
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"['.,()!?]|[^\s'.,()!?]+"), "removed", invert=True)
    return backend


def backend_of(tokenizer: Tokenizer) -> Any:
    """With the same ids."""
    end = END if _END_SPELLING in tokenizer.stoi else _END_SPELLING
    if isinstance(tokenizer, Subwords):
        state = tokenizer.state()["backend"]
        if END in tokenizer.stoi and tokenizer.stoi[END] == tokenizer.end_id:
            state["model"]["vocab"][end] = state["model"]["vocab"].pop(END)
            state["added_tokens"] = [each | {"content": end} for each in state["added_tokens"]]
        return tokenizers.Tokenizer.from_str(json.dumps(state))
    names = [end if token == END else token for token in tokenizer.itos]
    if isinstance(tokenizer, Characters):
        names[tokenizer.stoi[UNKNOWN]] = _UNKNOWN_CHARACTER
    if isinstance(tokenizer, Bytes):
        names[128:] = [f"<0x{byte:02X}>" for byte in range(128, 256)]
    vocabulary = {name: i for i, name in enumerate(names)}
    if isinstance(tokenizer, Bytes | Characters):  # BPE without a merge
        spelling = {"byte_fallback": True} if isinstance(tokenizer, Bytes) else {"unk_token": _UNKNOWN_CHARACTER}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], **spelling))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    else:
        backend = _of_words(tokenizer.name, vocabulary)
    backend.add_special_tokens([end] * (tokenizer.end_id is not None))
    return backend


@dataclass(frozen=True)
class Vocabulary:
    """All that another program needs to turn a text or a chat into a model's ids, and to know when a reply ends."""

    backend: Any
    start_ids: list[int]  # before a text
    end_ids: list[int]  # the first is the end of a reply, if the model gives replies
    unknown_id: int | None
    mask_id: int | None
    chat_template: str | None
    template_tokens: dict[str, str]  # such as `bos_token`, by the names that the template has for them

    @classmethod
    def of(cls, lm: LanguageModel) -> Vocabulary:
        tokenizer, mask_id, backend = lm.tokenizer, lm.predictor.mask_id, backend_of(lm.tokenizer)
        start_ids = list(tokenizer.bos or lm.document_start) if mask_id is None else []
        if mask_id == len(tokenizer):
            backend.add_special_tokens([_MASK])
        start = {backend.id_to_token(token): token for token in start_ids}
        pieces = [*map(backend.id_to_token, start_ids), "$A"]
        backend.post_processor = processors.TemplateProcessing(pieces, special_tokens=list(start.items()))
        chat = lm.chat_format if mask_id is None else None
        ends = [chat.end_id if chat else None, tokenizer.end_id, *lm.predictor.end_ids]
        spelt = {
            name: backend.id_to_token(tokenizer.stoi[text])
            for name, text in (chat.template.tokens if chat else {}).items()
            if text in tokenizer.stoi
        }
        end_ids = [token for token in dict.fromkeys(ends) if token is not None]
        template = chat.template.source if chat else None
        return cls(backend, start_ids, end_ids, tokenizer.unknown_id, mask_id, template, spelt)
