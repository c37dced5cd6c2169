"""The commands that use a trained model."""

import dataclasses
import sys
import time
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import console
from ..decoding.settings import Generation, Translating
from ..errors import UserError, at_least, import_extra, located, one_of, refuse
from ..escaping import one_line
from ..retrieval.settings import Indexing, Mixing
from ..runs import PATH_KEYS, SAMPLING_KEYS, Run, find_run
from ..scoring.settings import Scoring
from .common import (
    Json,
    UserModule,
    input_lines,
    overrides_from,
    results_only,
    show,
    show_json,
    typed,
    user_class,
    with_flags,
)
from .loading import Loading, files_and_keys, load_model, reading_keys, show_result, usable_keys
from .training import RunArgument

Model = Annotated[
    str, typer.Argument(help="A run's folder, the start of its id, latest, or hf:NAME.", show_default=False)
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", show_default=False)]
FileAndOverrides = Annotated[list[str] | None, typer.Argument(metavar="FILE, KEY=VALUE", show_default=False)]
Encoding = Annotated[str, typer.Option(help="The input's encoding, if it has no byte-order mark.")]
Side = Annotated[str | None, typer.Option(help="Pairs: a file or, if FILE is a table, a column.", show_default=False)]
_PROMPTS_AT_ONCE = 256
_RUN_PATHS = [key for key in PATH_KEYS if key != "test_text"]  # they say where the corpus has moved to


@with_flags(Generation, Mixing, Loading)
def generate(
    settings: dict[str, Any],
    model: Model,
    arguments: Overrides = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="The text to go on from. Can be repeated.", show_default=False)
    ] = None,
    template: Annotated[str | None, typer.Option(help="A text in which [[N]] is a slot of N tokens to fill.")] = None,
    file: Annotated[
        Path | None, typer.Option("--input", "--file", help="Read a prompt from each line of this file.")
    ] = None,
    buffer_size: Annotated[int, typer.Option(help="Prompts to read before answering.")] = _PROMPTS_AT_ONCE,
    encoding: Encoding = "utf-8",
    as_json: Json = False,
) -> None:
    """Continue a prompt, or fill a template. With neither, read a prompt from each line of standard input.

    With --num-samples and no input, the samples start from nothing. Type \\n for a line end.
    """
    is_read = not prompt and template is None
    keys = usable_keys(arguments, settings, [*SAMPLING_KEYS, *["encoding"] * is_read], Generation)
    encoding = keys.pop("encoding", encoding)
    refuse(at_least(1, buffer_size=buffer_size))
    if sum(given is not None for given in (prompt or None, template, file)) > 1:
        raise UserError("Give one of --prompt, --template and --input.")
    lm = load_model(model, keys, settings, Generation, Mixing, is_fit=Run.can_generate)
    generator = lm.generator(**settings)  # opens any datastore, which counts as loading
    given = [typed(text) for text in prompt or ([] if template is None else [template])]
    is_typed = not given and file is None and sys.stdin.isatty()
    texts = iter(given or input_lines(file, encoding))
    if not given and file is None and "num_samples" in settings:  # with no input, they start from nothing
        first = [] if is_typed else list(islice(texts, 1))
        given, texts, is_typed = [] if first else [""], chain(first, texts) if first else iter([""]), False
    if (len(given) == 1 or is_typed) and not as_json and settings.get("num_samples", 1) == 1:
        for text in texts:
            try:
                lm.watch(text, template=text if template is not None else None, **settings)
            except UserError as error:
                if not is_typed:
                    raise
                console.say(f"Error: {error}")
        return
    found, seconds, count, n_cut = [], 0.0, 0, 0
    while batch := list(islice(texts, 1 if is_typed else buffer_size)):
        for number, text in enumerate([] if given else batch, count + 1):
            with located(f"{file or 'The input'}, line {number}"):
                generator.template(text, has_slots=False)
        start = time.perf_counter()
        results = (
            lm.fill(batch, **settings) if template is not None else lm.generate(batch, first_number=count, **settings)
        )
        seconds, count = seconds + time.perf_counter() - start, count + len(batch)
        samples = [sample for result in results for sample in (result if isinstance(result, list) else [result])]
        n_cut += sum(sample.finish_reason == "length" for sample in samples)
        if as_json:
            found += [sample.to_json() for sample in samples]
        elif given:  # an empty line sets samples apart, unless each is a line
            show(("\n\n" if any("\n" in str(sample) for sample in samples) else "\n").join(map(str, samples)))
        else:
            show("\n".join(one_line(str(sample)) for sample in samples))
    if n_cut and lm.document_length and template is None and not as_json:
        console.say(
            f"Cut short by --max-new-tokens {generator.settings.max_new_tokens}: {console.counted(n_cut, 'sample')}"
        )
    if as_json:
        show_result(lm, {"samples": found, "seconds": seconds})


