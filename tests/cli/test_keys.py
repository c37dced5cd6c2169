"""A key that is accepted takes effect: every key, in every command."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from labml.configs import option
from support import TINY, as_arguments, german, sentences, story, write

import labml_lm
from labml_lm.configs.listing import describe_keys
from labml_lm.storage import read_tensors

# For each key, a value that is not its default. A new key must be listed here.
OTHER = {
    "text": "other.txt", "valid_text": "other.txt", "test_text": "other.txt", "encoding": "cp1252",
    "file_format": "text", "text_column": "body", "documents": "line", "document_separator": "cat",
    "shuffle_documents": "false", "strict_split": "false", "document_length": "0",
    "source": "other.txt", "target": "other.txt", "valid_source": "other.txt", "valid_target": "other.txt",
    "tokenizer": "byte", "vocab_size": "12", "min_count": "200", "n_tokens": "99", "preset": "small",
    "init_from": "latest", "objective": "diffusion", "model": "lstm", "d_model": "16", "n_layers": "3", "n_heads": "1",
    "ff_ratio": "1", "n_local_layers": "1", "ngram_rows": "8", "dropout": "0.5", "seq_len": "3", "batch_size": "2",
    "accumulation_steps": "2", "train_loader": "sequential_train_loader", "valid_loader": "sequential_valid_loader",
    "dataloader_shuffle_with_replacement": "true", "epochs": "0.05", "max_steps": "13", "max_seconds": "0.000001",
    "stop_after_steps": "4", "optimizer": "SGD", "decay_share": "0.1", "loss_func": "mine", "accuracy": "mine",
    "grad_norm_clip": "0.001", "seed": "1", "device": "cuda:7", "precision": "bfloat16", "compile": "true",
    "activation_checkpointing": "true", "parallel": "fsdp", "valid_every": "2", "inner_iterations": "20",
    "valid_tokens": "40", "log_every": "12", "prompt": "the", "prompt_separator": "|", "sample_length": "1",
    "samples": "mine", "callbacks": "mine", "writers": "tensorboard", "is_save_models": "false", "save_every": "1",
    "allow_code_change": "true", "feed_forward": "mine", "attention": "without_rope", "norm": "mine",
    "position_bias": "mine", "schedule": "cosine", "ngram_order": "2", "embedding_skip": "false", "pointer": "true",
    "sampled_softmax": "4", "chat": "true", "lora_rank": "2", "ngram_lookahead": "true", "mix_reach": "1",
    "match_model": "true",
    "mask_skew": "0.5", "reshuffle_after": "1",
    "device.use_cuda": "false", "device.cuda_device": "1",
    "optimizer.optimizer": "SGD", "optimizer.learning_rate": "0.5", "optimizer.weight_decay": "0.9",
    "optimizer.betas": "0.1,0.2", "optimizer.eps": "1", "optimizer.momentum": "0.1", "optimizer.amsgrad": "true",
    "optimizer.warmup": "50", "optimizer.d_model": "4", "optimizer.embedding_rate": "0.1", "optimizer.head_rate": "2",
    "optimizer.ngram_decay": "5", "optimizer.newton_schulz_steps": "1", "optimizer.ngram_rate": "1",
    "optimizer.embedding_decay": "1", "optimizer.head_decay": "1",
    "samples.enabled": "true", "samples.every_n_steps": "2", "samples.num_samples": "2", "samples.max_new_tokens": "3",
    "samples.temperature": "0", "samples.save_dir": "seen", "samples.filename_template": "{global_step}.json",
    "samples.steps": "2", "samples.num_restored": "1", "samples.restore_length": "4",
}  # fmt: skip
NEED_MORE = {"device.use_cuda", "device.cuda_device", "allow_code_change"}  # a GPU, or a model of one's own
# In training, these change how the same result is reached, or what happens beside it. Each has a test of its own.
SAME_RESULT = {
    "compile", "activation_checkpointing", "accumulation_steps", "valid_loader", "save_every", "log_every", "test_text",
    "writers", *NEED_MORE,
}  # fmt: skip
BASE = TINY | {"d_model": 8, "n_layers": 2, "seq_len": 8, "sample_length": 3, "text": "rows.jsonl", "max_steps": 10}
BASE |= {"valid_every": 100, "ngram_rows": 16}


def test_every_key_is_listed():
    assert {each.name for each in describe_keys(labml_lm.LMConfigs, None)} == OTHER.keys()


@pytest.fixture
def files():
    texts = [f"{sentence} é." for sentence in sentences(60)]
    texts[0] = story(12)  # too long to hold out whole
    write(
        "rows.jsonl",
        "".join(json.dumps({"text": text, "body": text[::-1]}, ensure_ascii=False) + "\n" for text in texts),
    )
    write("other.txt", story(12, seed=1))
    write("rows.tsv", "en\tde\n" + "".join(f"{line} é\t{german(line)}\n" for line in sentences(6)))


def without_times(value):
    if isinstance(value, dict):
        return {
            name: without_times(inner)
            for name, inner in value.items()
            if "second" not in name and name not in ("run", "path")
        }
    return value


def ignored_keys(outcome_with, names):
    """The keys that are neither refused by name nor change the outcome."""
    usual, ignored = outcome_with(), []
    assert usual.status == 0, usual.err
    for name in names:
        found = outcome_with(f"{name}={OTHER[name]}")
        assert found.status in (0, 2), found.err
        if found.status == 0 and without_times(found.json) == without_times(usual.json):
            ignored.append(name)
    return ignored


def test_every_key_counts_in_the_commands_that_load_a_run(cli, files, pair_run):
    run = labml_lm.train(BASE, max_steps=30)
    store = labml_lm.load(run).index(out="store", max_entries=200).path
    write("source.txt", "the old cat é sees a red dog\n")

    def index(*arguments):
        shutil.rmtree("new", ignore_errors=True)
        return cli("index", run.path, "--out", "new", "--max-entries", 99, "--json", *arguments)

    def translate(*keys):
        found = cli("translate", pair_run.path, "source.txt", "--beams", 1, "--format", "fairseq", *keys)
        found.json = found.out
        return found

    sampling = ["--prompt", "a", "--seed", 0, "--min-new-tokens", 4, "--max-new-tokens", 4]
    commands = {
        "generate": partial(cli, "generate", run.path, *sampling, "--json"),
        "evaluate": partial(cli, "evaluate", run.path, "--json"),
        "evaluate a table": partial(cli, "evaluate", run.path, "rows.jsonl", "--json"),
        "index": index,
        "index a table": partial(index, "rows.jsonl"),
        "neighbors": partial(cli, "neighbors", run.path, "--prompt", "the old", "--datastore", store, "--json"),
        "translate": translate,
    }
    ignored = {name: ignored_keys(command, OTHER.keys() - NEED_MORE) for name, command in commands.items()}
    assert ignored == {name: [] for name in commands} | {"translate": ["pointer"]}  # which that run has already


@pytest.mark.parametrize("command", ["train", "resume"])
def test_every_key_counts_in_training(cli, files, command):
    paused = labml_lm.train(BASE, stop_after_steps=2)

    def trained(*keys):
        if command == "resume":
            shutil.rmtree("copy", ignore_errors=True)
            found = cli("resume", shutil.copytree(paused.path, "copy"), "--json", *keys)
        else:
            found = cli("train", *as_arguments(BASE | dict(key.split("=") for key in keys)), "--json")
        if found.status == 0:  # what it printed counts too: its samples, and the keys that it says it has no use for
            shown = [line for line in found.err.split("\nrun ")[0].splitlines() if "%" not in line]
            folder = Path(found.json["run"])
            kept = [read_tensors(path)[1]["progress"]["steps"] for path in sorted(folder.glob("checkpoints/*"))]
            found.json |= {"shown": shown, "kept": kept, "has_samples": (folder / "samples").exists()}
        return found

    later = {"document_length"} if command == "resume" else {"reshuffle_after"}  # in a loaded model; in a second epoch
    assert ignored_keys(trained, OTHER.keys() - SAME_RESULT - later) == []


def test_a_file_is_read_as_the_runs_own_were_or_as_an_ordinary_one(files):
    texts = [f"{sentence} é" for sentence in sentences(30)]
    own = write("own.csv", "\n".join(["body", *texts]).encode("cp1252"))
    lm = labml_lm.load(labml_lm.train(BASE, text=own, text_column="body", encoding="cp1252"))
    ordinary = write("ordinary.csv", "\n".join(["text", *texts]))
    assert lm.evaluate(own).loss == lm.evaluate(ordinary).loss
    assert lm.evaluate(own).tokens == sum(len(text) + 1 for text in texts) - 1
    assert lm.evaluate(ordinary, encoding="cp1252").unknown_tokens == 60


def test_a_run_of_pairs_knows_its_columns(cli, files):
    run = labml_lm.train(BASE, text="rows.tsv", source="en", target="de", seq_len=99)
    expected = sum(len(german(line)) + 1 for line in sentences(6))
    assert cli("evaluate", run.path, "rows.tsv", "--json").json["tokens"] == expected
    assert cli("evaluate", run.path, "rows.tsv", "source=de", "target=en", "--json").json["tokens"] != expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": "other.txt", "text_column": "body"}, "no file is a table"),
        ({"text": "python_docs", "text_column": "body"}, "no file is a table"),
        ({"text": "other.txt", "test_text": "other.txt", "text_column": "body"}, "no file is a table"),
        ({"document_separator": "@@@"}, "does not hold"),
        ({"documents": "line"}, "documents=line is for plain text"),
        ({"text": "rows.tsv", "source": "en", "target": "de", "documents": "line"}, "does not apply to pairs"),
        ({"tokenizer": "byte", "vocab_size": 100}, "fixed vocabulary"),
    ],
)
def test_a_key_that_cannot_apply_to_the_text_is_refused(files, keys, message):
    with pytest.raises(labml_lm.UserError, match=message):
        labml_lm.train(BASE | keys)


def test_the_keys_that_a_run_was_trained_with_may_be_given_to_load(config):
    run = labml_lm.train(config, **{"optimizer.betas": (0.5, 0.9)})
    assert labml_lm.load(run, config | {"optimizer.betas": (0.5, 0.9)}).evaluate().tokens
    gone = labml_lm.train(config, text=write("a.txt", story(50)))
    Path("a.txt").rename("b.txt")
    assert labml_lm.load(gone, config | {"text": gone.config["text"]}).generate("a").text
    with pytest.raises(labml_lm.UserError, match="`max_steps` is a key of training"):
        labml_lm.load(run, max_steps=99)


def test_a_text_option_of_ones_own_may_read_the_keys_itself(files):
    class Own(labml_lm.LMConfigs):
        pass

    @option(Own.text)
    def rows(c):
        text = "".join(json.loads(line)[c.text_column] for line in Path("rows.jsonl").read_bytes().splitlines())
        return SimpleNamespace(train=text, valid=text[:99], itos=sorted(set(text)), tokenizer=list)

    assert labml_lm.train(BASE, configs=Own, text="rows", text_column="body").steps == 10
