"""Reading the files of a run that an earlier version stored, so that it keeps the meaning that it had."""

import json
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from .pretrained import is_pretrained
from .storage import damaged, read_json

# Keys that format 1 lacks, each with the value that gives what its runs did.
_FORMAT_1_KEYS = {
    "file_format": "auto",
    "documents": "file",
    "document_separator": "",
    "shuffle_documents": False,
    "strict_split": False,
    "document_length": 0,
    "init_from": None,
    "allow_code_change": False,
    "feed_forward": "gelu",
    "attention": "multi_head",
    "norm": "layer_norm",
    "position_bias": "none",
    "schedule": "linear",
    "ngram_order": 4,
    "ngram_lookahead": False,
    "mix_reach": 2,
    "mask_skew": 0.0,
    "embedding_skip": False,
    "match_model": False,
    "pointer": False,
    "sampled_softmax": 0,
    "reshuffle_after": 1,
    "chat": False,
    "lora_rank": 0,
}
_FORMAT_1_MUON_KEYS = {"optimizer.ngram_rate": None, "optimizer.embedding_decay": 0.0, "optimizer.head_decay": 0.0}


def todays_weight_name(name: str) -> str:
    """In format 1, a block of the transformer held its feed-forward layer's matrices itself."""
    return re.sub(r"(blocks\.\d+)\.(up|down)\.", r"\1.feed_forward.\2.", name)


def _labml_start(config: Path) -> float:
    """When a run of format 1 last started, by labml's record. Without that, its file's time must do."""
    with suppress(OSError, ValueError):
        record = (config.parent / "run.yaml").read_text(errors="replace")
        moment = " ".join(re.findall(r"^trial_(?:date|time): '?([\d:-]+)", record, re.MULTILINE))
        return datetime.fromisoformat(moment).timestamp()
    return config.stat().st_mtime


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """A run's config.json. `read` is None where the version that made the run kept no record of its files."""

    def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
        config = _FORMAT_1_KEYS | stored.get("config", {})
        config = _FORMAT_1_MUON_KEYS | config if config.get("optimizer.optimizer") == "Muon" else config
        return stored | {"config": config, "read": None, "made_with": [], "started_at": _labml_start(folder / name)}

    stored = read_json(folder / name, upgrades={1: from_format_1})
    if missing := {"config", "given", "code", "checksums", "read", "made_with", "started_at"} - stored.keys():
        raise damaged(folder / name, f"it lacks {min(missing)!r}")
    return stored


def read_tokenizer(folder: Path) -> dict[str, Any]:
    def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
        """Only a causal Hugging Face model got its BOS token. Its chat template was in its own folder alone."""
        config, template = read_config(folder)["config"], folder / "huggingface" / "chat_template.jinja"
        if template.exists():
            settings = json.loads(template.with_name("tokenizer_config.json").read_bytes())
            tokens = {
                name: text for name, text in settings.items() if name.endswith("_token") and isinstance(text, str)
            }
            state = state | {"chat_template": {"source": template.read_text(encoding="utf-8"), "tokens": tokens}}
        return state | {"adds_bos": is_pretrained(config.get("model")) and config["objective"] != "diffusion"}

    return read_json(folder / "tokenizer.json", upgrades={1: from_format_1})