@with_flags(Scoring, Mixing, Loading)
def evaluate(
    settings: dict[str, Any],
    model: Model,
    arguments: FileAndOverrides = None,
    split: Annotated[str | None, typer.Option(help="Of the run's corpus: train, valid (the default) or test.")] = None,
    source: Side = None,
    target: Side = None,
    dump_neighbors: Annotated[
        Path | None, typer.Option(help="Write each token's neighbours to this JSON Lines file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure the loss and the perplexity on a file, or on a split of the run's corpus."""
    files, overrides = files_and_keys(arguments)
    of_split = {"test": ["test_text"], "train": []}.get(split or "", ["valid_tokens"])
    keys = reading_keys(overrides, settings, Scoring, bool(files or source), [*_RUN_PATHS, *of_split])
    source, target = (keys.pop("source", source), keys.pop("target", target)) if files or source else (source, target)
    lm = load_model(model, keys, settings, Scoring, Mixing)
    result = lm.evaluate(
        files or None, split=split, source=source, target=target, dump_neighbors=dump_neighbors, **settings
    )
    if as_json:
        return show_result(lm, dataclasses.asdict(result))
    details = [f"{line['line']}\t{line['logprob']:.4f}\t{line['tokens']}" for line in result.lines or []]
    details += [f"{one_line(word)}\t{logprob:.4f}" for word, logprob in result.word_probs or []]
    details += map(str, result.word_stats or [])
    if not details:
        return show(result)
    show("\n".join(details))
    return console.say(str(result))


@with_flags(Indexing, Loading)
def index(
    settings: dict[str, Any],
    model: Model,
    out: Annotated[Path, typer.Option(help="The datastore's folder.", show_default=False)],
    arguments: FileAndOverrides = None,
    tune: Annotated[
        str | None, typer.Option(metavar="FILE", help="Held-out text to fit λ and the temperature on.")
    ] = None,
    source: Side = None,
    target: Side = None,
    tune_source: Side = None,
    tune_target: Side = None,
    as_json: Json = False,
) -> None:
    """Build a kNN datastore from a file or from pairs. By default, from the run's training split."""
    files, overrides = files_and_keys(arguments)
    keys = reading_keys(overrides, settings, Indexing, bool(files or source), _RUN_PATHS)
    source, target = (keys.pop("source", source), keys.pop("target", target)) if files or source else (source, target)
    lm = load_model(model, keys, settings, Indexing)
    pairs = {"source": source, "target": target, "tune_source": tune_source, "tune_target": tune_target}
    report = lm.index(files or None, out=out, tune=tune, **pairs, **settings)
    show_result(lm, report.to_json()) if as_json else show(report)


@with_flags(Mixing, Loading)
def neighbors(
    settings: dict[str, Any],
    model: Model,
    prompt: Annotated[str, typer.Option(help="A text or, for a model that translates, a source.", show_default=False)],
    arguments: Overrides = None,
    count: Annotated[int, typer.Option(help="How many neighbours to show.")] = 8,
    max_new_tokens: Annotated[
        int, typer.Option(help="Generate this many tokens, and show the neighbours of each.")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Show the stored contexts that lie nearest to a prompt, and what followed them."""
    if "datastore" not in settings:
        raise UserError("Name the datastore with --datastore DIR. `labml-lm index` builds one.")
    lm = load_model(model, usable_keys(arguments, settings, []), settings, Mixing)
    found = lm.neighbors(typed(prompt), count=count, max_new_tokens=max_new_tokens, **settings)
    show_result(lm, {"positions": [dataclasses.asdict(each) for each in found]}) if as_json else show(found)


@with_flags(Translating, Mixing, Loading)
def translate(
    settings: dict[str, Any],
    model: Model,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="SOURCE, KEY=VALUE", show_default=False)] = None,
    reference: Annotated[Path | None, typer.Option(help="Reference translations, to report BLEU and chrF.")] = None,
    layout: Annotated[str, typer.Option("--format", help="plain, or fairseq's S-, T-, H- and P- lines.")] = "plain",
    print_alignment: Annotated[
        bool, typer.Option("--print-alignment", help="Add A- lines: source-target pairs.")
    ] = False,
    print_step: Annotated[bool, typer.Option("--print-step", help="Add I- lines: a diffusion model's steps.")] = False,
    retain_iter_history: Annotated[
        bool, typer.Option("--retain-iter-history", help="Add E- lines: its text at each.")
    ] = False,
    replace_unk: Annotated[
        str | None,
        typer.Option(metavar="[DICTIONARY]", help="Replace <unk> with the aligned source word, or its entry."),
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print the score alone.")] = False,
    encoding: Encoding = "utf-8",
    as_json: Json = False,
) -> None:
    """Translate each line of a file, or of standard input."""
    files, overrides = files_and_keys(arguments)
    keys = usable_keys(overrides, settings, ["encoding"], Translating)
    encoding = keys.pop("encoding", encoding)
    has_extras = print_alignment or print_step or retain_iter_history
    refuse(
        [
            *one_of(["plain", "fairseq"], format=layout),
            "Give one SOURCE file." if len(files) > 1 else None,
            "--quiet prints the score, so it needs --reference." if quiet and not reference else None,
            "--bleu-tokenizer needs --reference." if "bleu_tokenizer" in settings and not reference else None,
        ]
    )
    if reference:
        import_extra("sacrebleu", "bleu")
    from ..scoring.bleu import Translations, bleu_metric
    from ..text.files import aligned_lines

    source = Path(files[0]) if files and files[0] != "-" else None
    lines: Any = aligned_lines(source or input_lines(None, encoding), reference, encoding)
    lines = list(lines) if source or reference else lines  # a file's faults are found before any work
    lm = load_model(model, keys, settings, Translating, Mixing, is_fit=Run.can_translate)
    settings |= {"buffer_size": 1} if source is None and sys.stdin.isatty() else {}
    unknown = False if replace_unk is None else replace_unk or True
    translator = lm.translator(alignment=print_alignment, history=retain_iter_history, replace_unk=unknown, **settings)
    metric = bleu_metric(lines, translator.settings) if reference else None
    start, found = time.perf_counter(), []
    for translation in translator(translator.checked(lines) if isinstance(lines, list) else lines):
        found.append(translation)
        if not (as_json or quiet):
            plain = [one_line(each.text) for each in translation.hypotheses]
            plain += [""] * (translator.settings.num_samples - len(plain))  # every line gets as many
            show("\n".join(translation.fairseq_lines(print_step) if layout == "fairseq" or has_extras else plain))
    result = Translations.of(found, time.perf_counter() - start, metric)
    if as_json:
        show_result(lm, result.to_json())
    elif result.bleu is not None:
        (show if quiet else console.say)(result.score_line())
    if not quiet or result.skipped or result.unknown_tokens:
        console.say(result.speed_line())


def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(help="A new or empty folder or, for gguf, a new file.", show_default=False)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="model=hf:FOLDER", show_default=False)] = None,
    layout: Annotated[
        str | None, typer.Option("--format", help="hf, gguf or onnx. By default hf, or gguf for a .gguf file.")
    ] = None,
    checkpoint: Annotated[str, typer.Option(help="best or last.")] = "best",
    user_module: UserModule = None,
    as_json: Json = False,
) -> None:
    """Write a run's model for transformers, or for llama.cpp."""
    keys = overrides_from(arguments or [])
    refuse(f"`{key}` would change nothing in an export." for key in keys if key != "model")
    from ..exporting.export import export as write

    with results_only():
        found = find_run(run, Run.can_export)
        configs = user_class(user_module, found.stored["code"]["class"])
        path = write(found, out, format=layout, configs=configs, checkpoint=checkpoint, **keys)
    show_json({"path": path, "run": found.run}) if as_json else show(path)


COMMANDS: list[Callable[..., None]] = [generate, evaluate, index, neighbors, translate, export]
