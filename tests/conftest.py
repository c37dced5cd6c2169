import contextlib
import gc
import io
import json
import math
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import CHAT_TEMPLATE, TINY, german, json_lines, randomised, sentences, story, translating_chats, write

import labml_lm
from labml_lm import cli as commands
from labml_lm.tracing import choosing

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
choosing.LOADING_SECONDS = math.inf  # or a model that many tests share would be traced in the midst of one
torch.set_num_threads(1)  # the tests run side by side
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # many tests start Python anew
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}


def pytest_configure(config):
    if config.option.markexpr != "cuda":  # the other tests expect `device=auto` to be the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # all that has been imported, which each collection would else walk through


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA device, and `-m cuda`")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each test works in an empty project."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def corpus(shared):
    return write(shared / "story.txt", story())


@pytest.fixture
def config(corpus):
    return TINY | {"text": str(corpus), "max_steps": 12, "valid_every": 6}


def trained(folder, **keys):
    with contextlib.chdir(folder):
        return labml_lm.train(TINY | keys)


@pytest.fixture(scope="session")
def run(shared, corpus):
    return trained(shared, text=corpus, max_steps=80, n_layers=2, match_model=True)


@pytest.fixture(scope="session")
def lm(run):
    return labml_lm.load(run, device="cpu")


@pytest.fixture(scope="session")
def word_run(shared, corpus):
    return trained(shared, text=corpus, tokenizer="whitespace", max_steps=30)


@pytest.fixture(scope="session")
def diffusion_run(shared, corpus):
    return trained(shared, text=corpus, objective="diffusion", max_steps=80, match_model=True)


@pytest.fixture(scope="session")
def line_run(shared, corpus):
    return trained(shared, text=corpus, documents="line", max_steps=150, n_layers=2, seq_len=48)


@pytest.fixture(scope="session")
def bpe_run(shared, corpus):
    return trained(shared, text=corpus, tokenizer="bpe", max_steps=20)


@pytest.fixture(scope="session")
def pairs(shared):
    lines = sentences(600)
    return {
        "source": write(shared / "pairs.en", "\n".join(lines)),
        "target": write(shared / "pairs.de", "\n".join(map(german, lines))),
    }


@pytest.fixture(scope="session")
def pair_run(shared, pairs):
    return trained(shared, **pairs, tokenizer="whitespace", max_steps=250, n_layers=2, batch_size=16)


@pytest.fixture(scope="session")
def pretrained(shared):
    """Small random Hugging Face models in folders, by family. Their output layers are wider than the vocabulary."""
    import tokenizers
    import transformers as hf

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [story()], vocab_size=300, special_tokens=["<pad>", "</s>", "<s>", "<mask>"], show_progress=False
    )
    size, ids = backend.get_vocab_size() + 5, {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    models = {
        "gpt2": hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=size - 5, n_positions=64, n_embd=32, n_layer=2, n_head=2, **ids)
        ),
        "llama": hf.LlamaForCausalLM(
            hf.LlamaConfig(
                vocab_size=size - 5,
                hidden_size=32,
                intermediate_size=48,
                num_hidden_layers=2,
                num_attention_heads=4,
                num_key_value_heads=2,
                max_position_embeddings=64,
                **ids,
            )
        ),
        "padded": hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=size * 3, n_positions=64, n_embd=192, n_layer=1, n_head=2, **ids)
        ),
        "t5": hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=size - 5,
                d_model=32,
                d_kv=8,
                d_ff=48,
                num_layers=2,
                num_heads=4,
                decoder_start_token_id=0,
                **ids,
            )
        ),
        "bert": hf.DistilBertForMaskedLM(
            hf.DistilBertConfig(
                vocab_size=size, dim=32, n_layers=1, n_heads=2, hidden_dim=48, max_position_embeddings=64
            )
        ),
    }
    for family, model in models.items():
        own = tokenizers.Tokenizer.from_str(backend.to_str())
        if frame := {"t5": "$A </s>", "bert": "<s> $A </s>"}.get(family):
            own.post_processor = tokenizers.processors.TemplateProcessing(
                frame, special_tokens=[("</s>", 1), ("<s>", 2)]
            )
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=own, eos_token="</s>", pad_token="<pad>", mask_token="<mask>"
        )
        tokenizer.save_pretrained(shared / family)
        randomised(model).save_pretrained(shared / family)
    return {family: SimpleNamespace(name=f"hf:{shared / family}", model=model) for family, model in models.items()}


@pytest.fixture(scope="session")
def chat_model(shared, pretrained):
    """The small Llama, with a chat template and tied embeddings."""
    import transformers as hf

    source = pretrained["llama"].name.removeprefix("hf:")
    tokenizer = hf.AutoTokenizer.from_pretrained(source, chat_template=CHAT_TEMPLATE)
    config = hf.AutoConfig.from_pretrained(source, max_position_embeddings=256, tie_word_embeddings=True)
    model = randomised(hf.LlamaForCausalLM(config))
    for part in (tokenizer, model):
        part.save_pretrained(shared / "chat_model")
    return SimpleNamespace(name=f"hf:{shared / 'chat_model'}", model=model, tokenizer=tokenizer)


@pytest.fixture(scope="session")
def chats(shared):
    return write(shared / "chats.jsonl", json_lines(translating_chats()))


@pytest.fixture(scope="session")
def chat_run(shared, chats):
    return trained(shared, text=chats, seq_len=256, max_steps=60, valid_every=99)


@pytest.fixture(scope="session")
def lora_run(shared, chats, chat_model):
    keys = {"lora_rank": 2, "max_steps": 6, "valid_every": 99, "optimizer.learning_rate": 0.01, "sample_length": 2}
    with contextlib.chdir(shared):
        return labml_lm.train(keys, model=chat_model.name, text=chats, device="cpu")


@pytest.fixture
def graph_cache(shared, monkeypatch):
    """The graphs of this session alone. They are traced in this process, which saves starting another each time."""
    from labml_lm.tracing import graphs, tracer

    monkeypatch.setattr(graphs, "user_cache", lambda: shared / "cache")
    monkeypatch.setattr(graphs, "Worker", lambda _: SimpleNamespace(call=lambda _, job: tracer.trace(job), close=list))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `labml-lm` in this process, and gives its status and output."""

    def call(*arguments, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["labml-lm", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ending:
            commands.main()
        out, err = capsys.readouterr()
        is_json = "--json" in arguments and not ending.value.code
        return SimpleNamespace(
            status=ending.value.code or 0, out=out, err=err, json=json.loads(out) if is_json else None
        )

    return call
