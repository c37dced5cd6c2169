"""Fine-tuning a chat model beside TRL's `SFTTrainer`, and scoring continuations.

Each trainer has a process of its own. Both get the same batches in the same order, with the same optimizer.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness import Bench, Row, command, python

import labml_lm
from labml_lm.devices import CPU, has_fast_bfloat16
from labml_lm.text.messages import chats_in

MODEL, BATCH, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 8
RATES = {0: 5e-5, RANK: 5e-4}


def _instructions(bench: Bench, n_turns: int) -> list[list[dict[str, str]]]:
    """Chats of so many rows each."""
    rows = json.loads((bench.data / "instructions.json").read_bytes())
    turns = [
        [
            {"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()},
            {"role": "assistant", "content": row["output"]},
        ]
        for row in rows
    ]
    return [[each for turn in turns[i : i + n_turns] for each in turn] for i in range(0, len(turns), n_turns)]


def _saved(name: str, chats: list[Any]) -> str:
    Path(name).write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return name


def _our_order(keys: dict[str, Any]) -> list[Any]:
    """The chats in the order of our first epoch."""
    c = labml_lm.LMConfigs()
    for name in ("text", "valid_text", "model"):
        setattr(c, name, keys[name])
    chats = list(chats_in(c.text.train))
    return [chats[number] for batch in c.train_loader.batches(0) for number in batch]


def _race(bench: Bench, work: str, n_turns: int, n_steps: int, rank: int) -> Row:
    chats = _instructions(bench, n_turns)
    keys = {
        "text": _saved("chats.jsonl", chats[1:][: (len(chats) - 1) // BATCH * BATCH]),
        "valid_text": _saved("held_out.jsonl", chats[:1]),
    }
    keys |= {"model": f"hf:{MODEL}", "lora_rank": rank, "batch_size": BATCH, "max_steps": n_steps, "device": "cpu"}
    keys |= {"schedule": "constant", "optimizer.warmup": 0, "optimizer.learning_rate": RATES[rank]}
    keys |= {"valid_every": n_steps, "sample_length": 0, "log_every": 1}
    ours = command("train", *(f"{name}={value}" for name, value in keys.items()), "--json")
    theirs = python(__file__, _saved("ordered.jsonl", _our_order(keys)[: BATCH * n_steps]), rank)
    their_figures = json.loads(theirs.out.splitlines()[-1])
    losses = labml_lm.find_run(ours.json["run"]).metrics["loss.train"].values
    apart = [abs(a - b) for a, b in zip(losses, their_figures["losses"], strict=True)]
    speed, their_speed = (
        BATCH * n_steps / seconds for seconds in (ours.json["train_seconds"], their_figures["seconds"])
    )
    return (
        work,
        f"**{speed:.2f} examples/s**, {speed / their_speed:.2f} times TRL's; "
        f"**{ours.peak_gb:.2f} GB**, {ours.peak_gb / theirs.peak_gb:.0%} of its",
        f"{their_speed:.2f} in {theirs.peak_gb:.2f} GB; the losses are {apart[0]:.0e} apart at first, "
        f"and at most {max(apart):.0e}",
    )


def chats(bench: Bench) -> Iterator[Row]:
    yield _race(bench, "One turn, all weights", 1, 12, 0)
    yield _race(bench, f"One turn, LoRA of rank {RANK}", 1, 12, RANK)


def long_chats(bench: Bench) -> Iterator[Row]:
    yield _race(bench, "Six turns, all weights", 6, 4, 0)


def _trl(path: str, rank: int) -> None:
    import datasets
    import peft
    import transformers
    import trl

    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(MODEL), Path(path).read_text().splitlines()
    # TRL finds the assistant's turns by these tags, which this model's template lacks.
    whole = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    rest = "{{message['content'] + '<|im_end|>\n'}}"
    tagged = "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}{% generation %}"
    tagged += rest + "{% endgeneration %}{% else %}" + rest + "{% endif %}"
    tokenizer.chat_template = tokenizer.chat_template.replace(whole, tagged)
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    settings = trl.SFTConfig(
        "trl", use_cpu=True, bf16=has_fast_bfloat16(CPU), gradient_checkpointing=False, assistant_only_loss=True,
        per_device_train_batch_size=BATCH, num_train_epochs=1, train_sampling_strategy="sequential",
        learning_rate=RATES[rank], lr_scheduler_type="constant", weight_decay=0.01, adam_beta2=0.99,
        logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        settings,
        train_dataset=datasets.Dataset.from_list(list(map(json.loads, rows))),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear") if rank else None,
        callbacks=[Clock()],
    )
    trainer.train()
    losses = [float(each["loss"]) for each in trainer.state.log_history if "loss" in each]
    print(json.dumps({"seconds": marks[-1] - marks[0], "losses": losses}))


def lambada(bench: Bench) -> Iterator[Row]:
    rows = [json.loads(line) for line in (bench.data / "lambada.jsonl").read_bytes().splitlines()]
    lm = labml_lm.load("hf:openai-community/gpt2", device="cpu")
    contexts, words = [row["context"] for row in rows], [" " + row["continuation"] for row in rows]
    scores = lm.score(words, context=contexts)
    accuracy = sum(score.is_greedy for score in scores) / len(scores)
    perplexity = torch.tensor([-score.logprob for score in scores]).mean().exp()
    yield (
        f"GPT-2's accuracy on LAMBADA's {len(rows):,} last words",
        f"**{accuracy:.4f}**, at a perplexity of {perplexity:.2f}",
        "Published for lm-evaluation-harness: 0.326",
    )


if __name__ == "__main__":
    _trl(sys.argv[1], int(sys.argv[2]))
