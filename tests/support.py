"""Texts, configs and references that several test files use."""

import io
import json
import os
import random
import subprocess
import sys
import zipfile
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import load_file

from labml_lm.text.corpus import Files
from labml_lm.text.reading import END, ReadOptions

ROOT = Path(__file__).parent.parent
INPUTS = ROOT / "tests/data/inputs"
FERRY = [f"On day {day} the ferry left late, and nobody minded." for day in range(1, 41)]  # what most of them hold
PICTURE = b"GIF89a\x01\x00\x01\x00\x80\xff\x00"
ENGLISH = {
    "the": "der", "a": "ein", "cat": "kater", "dog": "hund", "bird": "vogel", "king": "könig", "sees": "sieht",
    "likes": "mag", "finds": "findet", "red": "rot", "old": "alt", "small": "klein",
}  # fmt: skip
# With a system message by default. Its `generation` tags let transformers say which tokens are the assistant's.
CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<s>system\nthe old bird</s>\n{% endif %}{% for m in messages %}"
    "{{ '<s>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}{{ m.content + '</s>\n' }}"
    "{% endgeneration %}{% else %}{{ m.content + '</s>\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)
TINY = {
    "preset": "tiny",
    "d_model": 32,
    "ngram_rows": 256,
    "seq_len": 32,
    "batch_size": 8,
    "sample_length": 3,
    "device": "cpu",
}


def sentences(count, seed=0):
    rng = random.Random(seed)

    def phrase():
        return (
            f"{rng.choice(['the', 'a'])} {rng.choice(['red', 'old', 'small'])} "
            f"{rng.choice(['cat', 'dog', 'bird', 'king'])}"
        )

    return [f"{phrase()} {rng.choice(['sees', 'likes', 'finds'])} {phrase()}" for _ in range(count)]


def story(count=300, seed=0):
    return "".join(f"{sentence}.\n" for sentence in sentences(count, seed))


def german(sentence):
    return " ".join(ENGLISH[word] for word in sentence.split())


def chat(*contents, system=None):
    """Messages that are by turns the user's and the assistant's."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def translating_chats(count=60):
    """Of one or two turns, and some with a system message."""
    lines = iter(sentences(2 * count))
    turns = [[text for line in islice(lines, 1 + i % 2) for text in (line, german(line))] for i in range(count)]
    return [chat(*each, system=None if i % 5 else "a king") for i, each in enumerate(turns)]


def json_lines(chats):
    return "".join(json.dumps({"messages": messages}, ensure_ascii=False) + "\n" for messages in chats)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode() if isinstance(text, str) else text)
    return Path(path).absolute()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def documents(location, **options):
    """The documents of some files, in their order there."""
    return Files(location, ReadOptions(shuffle_documents=False, **options)).text().removesuffix(END).split(END)


def left_out(corpus):
    return {each["what"]: each["count"] for each in corpus.report()["left_out"]}


def weights(run, which="last"):
    tensors = load_file(Path(run) / "checkpoints" / f"{which}.safetensors")
    return {name: tensor for name, tensor in tensors.items() if name.startswith("model.")}


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=0)


def plain_log_probs(model, ids):
    """Log-probabilities after each token, from the model's plain forward pass: no cache, no padding, no batch."""
    with torch.no_grad():
        return model(torch.tensor(ids)[:, None])[0][:, 0].log_softmax(-1)


def plain_scores(model, ids):
    return plain_log_probs(model, ids[:-1])[range(len(ids) - 1), ids[1:]] if len(ids) > 1 else torch.zeros(0)


def randomised(model, seed=0):
    """The model with weights that all matter. Many start at zero."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.3
    return model.eval()


def command(*arguments):
    return [sys.executable, "-m", "labml_lm", *map(str, arguments)]


def run_process(arguments, environment=None, **more):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {})
    return subprocess.run(arguments, capture_output=True, encoding="utf-8", env=environment, timeout=200, **more)


def as_arguments(config):
    return [f"{key}={value}" for key, value in config.items()]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))
