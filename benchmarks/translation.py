"""Multi30k, English to German, on the 2016 test set."""

from collections.abc import Iterator
from pathlib import Path

from decoding import ctranslate2
from harness import Bench, Row, fresh, shape_of, timed, train

import labml_lm

T5, PREFIX = "google-t5/t5-small", "translate English to German: "


def _files(bench: Bench, name: str) -> tuple[Path, Path]:
    return bench.data / f"multi30k/{name}.en", bench.data / f"multi30k/{name}.de"


def pretrained(bench: Bench) -> Iterator[Row]:
    """The peers get sorted batches too."""
    import sacrebleu
    import transformers

    sources, references = (path.read_text(encoding="utf-8").splitlines() for path in _files(bench, "test_2016_flickr"))
    ours = labml_lm.load(f"hf:{T5}", device="cpu").translate(sources, references, source_prefix=PREFIX)
    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
        transformers.AutoTokenizer.from_pretrained(T5),
    )
    sources, references = zip(
        *sorted(zip(sources, references, strict=True), key=lambda pair: len(tokenizer.tokenize(pair[0]))), strict=True
    )

    def by_transformers() -> list[str]:
        batches = (
            tokenizer([PREFIX + line for line in sources[i : i + 32]], padding=True, return_tensors="pt")
            for i in range(0, len(sources), 32)
        )
        return [
            text
            for batch in batches
            for text in tokenizer.batch_decode(
                model.generate(**batch, num_beams=4, max_new_tokens=100), skip_special_tokens=True
            )
        ]

    def by_ctranslate2() -> tuple[float, list[str]]:
        pieces = [[*tokenizer.tokenize(PREFIX + line), "</s>"] for line in sources]
        seconds, found = ctranslate2(T5, "Translator", 1, pieces, beam_size=4, max_batch_size=32)
        return seconds, [tokenizer.convert_tokens_to_string(hypotheses[0]) for hypotheses in found]

    peers = [
        f"{name} {sacrebleu.corpus_bleu(texts, [references]).score:.2f} in {seconds:.0f} s"
        for name, (seconds, texts) in (("transformers", timed(by_transformers)), ("CTranslate2", by_ctranslate2()))
    ]
    yield "BLEU of t5-small", f"**{ours.bleu:.2f}** in {ours.seconds:.0f} s", "; ".join(peers)


def datastore(bench: Bench) -> Iterator[Row]:
    lm, test = labml_lm.load(f"hf:{T5}", device="cpu"), _files(bench, "test_2016_flickr")
    sides = dict(
        zip(
            ("source", "target", "tune_source", "tune_target"),
            _files(bench, "train") + _files(bench, "val"),
            strict=True,
        )
    )
    report = lm.index(out=fresh("store"), source_prefix=PREFIX, **sides)
    before, after = lm.translate(*test, source_prefix=PREFIX), lm.translate(*test, datastore=report)
    details = (
        f"{before.bleu:.1f} to {after.bleu:.1f}; {report.entries:,} keys in {report.seconds:.0f} s; "
        f"translates in {after.seconds:.0f} s"
    )
    yield "t5-small's gain in BLEU from the training pairs", f"**{after.bleu - before.bleu:+.1f}** ({details})", ""


def from_scratch(bench: Bench) -> Iterator[Row]:
    sides = dict(
        zip(
            ("source", "target", "valid_source", "valid_target"),
            map(str, _files(bench, "train") + _files(bench, "val")),
            strict=True,
        )
    )
    run = train(sides, tokenizer="bpe", max_seconds=10 * bench.B)
    result = labml_lm.load(run, checkpoint="last", device="cpu").translate(*_files(bench, "test_2016_flickr"))
    yield (
        "BLEU of the built-in model with `bpe` and `auto` at 10B, one seed",
        f"**{result.bleu:.1f}** ({shape_of(run)})",
        "",
    )
