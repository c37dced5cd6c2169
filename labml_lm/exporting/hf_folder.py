"""A folder that transformers' `from_pretrained` loads."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import models
from ..configs.choices import PARTS
from ..configs.options.models import transformer_arguments
from ..configs.reopening import LoadedRun
from ..language_model import LanguageModel
from ..migrations import read_tokenizer
from ..pretrained import is_pretrained
from ..runs import Run
from ..storage import atomic_folder, is_free_folder, save_tensors
from ..text.tokenizers import Characters
from .card import model_card
from .vocabulary import Vocabulary

_CODE = "modeling_labml_lm"


def own_code_problems(run: Run) -> Iterator[str]:
    code, model = run.stored["code"], run.config.get("model")
    read = {"model", *PARTS} if model == "transformer" else {"model"}
    if own := sorted(read & {*code["from_class"], *code["objects"]}):
        yield (
            f"This run took its {', '.join(own)} from your own code, which an export cannot carry. "
            "`labml_lm.load(run).model` is its torch module."
        )
    yield from tokenizer_problems(run)


def tokenizer_problems(run: Run) -> Iterator[str]:
    if read_tokenizer(run.path)["name"] == "callable":
        yield "This run's tokenizer is your own function, which an export cannot carry."


def problems(run: Run, out: Path) -> Iterator[str]:
    yield from own_code_problems(run)
    if not run.can_export():
        yield f"transformers has no model like {run.config.get('model')}. It takes transformer, llama and hf:NAME."
    yield from folder_problems(out)


def folder_problems(out: Path) -> Iterator[str]:
    if not is_free_folder(out):
        yield f"{out} already holds something. Name a new or empty folder."


def write(loaded: LoadedRun, out: Path) -> None:
    c, lm, model = loaded.c, loaded.language_model(), loaded.run.config["model"]
    with atomic_folder(out) as folder:
        if is_pretrained(model):
            _write_fine_tuned(c.model, lm, folder)
        else:
            vocabulary = Vocabulary.of(lm)
            write_tokenizer(vocabulary, folder)
            c.model.save(folder, with_weights=True) if model == "llama" else _write_transformer(c, folder)
            _write_generation(vocabulary, lm, folder)
        (folder / "README.md").write_text(model_card(loaded, lm, out.resolve().name), encoding="utf-8")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_fine_tuned(model: Any, lm: LanguageModel, folder: Path) -> None:
    """With the template that it has learnt, which a base model lacks."""
    if model.is_causal and (chat := lm.chat_format):
        if chat.template != lm.tokenizer.chat_template:
            model.tokenizer.chat_template = chat.template.source
        ends = list(dict.fromkeys([*lm.predictor.end_ids, chat.end_id]))
        model.inner.generation_config.eos_token_id = ends if len(ends) > 1 else ends[0]
    model.save(folder, with_weights=True)


def _write_transformer(c: Any, folder: Path) -> None:
    for name in ("transformer.py", f"{_CODE}.py"):
        shutil.copyfile(Path(models.__file__).with_name(name), folder / name)
    task = "CausalLM" if c.model.causal else "MaskedLM"
    classes = {"AutoConfig": f"{_CODE}.LabmlLMConfig", f"AutoModelFor{task}": f"{_CODE}.LabmlLMFor{task}"}
    is_rotary = c.model.blocks[-1].attention.rotary
    config: dict[str, Any] = {
        "model_type": "labml_lm",
        "architectures": [f"LabmlLMFor{task}"],
        "auto_map": classes,
        "dtype": "float32",
    }
    config |= {"vocab_size": c.n_tokens, "hidden_size": c.d_model, "max_position_embeddings": c.seq_len}
    config |= {"tie_word_embeddings": False, "transformer": transformer_arguments(c), "rotary": is_rotary}
    _write_json(folder / "config.json", config)
    tensors = c.model.state_dict() | dict(c.model.named_buffers())
    save_tensors(
        folder / "model.safetensors", {f"model.{name}": each for name, each in tensors.items()}, {"format": "pt"}
    )


def write_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    """Padding needs a token, and any will do: the mask hides it."""
    backend, ends = vocabulary.backend, vocabulary.end_ids
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    ids = {"eos_token": next(iter(ends), None), "pad_token": next(iter(ends), vocabulary.unknown_id)}
    ids |= {"bos_token": next(iter(vocabulary.start_ids), None), "mask_token": vocabulary.mask_id}
    config = {name: backend.id_to_token(token) for name, token in ids.items() if token is not None}
    config |= vocabulary.template_tokens | {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left"}
    config |= {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    _write_json(folder / "tokenizer_config.json", config)
    if vocabulary.chat_template:
        (folder / "chat_template.jinja").write_text(vocabulary.chat_template, encoding="utf-8")


def _write_generation(vocabulary: Vocabulary, lm: LanguageModel, folder: Path) -> None:
    ends, unknown = vocabulary.end_ids, vocabulary.unknown_id
    config: dict[str, Any] = {"eos_token_id": ends or None, "pad_token_id": next(iter(ends), unknown)}
    config |= {"suppress_tokens": [unknown]} if isinstance(lm.tokenizer, Characters) else {}  # it is no character
    _write_json(folder / "generation_config.json", config)
