"""The commands that use a trained model."""

import dataclasses
import sys
import time
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import console
from ..decoding.settings import Generation, Settings, Translating, setting
from ..errors import UserError, at_least, import_extra, one_of, refuse
from ..retrieval.settings import Indexing, Mixing
from ..runs import find_run
from ..scoring.settings import Scoring
from .common import (
    Json,
    UserModule,
    input_lines,
    is_setting,
    overrides_from,
    results_only,
    show,
    show_json,
    typed,
    user_class,
    with_flags,
)
from .training import RunArgument

if TYPE_CHECKING:
    from ..language_model import LanguageModel

Model = Annotated[
    str, typer.Argument(help="A run's folder, the start of its id, latest, or hf:NAME.", show_default=False)
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", show_default=False)]
FileAndOverrides = Annotated[list[str] | None, typer.Argument(metavar="FILE, KEY=VALUE", show_default=False)]
Encoding = Annotated[str, typer.Option(help="The input's encoding, if it has no byte-order mark.")]
Side = Annotated[str | None, typer.Option(help="Pairs: a file or, if FILE is a table, a column.", show_default=False)]
_PROMPTS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loading(Settings):
    checkpoint: str = setting("best", "A run's best or last weights.")
    ensemble: Sequence[str] = setting((), "Another model to average with.")
    device: str | None = setting(None, "auto, cpu, cuda:N or mps.")
    precision: str | None = setting(None, "float32, the default, or bfloat16.")
    user_module: str | None = setting(None, "FILE.py[:CLASS], where your own config class or options are.")


def _load(model: str, arguments: list[str] | None, settings: dict[str, Any], *checked: Any) -> "LanguageModel":
    """Takes the flags of loading out of the settings, and refuses bad ones of the others before the model loads."""
    own = Loading.taken_from(settings)
    for cls in checked:
        cls.taken_from(({"beams": 1} if cls is Translating else {}) | settings)
    overrides = {key: value for key in ("device", "precision") if (value := getattr(own, key))}
    overrides |= overrides_from(arguments or [])
    wanted = None if model.startswith("hf:") else find_run(model).stored["code"]["class"]
    from ..loading import load

    with results_only():
        configs = user_class(own.user_module, wanted)
        return load([model, *own.ensemble], overrides, configs=configs, checkpoint=own.checkpoint)


def _files(arguments: list[str] | None) -> tuple[list[str], list[str]]:
    """The arguments that are files, and those that are KEY=VALUE."""
    from ..text.files import find_files

    files = [each for each in arguments or [] if not is_setting(each)]
    find_files([file for file in files if file != "-"])
    return files, [each for each in arguments or [] if is_setting(each)]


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
    """Continue a prompt, or fill a template. With neither, read a prompt from each line of standard input."""
    flags = {"prompt", *(field.name for field in dataclasses.fields(Generation))} - {"batch_size"}
    refuse(
        f"Write --{key.replace('_', '-')} VALUE here: KEY=VALUE sets the run's own keys."
        for key in overrides_from(arguments or [])
        if key in flags
    )
    refuse(at_least(1, buffer_size=buffer_size))
    if sum(given is not None for given in (prompt or None, template, file)) > 1:
        raise UserError("Give one of --prompt, --template and --input.")
    lm = _load(model, arguments, settings, Generation, Mixing)
    lm.generator(**settings)  # opens any datastore, which counts as loading
    given = [typed(text) for text in prompt or ([] if template is None else [template])]
    texts, is_typed = iter(given or input_lines(file, encoding)), not given and file is None and sys.stdin.isatty()
    if (len(given) == 1 or is_typed) and not as_json and settings.get("num_samples", 1) == 1:
        for text in texts:
            try:
                lm.watch(text, template=text if template is not None else None, **settings)
            except UserError as error:
                if not is_typed:
                    raise
                console.say(f"Error: {error}")
        return
    found, seconds, count = [], 0.0, 0
    while batch := list(islice(texts, 1 if is_typed else buffer_size)):
        start = time.perf_counter()
        results = (
            lm.fill(batch, **settings) if template is not None else lm.generate(batch, first_number=count, **settings)
        )
        seconds, count = seconds + time.perf_counter() - start, count + len(batch)
        for sample in (sample for result in results for sample in (result if isinstance(result, list) else [result])):
            found.append(sample.to_json()) if as_json else show(
                f"{sample}\n" if given else console.one_line(str(sample))
            )
    if as_json:
        show_json({"samples": found, "seconds": seconds})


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
    files, overrides = _files(arguments)
    lm = _load(model, overrides, settings, Scoring, Mixing)
    result = lm.evaluate(
        files or None, split=split, source=source, target=target, dump_neighbors=dump_neighbors, **settings
    )
    if as_json:
        return show_json(dataclasses.asdict(result))
    details = [f"{line['line']}\t{line['logprob']:.4f}\t{line['tokens']}" for line in result.lines or []]
    details += [f"{console.one_line(word)}\t{logprob:.4f}" for word, logprob in result.word_probs or []]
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
    files, overrides = _files(arguments)
    lm = _load(model, overrides, settings, Indexing)
    pairs = {"source": source, "target": target, "tune_source": tune_source, "tune_target": tune_target}
    report = lm.index(files or None, out=out, tune=tune, **pairs, **settings)
    show_json(report.to_json()) if as_json else show(report)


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
    lm = _load(model, arguments, settings, Mixing)
    found = lm.neighbors(typed(prompt), count=count, max_new_tokens=max_new_tokens, **settings)
    show_json({"positions": [dataclasses.asdict(each) for each in found]}) if as_json else show(found)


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
    files, overrides = _files(arguments)
    has_extras = print_alignment or print_step or retain_iter_history
    refuse(
        [
            *one_of(["plain", "fairseq"], format=layout),
            "Give one SOURCE file." if len(files) > 1 else None,
            "--quiet prints the score, so it needs --reference." if quiet and not reference else None,
        ]
    )
    if reference:
        import_extra("sacrebleu", "bleu")
    from ..scoring.bleu import Translations
    from ..text.files import aligned_lines

    source = Path(files[0]) if files and files[0] != "-" else None
    lines: Any = aligned_lines(source or input_lines(None, encoding), reference, encoding)
    lines = list(lines) if source or reference else lines  # a file's faults are found before any work
    lm = _load(model, overrides, settings, Translating, Mixing)
    settings |= {"buffer_size": 1} if source is None and sys.stdin.isatty() else {}
    unknown = False if replace_unk is None else replace_unk or True
    translator = lm.translator(alignment=print_alignment, history=retain_iter_history, replace_unk=unknown, **settings)
    start, found = time.perf_counter(), []
    for translation in translator(translator.checked(lines) if isinstance(lines, list) else lines):
        found.append(translation)
        if not (as_json or quiet):
            plain = [console.one_line(each.text) for each in translation.hypotheses]
            plain += [""] * (translator.settings.num_samples - len(plain))  # every line gets as many
            show("\n".join(translation.fairseq_lines(print_step) if layout == "fairseq" or has_extras else plain))
    result = Translations.of(found, time.perf_counter() - start, translator.settings.tokenized_bleu)
    if as_json:
        show_json(result.to_json())
    elif result.bleu is not None:
        (show if quiet else console.say)(result.score_line())
    if not quiet or result.skipped:
        console.say(result.speed_line())


def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(help="A new or empty folder.", show_default=False)],
    checkpoint: Annotated[str, typer.Option(help="best or last.")] = "best",
    user_module: UserModule = None,
) -> None:
    """Write a run that fine-tuned a Hugging Face model, so that transformers loads it."""
    from .. import loading

    with results_only():
        configs = user_class(user_module, find_run(run).stored["code"]["class"])
        folder = loading.export(run, out, configs=configs, checkpoint=checkpoint)
    show(folder)


COMMANDS: list[Callable[..., None]] = [generate, evaluate, index, neighbors, translate, export]
