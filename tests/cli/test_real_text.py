"""From people's files to a run's figures and samples."""

import math
import random
import shlex
import shutil
import signal
import threading

import pytest
from support import (
    INPUTS,
    PICTURE,
    ROOT,
    TINY,
    as_arguments,
    german,
    read_json,
    sentences,
    story,
    weights,
    write,
)

import labml_lm
from labml_lm.text.subwords import Subwords
from labml_lm.workers import interruptibly

QUICK = as_arguments(TINY | {"max_steps": 2, "seq_len": 16, "valid_every": 9})


def test_a_run_says_what_it_read_and_what_it_left_out(cli):
    write("texts/logo.gif", PICTURE), shutil.copy(INPUTS / "book.txt", "texts")
    found = cli("train", "text=texts", f"text={INPUTS / 'array.json'}", *QUICK, "--json")
    read = found.json["read"]
    assert (read["text_files"], read["tables"], read["documents"]) == (1, 1, {"train": 37, "valid": 5})
    assert "Read 2 files: 37 documents for train, 5 documents for valid" in found.err
    assert "Left out files that are not text: 1 (logo.gif)" in found.err
    assert "Left out characters outside Project Gutenberg's markers" in found.err
    assert f"{read['tokens']['train']:,} train tokens" in found.err
    again = cli("train", "text=texts", f"text={INPUTS / 'array.json'}", *QUICK, "--json")  # from the token cache
    assert again.json["read"] == read
    assert "Left out files that are not text: 1" in cli("evaluate", "latest", "texts").out


@pytest.mark.parametrize("form", ["aligned", "tables"])
def test_validation_pairs_are_never_trained_on(form):
    for name, count in (("train", 30), ("val", 7)):
        lines = sentences(count, seed=count)
        write(f"mk/{name}.en", "\n".join(lines)), write(f"mk/{name}.de", "\n".join(map(german, lines)))
        write(f"tsv/{name}.tsv", "\n".join(f"{line}\t{german(line)}" for line in lines))
    keys = {
        "aligned": {"source": "mk/*.en", "target": "mk/*.de", "valid_source": "mk/val.en", "valid_target": "mk/val.de"},
        "tables": {"text": "tsv", "valid_text": "tsv/val.tsv", "source": 1, "target": 2},
    }[form]
    run = labml_lm.train(TINY | keys, max_steps=1, seq_len=99)
    assert run.read["documents"] == {"train": 30, "valid": 7}
    assert run.read["left_out"][0]["what"] == "files that are named for validation or testing"


def test_several_aligned_files_may_be_named_one_by_one(cli):
    for name in "ab":
        write(f"{name}, 1.en", f"{name}\n{name}{name}\n"), write(f"{name}, 1.de", "x\ny\n")
    sides = [f"{key}={name}, 1.{suffix}" for key, suffix in (("source", "en"), ("target", "de")) for name in "ab"]
    assert sum(cli("train", *sides, *QUICK, "--json").json["read"]["documents"].values()) == 4


def test_the_repeated_share_stands_beside_the_loss(cli):
    write("train.txt", story(90)), write("valid.txt", story(30) + story(30, seed=1)), write("test.txt", story(20))
    found = cli("train", "text=train.txt", "valid_text=valid.txt", "test_text=test.txt", *QUICK, "--json")
    share = found.json["valid"]["repeated_share"]
    assert share == pytest.approx(0.5, abs=0.08)
    assert f"loss {found.json['valid']['loss']:.4f} ({share:.1%} of this text is repeated" in found.err
    assert cli("evaluate", "latest", "--json").json["repeated_share"] == share
    assert "100.0% of this text is repeated" in cli("evaluate", "latest", "--split", "test").out


def test_the_order_of_the_documents_does_not_change_a_run():
    lines = sorted(sentences(100))
    first, second = (
        labml_lm.train(TINY, text=write("a.txt", "\n".join(order)), documents="line", max_steps=3)
        for order in (lines, random.Random(0).sample(lines, 100))
    )
    assert first.valid == second.valid
    lm = labml_lm.load(first)
    assert lm.evaluate("a.txt").loss == lm.evaluate(text="\n".join(lines)).loss


