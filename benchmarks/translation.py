"""Multi30k, English to German, on the 2016 test set."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from decoding import apart, converted, ctranslate2_model
from harness import Bench, Row, fresh, shape_of, timed, train

import labml_lm

T5, PREFIX = "google-t5/t5-small", "translate English to German: "


def _files(bench: Bench, name: str) -> tuple[Path, Path]:
    return bench.data / f"multi30k/{name}.en", bench.data / f"multi30k/{name}.de"


def _sorted_lines(bench: Bench, tokenizer: Any) -> tuple[Any, ...]:
    lines = (path.read_text(encoding="utf-8").splitlines() for path in _files(bench, "test_2016_flickr"))
    return tuple(zip(*sorted(zip(*lines, strict=True), key=lambda pair: len(tokenizer.tokenize(pair[0]))), strict=True))


def _ours(files: tuple[Path, Path], keys: dict[str, Any]) -> str:
    result = labml_lm.load(f"hf:{T5}", device="cpu", **keys).translate(*files, source_prefix=PREFIX)
    return f"**{result.bleu:.2f}** in {result.seconds:.0f} s"


def _ctranslate2(pieces: list[list[str]], precision: str) -> tuple[float, Any]:
    model = ctranslate2_model("Translator", T5, precision)
    return timed(lambda: [each.hypotheses[0] for each in model.translate_batch(pieces, beam_size=4, max_batch_size=32)])


def pretrained(bench: Bench) -> Iterator[Row]:
    """The peer gets sorted batches too."""
    import sacrebleu
    import transformers

    tokenizer, files = transformers.AutoTokenizer.from_pretrained(T5), _files(bench, "test_2016_flickr")
    sources, references = _sorted_lines(bench, tokenizer)
    pieces = [[*tokenizer.tokenize(PREFIX + line), "</s>"] for line in sources]
    apart(converted, T5)
    for precision in ("float32", "int8"):
        ours = apart(_ours, files, {"precision": precision, "traced": True})
        seconds, found = apart(_ctranslate2, pieces, precision)
        bleu = sacrebleu.corpus_bleu(list(map(tokenizer.convert_tokens_to_string, found)), [references]).score
        yield f"BLEU of t5-small in {precision}", ours, f"CTranslate2 {bleu:.2f} in {seconds:.0f} s"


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
