import math
import re

import pytest
import sacrebleu
import torch
import transformers
from support import ENGLISH, german, sentences, write

import labml_lm
from labml_lm import UserError

LINES = sentences(12, seed=5)


@pytest.fixture(scope="module")
def translator(pair_run):
    return labml_lm.load(pair_run, checkpoint="last", device="cpu")


def test_it_learns_to_translate_and_scores_the_targets_alone(translator, pair_run):
    references = [german(line) for line in LINES]
    result = translator.translate(LINES, references, max_tokens=20)
    assert result.bleu == pytest.approx(sacrebleu.corpus_bleu(result.hypotheses, [references]).score)
    assert result.bleu > 80
    assert result.hypotheses == [translator.translate(line).text for line in LINES]
    evaluation = translator.evaluate()
    assert (evaluation.loss, evaluation.tokens) == (pytest.approx(pair_run.valid.loss, abs=1e-5), pair_run.valid.tokens)
    assert evaluation.tokens % 8 == 0  # seven words and the end


def test_lines_stay_aligned_across_empty_lines_buffers_and_shards(translator, pair_run, cli):
    lines = [LINES[0], "", "a dog", "  ", *LINES[1:4]]
    expected = [translator.translate(line).text if line.strip() else "" for line in lines]
    assert (
        cli("translate", pair_run.path, "--buffer-size", 2, stdin="\r\n".join(lines)).out.split("\n")[:-1] == expected
    )
    shards = [translator.translate(lines, num_shards=2, shard_id=i) for i in range(2)]
    assert [item.text for item in sorted([*shards[0], *shards[1]], key=lambda item: item.id)] == expected


def test_a_long_source_is_named_or_skipped(translator):
    lines = [LINES[0], "the " * 40]
    with pytest.raises(UserError, match="Line 2 of the source has 40 tokens"):
        translator.translate(lines)
    result = translator.translate(lines, skip_long=True)
    assert (result.skipped, result.hypotheses[1]) == (1, "")
    with pytest.raises(UserError, match="reference ends before line 2"):
        translator.translate(LINES, ["one"])


def test_a_long_pair_is_named_before_training(config):
    with pytest.raises(UserError, match=r"t, line 2 takes 44 tokens"):
        labml_lm.train(
            config,
            text=None,
            source=write("s", "a\nb\n"),
            target=write("t", "x\n" + "y" * 41),
            valid_source="s",
            valid_target="t",
        )


def test_lengths_prefixes_and_n_best(translator):
    assert len(translator.translate(LINES[0], max_len_a=0.5, max_len_b=1).text.split()) == 4
    forced = translator.translate(LINES[:2], ["vogel vogel vogel", "mag"], prefix_size=2)
    assert [text.split()[:n] for text, n in zip(forced.hypotheses, (2, 1), strict=True)] == [
        ["vogel", "vogel"],
        ["mag"],
    ]
    best = translator.translate(LINES[0], num_samples=3).hypotheses
    assert len({tuple(each.tokens) for each in best}) == 3
    assert best[0].score >= best[1].score >= best[2].score


def test_fairseq_lines(pair_run, cli):
    source, reference = write("s", f"{LINES[0]}\na\tdog\n"), write("r", f"{german(LINES[0])}\nein\thund\n")
    out = cli(
        "translate", pair_run.path, source, "--reference", reference, "--format", "fairseq", "--print-alignment"
    ).out
    rows = {line.split("\t")[0]: line.split("\t")[1:] for line in out.splitlines()}
    assert list(rows) == [f"{kind}-{i}" for i in range(2) for kind in "STHPA"]
    assert (rows["S-1"], rows["T-1"], len(rows["H-1"])) == ([r"a\tdog"], [r"ein\thund"], 2)
    scores = [float(score) for score in rows["P-0"][0].split()]
    assert float(rows["H-0"][0]) == pytest.approx(sum(scores) / len(scores), abs=1e-3)
    assert float(rows["H-0"][0]) == pytest.approx(
        labml_lm.load(pair_run).translate(LINES[0]).hypotheses[0].score / math.log(2), abs=1e-4
    )
    assert re.fullmatch(" ".join(f"[0-6]-{i}" for i in range(7)), rows["A-0"][0])
    assert re.fullmatch(
        r"BLEU [\d.]+  chrF [\d.]+  nrefs:1.*\n",
        cli("translate", pair_run.path, source, "--reference", reference, "--quiet").out,
    )