def test_samples_are_whole_documents_and_say_why_they_ended(cli, line_run):
    lines = cli("generate", line_run.path, "--num-samples", 20, "--temperature", 0.3, "--seed", 0).out.splitlines()
    assert len(lines) == 20
    assert all(line.startswith(("the ", "a ")) and line.endswith(".") for line in lines)
    lm = labml_lm.load(line_run)
    start, ids = lm.tokenizer.end_id, lm.encode("the")
    whole = lm.generate("the", temperature=0)
    assert (whole.finish_reason, whole.tokens) == ("end", lm.generate([start, *ids], temperature=0).tokens)
    assert whole.token_logprobs == pytest.approx(
        lm.score([[start, *ids, *whole.tokens]], per_token=True)[0, 4:].tolist(), abs=1e-4
    )
    assert lm.generate("the", temperature=0, stop=".").finish_reason == "stop"
    assert lm.generate("the", temperature=0, max_new_tokens=len(whole.tokens)).finish_reason == "end"
    flags = ("--num-samples", 2, "--max-new-tokens", 3, "--temperature", 0.3, "--seed", 0, "--json")
    cut = cli("generate", line_run.path, *flags).json["samples"]
    assert [sample["finish_reason"] for sample in cut] == ["length"] * 2
    assert len(lm.generate("the", banned_tokens=[start]).tokens) == 8 * line_run.config["document_length"] > 200


def test_a_diffusion_models_sample_ends_with_its_document(corpus):
    lm = labml_lm.load(labml_lm.train(TINY, text=corpus, documents="line", objective="diffusion", max_steps=5))
    sample = lm.generate(seed=0)
    assert sample.finish_reason == "end" and sample.tokens.index(lm.tokenizer.end_id) == len(sample.tokens) - 1
    assert [*lm.stream(seed=0)][-1] == sample.text


def test_a_lines_score_can_include_its_end(cli, line_run, lm, bpe_run):
    line = sentences(1)[0] + "."
    for model, end in ((labml_lm.load(line_run), "\0"), (lm, "\n"), (labml_lm.load(bpe_run), "\n")):
        ids = [model.tokenizer.start_id, *model.encode(line), *model.tokenizer.encode(end).tolist()]
        expected = model.score([ids], per_token=True).sum().item()
        assert model.score(line, start_token=True, end_token=True).logprob == pytest.approx(expected, abs=1e-3)
    write("lines.txt", f"{line}\n\n{line[:9]}\n")
    whole, _, cut = cli(
        "evaluate", line_run.path, "lines.txt", "--per-line", "--start-token", "--end-token", "--json"
    ).json["lines"]
    assert (whole["tokens"], cut["line"]) == (len(line) + 1, 3)
    assert whole["loss"] < cut["loss"]


def test_lines_keep_their_numbers_in_the_file(lm):
    found = lm.evaluate(INPUTS / "stories.txt", per_line=True).lines
    assert [line["line"] for line in found] == [number for number in range(1, 121) if number % 3]


def test_a_text_of_one_token_has_no_score(bpe_run):
    lm = labml_lm.load(bpe_run)
    score = lm.score("the")
    assert score.tokens == 0 and all(map(math.isnan, (score.logprob, score.loss, score.perplexity)))
    assert "start_token" in str(score)
    assert lm.score("the", start_token=True).logprob < 0


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"seed": 0, "temperature": 3}, {"beams": 2}])
def test_a_prompts_last_space_joins_the_first_new_token(bpe_run, settings):
    lm, settings = labml_lm.load(bpe_run), settings | {"max_new_tokens": 3}
    sample, other = lm.generate(["the old ", "a"], **settings)
    assert lm.decode(sample.tokens) == " " + sample.text
    assert str(sample) == lm.decode(lm.encode("the old") + sample.tokens)
    assert "".join(lm.stream("the old ", **settings)) == sample.text
    assert lm.generate("", cache=lm.prefill("the old "), **settings).text == sample.text
    assert (
        lm.generate("cat", cache=lm.prefill("the old "), **settings).text == lm.generate("the old cat", **settings).text
    )
    filled = lm.fill("the old [[1]] sees [[2]].", **settings)
    assert filled.text == lm.decode(filled.tokens) and filled.text.startswith("the old ") and " sees " in filled.text
    assert len(filled.tokens) == len(lm.encode("the old sees.")) + 3
    if "seed" not in settings:
        assert sample.tokens == lm.generate("the old", **settings).tokens
        assert other.tokens == lm.generate("a", **settings).tokens


def test_a_line_end_can_be_typed(cli, run):
    [sample] = cli(
        "generate", run.path, "--prompt", r"cat.\n", "--stop", r"\n", "--temperature", 0.5, "--seed", 0, "--json"
    ).json["samples"]
    assert (sample["prompt"], sample["finish_reason"]) == ("cat.\n", "stop")
    assert r"'\\'" in cli("generate", run.path, "--prompt", r"\\n").err  # a backslash, which this model lacks


def test_an_unknown_character_on_stdin_is_located(cli, run):
    found = cli("generate", run.path, "--max-new-tokens", 1, stdin="the\n" * 300 + "the ж\n")
    assert found.status == 2 and "line 301" in found.err and "'ж'" in found.err


