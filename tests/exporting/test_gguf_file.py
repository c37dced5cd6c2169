"""GGUF files are read by llama.cpp's own server, on loopback."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import tokenizers
import transformers as hf
from support import TINY, randomised, story
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

import labml_lm

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
TEXT = "the  old king's 12345 cats,\n\n\tsee: é語🙂 a red dog."
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@contextmanager
def served(run):
    """Gives a function that posts to the server."""
    labml_lm.export(run, "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"-m model.gguf --host 127.0.0.1 --port {port} --offline -t 1 -np 1 -ctk f32 -ctv f32 -fa off --jinja"
    server = subprocess.Popen(["llama-server", *flags.split()], stdin=subprocess.DEVNULL)

    def post(path, **content):
        deadline = time.monotonic() + 60
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
                connection.request("POST", path, json.dumps(content))
                if (response := connection.getresponse()).status != 503:  # or it is still loading
                    return json.load(response)
            time.sleep(0.02)
        pytest.fail("llama.cpp did not start")

    try:
        yield post
    finally:
        server.kill()
        server.wait()


def check_tokens_and_text(run, text=TEXT, allowed=None):
    """`allowed` are the only tokens to write: random weights would choose halves of characters."""
    lm = labml_lm.load(run)
    banned = [i for i in range(lm.predictor.n_tokens) if allowed and not allowed(lm.tokenizer.spelling(i))]
    expected = lm.generate("the old cat sees", temperature=0, max_new_tokens=12, banned_tokens=banned)
    with served(run) as post:
        assert post("/tokenize", content=text, add_special=True)["tokens"] == lm.document_start + lm.encode(text)
        settings = {"temperature": 0, "n_predict": 12, "logit_bias": [[i, False] for i in banned], "n_probs": 1}
        found = post("/completion", prompt="the old cat sees", return_tokens=True, **settings)
    assert (found["content"], found["tokens"]) == (expected.text, expected.tokens) and expected.text
    logprobs = [each["logprob"] for each in found["completion_probabilities"]]
    assert logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)


@pytest.mark.parametrize("keys", [{}, {"tokenizer": "byte", "documents": "line"}, {"tokenizer": "bpe"}])
def test_our_llama_gives_the_same_tokens_and_text(corpus, keys):
    run = labml_lm.train(TINY | keys, model="llama", text=corpus, max_steps=40, valid_every=99, n_layers=2)
    check_tokens_and_text(run, TEXT if keys else "the  old\n\nking.")


def test_a_chat_gives_the_same_reply(chats):
    run = labml_lm.train(TINY, model="llama", tokenizer="bpe", text=chats, seq_len=128, max_steps=60, valid_every=99)
    reply = labml_lm.load(run).chat("the old cat sees a red dog", system="a king", temperature=0)
    assert reply.finish_reason == "end"
    with served(run) as post:
        found = post("/v1/chat/completions", messages=reply.messages[:-1], temperature=0, max_tokens=99)
    assert found["choices"][0]["message"]["content"] == reply
    assert found["usage"]["prompt_tokens"] == len(labml_lm.load(run).chat_format.prompt(reply.messages[:-1]))


def test_lora_is_merged_in(lora_run):
    check_tokens_and_text(lora_run, allowed=lambda text: text.strip().isalpha() and text.isascii())


def tokenizer_of(kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind == "spaces"))
    special, alphabet = ["<unk>", "<s>", "</s>"], pre_tokenizers.ByteLevel.alphabet()
    if kind == "spaces":
        backend.pre_tokenizer, alphabet = pre_tokenizers.Metaspace(prepend_scheme="first"), ["0", ","]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    else:
        patterns = {"llama 3": LLAMA_3, "qwen": LLAMA_3.replace("{1,3}", "")}
        first = (
            pre_tokenizers.Split(Regex(patterns[kind]), "isolated") if kind in patterns else pre_tokenizers.Digits(True)
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [first, pre_tokenizers.ByteLevel(False, use_regex=kind == "digits")]
        )
        backend.decoder, backend.normalizer = decoders.ByteLevel(), normalizers.NFC()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*story(30).split("\n"), "12345 king's" if kind != "spaces" else ""], trainer)
    if kind == "spaces":
        state = json.loads(backend.to_str())
        state["model"]["vocab"] |= {f"<0x{byte:02X}>": len(state["model"]["vocab"]) + byte for byte in range(256)}
        backend = tokenizers.Tokenizer.from_str(json.dumps(state))
    if kind in ("spaces", "llama 3"):
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("llama", "digits", {"tie_word_embeddings": True, "attention_bias": True}),
        ("llama", "llama 3", {"rope_parameters": SCALED | {"rope_theta": 99.0, "original_max_position_embeddings": 8}}),
        ("mistral", "spaces", {"sliding_window": None, "head_dim": 16}),
        ("qwen2", "qwen", {}),
    ],
)
def test_each_family_gives_the_same_tokens_and_text(corpus, family, kind, settings):
    (tokenizer := tokenizer_of(kind)).save_pretrained("base")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "vocab_size": len(tokenizer), "eos_token_id": 2}
    model = randomised(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **sizes | settings)))
    for name, weight in model.named_parameters():
        weight.data += "norm" in name  # so that attention is sharp, and positions matter
    model.save_pretrained("base")
    run = labml_lm.train(model="hf:base", text=corpus, seq_len=32, max_steps=1, sample_length=0, valid_tokens=32)
    check_tokens_and_text(run, allowed=lambda text: text.strip().isalpha() and text.isascii())