def test_unknown_words_are_replaced_from_the_aligned_source(translator, pair_run, cli):
    source, forced = "the old yak sees a red dog", {"reference": "der alt <unk>", "prefix_size": 3}
    plain = translator.translate(source, alignment=True, **forced).hypotheses[0]
    word = source.split()[plain.alignment[2][0]]
    assert translator.translate(source, replace_unk=True, **forced).text == plain.text.replace("<unk>", word)
    assert translator.translate(
        source, replace_unk=write("d", f"\n{word}\tJak\n"), **forced
    ).text == plain.text.replace("<unk>", "Jak")
    flags = ["--reference", write("r", forced["reference"]), "--prefix-size", 3, "--replace-unk", "--remove-bpe"]
    assert cli("translate", pair_run.path, write("s", source), *flags).out.split()[2] == word


def test_an_encoder_decoder_model_equals_transformers(pretrained):
    lm, model = labml_lm.load(pretrained["t5"].name, device="cpu"), pretrained["t5"].model
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained(pretrained["t5"].name[3:]), ["a dog", *LINES[:2]]
    calls = []
    with lm.predictor.plain.inner.get_encoder().register_forward_hook(lambda *_: calls.append(1)):
        found = lm.translate(lines, source_prefix="say: ", max_len_a=0, max_len_b=7, beams=3)
    assert len(calls) == 1
    for line, item in zip(lines, found, strict=True):
        ids = tokenizer("say: " + line, return_tensors="pt").input_ids
        assert item.hypotheses[0].tokens == model.generate(ids, num_beams=3, max_new_tokens=7)[0, 1:].tolist()
    ids, labels = (tokenizer(text, return_tensors="pt").input_ids for text in ("a dog", "ein hund"))
    with torch.no_grad():
        assert lm.evaluate(source=write("s", "a dog"), target=write("t", "ein hund")).loss == pytest.approx(
            model(ids, labels=labels).loss.item(), abs=1e-4
        )
    assert lm.translate("a dog", alignment=True).hypotheses[0].alignment
    with pytest.raises(UserError, match="translate"):
        lm.generate("a")


def test_a_datastore_of_pairs_teaches_a_random_model(pretrained):
    lm = labml_lm.load(pretrained["t5"].name, device="cpu")
    sides = {"source": write("s", "\n".join(LINES)), "target": write("t", "\n".join(map(german, LINES)))}
    store = lm.index(out="store", **sides, dtype="float32")
    assert (
        lm.evaluate(source=write("s2", LINES[4]), target=write("t2", german(LINES[4])), datastore=store).in_datastore
        == 1
    )
    assert lm.translate(LINES[:3], datastore=store, k=1, knn_lambda=1, max_len_b=40).hypotheses == [
        german(line) for line in LINES[:3]
    ]
    nearest = lm.neighbors(LINES[2], datastore=store, k=1, knn_lambda=1)[1].neighbors[0]
    assert (nearest.line, nearest.before.partition(" → ")[0]) == (3, LINES[2])


def test_a_diffusion_model_translates_from_a_table(config, cli):
    table = write("pairs.tsv", "en\tde\n" + "".join(f"{word}\t{other}\n" for word, other in ENGLISH.items()))
    keys = {
        "text": table,
        "valid_text": table,
        "source": "en",
        "target": "de",
        "tokenizer": "whitespace",
        "min_count": 1,
    }
    run = labml_lm.train(config | keys, objective="diffusion", max_steps=150, batch_size=12)
    lm = labml_lm.load(run, checkpoint="last")
    assert lm.translate(list(ENGLISH)).hypotheses == list(ENGLISH.values())
    assert lm.evaluate().loss == pytest.approx(run.valid.loss, abs=0.02)
    lines = cli(
        "translate",
        run.path,
        "--steps",
        3,
        "--print-step",
        "--retain-iter-history",
        "--checkpoint",
        "last",
        stdin="cat\n",
    ).out.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["S-0", "H-0", "P-0", "I-0", "E-0_0", "E-0_1", "E-0_2"]
    assert (lines[3], lines[-1]) == ("I-0\t3", "E-0_2\tkater")


def test_settings_are_parsed_before_they_choose_the_defaults(pair_run, lm):
    translator = labml_lm.load(pair_run).translator
    assert [
        translator(**each).settings.beams for each in ({"temperature": "0"}, {"num_samples": "6"}, {"temperature": 1})
    ] == [4, 6, 1]
    given = {
        "max_new_tokens": float("inf"),
        "stop": ".",
        "no_repeat_ngram": False,
        "length_penalty": None,
        "top_k": "1",
    }
    assert lm.generate("the", **given).text == lm.generate("the", temperature=0).text.partition(".")[0]
    with pytest.raises(labml_lm.UserError, match="temperature must be a number, not 'hot'"):
        lm.generate("the", temperature="hot")
