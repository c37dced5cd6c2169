"""The model card: what an exported model is, what was measured of it, and how to run it. It is made to be shared."""

import os
from pathlib import Path

import yaml

from ..configs.reopening import LoadedRun
from ..console import counted
from ..language_model import LanguageModel
from ..pretrained import is_pretrained
from ..runs import Validation
from ..text.finding import as_list
from ..version import __version__


def _file_names(loaded: LoadedRun) -> str:
    """Without their folders, which are the user's own affair."""
    config = loaded.run.config
    keys = ["text"] if config.get("text") else ["source", "target"]
    locations = [each for key in keys for each in as_list(config.get(key) or [])]
    return ", ".join(Path(each).name for each in locations[:5]) + ", ..." * (len(locations) > 5)


def _usage(lm: LanguageModel, name: str, has_code: bool) -> str:
    task = "CausalLM" if lm.predictor.mask_id is None else "MaskedLM"
    trust = ", trust_remote_code=True" * has_code
    lines = [
        f"from transformers import AutoModelFor{task}, AutoTokenizer\n",
        f"tokenizer = AutoTokenizer.from_pretrained({name!r}{trust})",
        f"model = AutoModelFor{task}.from_pretrained({name!r}{trust})",
    ]
    if task == "MaskedLM":
        return "\n".join(
            [*lines, 'logits = model(**tokenizer("the " + tokenizer.mask_token, return_tensors="pt")).logits']
        )
    if lm.chat_format:
        lines.append('messages = [{"role": "user", "content": "Hello"}]')
        arguments = 'messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"'
        lines.append(f"inputs = tokenizer.apply_chat_template({arguments})")
    else:
        lines.append('inputs = tokenizer("the", return_tensors="pt")')
    return "\n".join([*lines, "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0]))"])


def model_card(loaded: LoadedRun, lm: LanguageModel, name: str) -> str:
    config, progress = loaded.run.config, loaded.progress
    model, base = config["model"], config["model"].removeprefix("hf:")
    task = "text-generation" if lm.predictor.mask_id is None else "fill-mask"
    header = {"library_name": "transformers", "pipeline_tag": task, "tags": ["labml-lm"]}
    is_on_hub = is_pretrained(model) and not os.path.exists(base) and not os.path.isabs(base)
    header |= {"base_model": base} if is_on_hub else {}
    rows = {
        "Base model": is_pretrained(model) and (base if is_on_hub else Path(base).name),
        "Architecture": not is_pretrained(model)
        and f"{model}, {counted(config['n_layers'], 'layer')} of width {config['d_model']}",
        "Parameters": f"{sum(p.numel() for p in loaded.c.model.parameters()):,}",
        "LoRA": config["lora_rank"] and f"Adapters of rank {config['lora_rank']}, merged into the weights",
        "Tokenizer": f"{Path(lm.tokenizer.name).name}, {len(lm.tokenizer):,} tokens",
        "Window in training": f"{config['seq_len']:,} tokens",
        "Data": _file_names(loaded),
        "Training": f"{progress['steps']:,} steps on {progress['tokens']:,} tokens, in {progress['seconds']:,.0f} s",
        "Validation": str(Validation(**progress["valid"])) if progress["valid"] else "Not measured at this step",
    }
    table = "".join(f"| {label} | {_as_text(value)} |\n" for label, value in rows.items() if isinstance(value, str))
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {_as_text(name)}\n\n"
        f"A language model that was trained with labml_lm {__version__}. Losses are in nats per token, on held-out "
        f"{'replies' if config['chat'] else 'text'}.\n\n| | |\n|---|---|\n{table}\n"
        f"```python\n{_usage(lm, name, has_code=model == 'transformer')}\n```\n"
    )


def _as_text(text: str) -> str:
    """So that Markdown makes nothing else of it."""
    return "".join("\\" + each if each in "\\`*<>[]|&" else each for each in " ".join(text.split()))
