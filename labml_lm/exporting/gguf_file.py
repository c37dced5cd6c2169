"""One GGUF file, in float32, for llama.cpp and the programs that are built on it."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..configs.reopening import LoadedRun
from ..errors import UserError, import_extra
from ..migrations import read_tokenizer
from ..pretrained import is_pretrained
from ..runs import Run
from ..storage import atomic, check_writable
from ..text.saved_tokenizers import restore_tokenizer
from . import gguf_vocabulary
from .hf_folder import own_code_problems
from .vocabulary import Vocabulary, backend_of

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2"}  # llama.cpp's, by transformers' model type
_NEEDS = "GGUF is for models of Llama's shape: model=llama, or hf:NAME of a Llama, Mistral or Qwen2."


def _shape_problems(config: dict[str, Any]) -> Iterator[str]:
    kind, rope = config.get("model_type"), config.get("rope_parameters") or {}
    if kind not in _ARCHITECTURES:
        yield f"This run's model is a {kind}. {_NEEDS}"
    rope_types = ("default",) if kind == "qwen2" else ("default", "linear", "llama3")
    differences = {
        "a sliding window": config.get("sliding_window") and config.get("use_sliding_window", True),
        f"RoPE scaling of the type {rope.get('rope_type')}": rope.get("rope_type", "default") not in rope_types,
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
    }
    yield from (
        f"This model has {what}, which the GGUF export does not cover." for what, has in differences.items() if has
    )


def problems(run: Run, out: Path) -> Iterator[str]:
    yield from own_code_problems(run)
    if is_pretrained(model := run.config.get("model")):
        yield from _shape_problems(json.loads((run.path / "huggingface/config.json").read_bytes()))
    elif model != "llama":
        yield f"llama.cpp has no model like our {model}. {_NEEDS}"
    try:
        gguf_vocabulary.kind_of(backend_of(restore_tokenizer(read_tokenizer(run.path))))
    except UserError as error:
        yield str(error)
    if os.path.lexists(out):
        yield f"{out} exists. Name a new file, such as model.gguf."
    check_writable(out)
    import_extra("gguf", "gguf")


def write(loaded: LoadedRun, out: Path) -> None:
    gguf, inner = import_extra("gguf", "gguf"), loaded.c.model.inner
    config, vocabulary = inner.config, Vocabulary.of(loaded.language_model())
    architecture, d_head = _ARCHITECTURES[config.model_type], inner.model.layers[0].self_attn.head_dim
    with atomic(out) as partial:
        file = gguf.GGUFWriter(partial, architecture)
        file.add_name(out.stem)
        file.add_file_type(gguf.LlamaFileType.ALL_F32)
        file.add_block_count(config.num_hidden_layers)
        file.add_context_length(config.max_position_embeddings)
        file.add_embedding_length(config.hidden_size)
        file.add_feed_forward_length(config.intermediate_size)
        file.add_head_count(config.num_attention_heads)
        file.add_head_count_kv(config.num_key_value_heads)
        file.add_layer_norm_rms_eps(config.rms_norm_eps)
        file.add_rope_freq_base(config.rope_parameters["rope_theta"])
        for add in (file.add_key_length, file.add_value_length, file.add_rope_dimension_count):
            add(d_head)
        gguf_vocabulary.add(file, vocabulary, config.vocab_size)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
        for name, tensor in inner.named_parameters():  # which has tied weights once, as llama.cpp wants them
            if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
                # RoPE turns channels i and i + d/2 together in transformers, and 2i and 2i + 1 in llama.cpp's Llama.
                tensor = tensor.unflatten(0, (-1, 2, d_head // 2)).transpose(1, 2).flatten(0, 2)
            file.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.detach().float().contiguous().numpy())
        if config.rope_parameters["rope_type"] != "default":  # by how much each of its frequencies is slowed
            usual = config.rope_parameters["rope_theta"] ** -(torch.arange(0, d_head, 2) / d_head)
            file.add_tensor("rope_freqs.weight", (usual / inner.model.rotary_emb.inv_freq).numpy())
        try:
            file.write_header_to_file()
            file.write_kv_data_to_file()
            file.write_tensors_to_file()
        finally:
            file.close()