def test_translate_keeps_the_lines_and_counts_unknown_tokens(cli, pair_run):
    found = cli("translate", pair_run.path, INPUTS / "stray.en", "--beams", 1, "--max-len-b", 1)
    assert len(found.out.splitlines()) == 40
    assert "unknown tokens in the source: 80, from line 1 on" in found.err
    assert labml_lm.load(pair_run).translate(["the old cat", "the ж cat"]).unknown_tokens == 1


@pytest.mark.parametrize(("sentence", "tokenizer"), [("渡船今天又晚点了", "zh"), ("ふねはきょうもおくれた", "char")])
def test_bleu_suits_the_script(cli, sentence, tokenizer):
    source, target = write("a.en", "\n".join("abcdefghijkl")), write("a.zh", f"{sentence}\n" * 12)
    run = labml_lm.train(TINY, source=source, target=target, max_steps=30)
    found = cli("translate", run.path, source, "--reference", target, "--json").json
    assert found["bleu"] == pytest.approx(100) and f"tok:{tokenizer}" in found["signature"]
    assert (
        cli("translate", run.path, source, "--reference", target, "--bleu-tokenizer", "13a", "--json").json["bleu"] == 0
    )
    assert "Did you mean" in cli("translate", run.path, source, "--reference", target, "--bleu-tokenizer", "chars").err


def test_validation_of_a_large_vocabulary_is_cut_to_what_the_run_can_afford(monkeypatch):
    monkeypatch.setattr("labml_lm.configs.budget._CHEAP_FLOPS", {"seconds": 1e8, "steps": 1e8})
    text = write("a.txt", "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x5200), k=100_000))))
    run = labml_lm.train(TINY, text=text, max_steps=2)
    assert run.valid.is_capped and run.valid.tokens == run.config["valid_tokens"] == 2048
    assert labml_lm.load(run, checkpoint="last").evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)
    assert not labml_lm.train(TINY, text=text, max_steps=2, valid_tokens=10**6).valid.is_capped
    assert not labml_lm.train(TINY, text=text, max_steps=300, stop_after_steps=1).valid.is_capped
    monkeypatch.setattr("labml_lm.configs.budget._SHORTEST_SECONDS", 0)
    assert labml_lm.train(TINY, text=text, max_seconds=1e-4).valid.is_capped


def test_bpe_cuts_a_genome_into_short_words_to_learn_from():
    genome = "".join(random.Random(0).choices("ACGT", k=500)) * 100
    tokenizer = Subwords().fit([genome], 2000)
    assert 8 < max(map(len, tokenizer.itos)) <= 32  # uncut, its tokens would grow to the 500 that repeat
    assert tokenizer.decode(tokenizer.encode(genome).tolist()) == genome


def test_a_long_call_into_a_library_can_be_interrupted():
    is_over = threading.Event()

    def deaf():
        signal.raise_signal(signal.SIGINT)
        is_over.wait(30)

    with pytest.raises(KeyboardInterrupt):
        interruptibly(deaf)
    is_over.set()


def test_an_old_run_whose_text_was_misread_gives_the_command_that_goes_on_from_it(cli):
    shutil.copytree(ROOT / "tests/data/format_1/run", "old")
    write("story.txt", f"*** START OF THE PROJECT GUTENBERG EBOOK A ***\n{story(30)}")
    refused = cli("resume", "old")
    assert refused.status == 2 and "older version" in refused.err
    found = cli(*shlex.split(refused.err.splitlines()[-1])[1:], "--json")
    assert found.json["valid"]["loss"] < read_json(ROOT / "tests/data/format_1/expected.json")["valid_loss"]


@pytest.mark.parametrize("kind", ["run", "bpe_run", "diffusion_run", "fine_tuned"])
def test_init_from_takes_the_weights_the_shape_and_the_tokenizer(request, kind, pretrained, corpus):
    if kind == "fine_tuned":
        first = labml_lm.train(model=pretrained["gpt2"].name, text=corpus, seq_len=16, max_steps=1, device="cpu")
    else:
        first = request.getfixturevalue(kind)
    first = labml_lm.find_run(shutil.copytree(first.path, "first"))
    keys = {"text": write("a.txt", story(50, seed=3)), "optimizer.learning_rate": 0, "max_steps": 2, "device": "cpu"}
    second = labml_lm.train(keys, init_from=first, stop_after_steps=1)
    best = weights(first, "best")
    assert read_json(second.path / "tokenizer.json") == read_json(first.path / "tokenizer.json")
    with pytest.raises(labml_lm.UserError, match="keeps the shape"):
        labml_lm.train(keys, init_from=first, d_model=96)
    shutil.rmtree("first")
    assert all(tensor.equal(best[name]) for name, tensor in weights(labml_lm.resume(second)).items())
    assert labml_lm.load(second).generate("the", max_new_tokens=2).tokens
