"""Corpora: texts, files and pairs, and their training and validation parts."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..console import ProgressBar
from ..errors import UserError
from . import leaks, splits
from .columns import Columns
from .documents import row_documents, text_documents
from .files import BLOCK_SIZE, File, aligned_lines, explaining, read_blocks, unzipped
from .finding import Location, find_files
from .layouts import PAIRS, RUNNING_TEXT
from .reading import END, Passage, ReadOptions, Report, Tally
from .selection import readable
from .snapshot import Snapshot
from .spans import length
from .tables import read_table

AS_IT_IS = ReadOptions(file_format="text", document_separator="", shuffle_documents=False)


class Corpus(ABC):
    """Some spans of a snapshot. Nothing is read until its text is asked for, since its tokens may be in the cache."""

    name: str
    options: ReadOptions
    whole: Whole
    layout = RUNNING_TEXT

    @abstractmethod
    def identity(self) -> object:
        """A value for JSON that changes whenever the text does."""

    @abstractmethod
    def spans(self) -> np.ndarray: ...

    def size(self) -> int:
        return length(self.spans())

    def passages(self) -> Iterator[Passage]:
        """The text in the order of its files. If there are many documents, each ends with `END`."""
        return self.whole.snapshot.passages(self.spans())

    def location_of(self, number: int) -> str:
        """The file and the line of a pair or a chat."""
        passage = next(islice(self.passages(), number, None))
        return f"{passage.file}, line {passage.line}"

    def blocks(self) -> Iterator[str]:
        """The text as a model reads it, in blocks that are large enough to tokenize efficiently."""
        snapshot, is_shuffled = self.whole.snapshot, self.options.shuffle_documents and self.layout.is_divisible
        return snapshot.blocks(snapshot.shuffled(self.spans()) if is_shuffled else self.spans())

    def text(self) -> str:
        return "".join(self.blocks())

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number: that in its file if there is only one, and otherwise that in the whole text."""
        number, unfinished = 1, ""
        tally = self.whole.snapshot.tally
        for passage in self.passages():
            if (tally.text_files, tally.tables) == (1, 0):
                number = passage.line
            *lines, rest = passage.text.split("\n")
            if rest.endswith(END):  # it ends a line, unless a line end has just done so
                lines, rest = [*lines, rest[:-1]] if rest != END or (unfinished and not lines) else lines, ""
            for line in lines:
                yield number, unfinished + line
                number, unfinished = number + 1, ""
            unfinished += rest
        if unfinished:
            yield number, unfinished

    def digest(self) -> str:
        """A hash of the text itself, however it was saved."""
        digest = hashlib.sha256()
        for block in self.whole.snapshot.blocks(self.spans()):
            digest.update(block.encode("utf-8", "surrogatepass"))
        return digest.hexdigest()

    def report(self) -> dict[str, Any]:
        """How many files and documents there are, and what was left out."""
        snapshot = self.whole.snapshot
        return {
            "text_files": snapshot.tally.text_files,
            "tables": snapshot.tally.tables,
            "has_separator": snapshot.tally.has_separator,
            "documents": int(np.count_nonzero(np.diff(snapshot.document_at(self.spans()[:, 0]), prepend=-1))),
            "left_out": list(snapshot.tally.left_out.values()),
        }

    def share_in(self, train: Corpus) -> float:
        """How much of this text stands in another, word for word."""
        by_lines = leaks.share_of_lines(self.blocks(), train.blocks()) if self.layout.is_divisible else 0.0
        return max(self._share_of_stretches(train), by_lines)

    def _share_of_stretches(self, train: Corpus) -> float:
        return leaks.share_of_stretches(self.whole.snapshot, train.whole.snapshot, train.spans())


class Whole(Corpus):
    """A corpus that reads itself."""

    scratch: Path | None = None  # the folder for its snapshot, in place of the system's temporary one
    split_class: type[splits.Split] = splits.Split

    @abstractmethod
    def _read(self, tally: Tally) -> Iterator[Passage]:
        """The documents, each with its `END`."""

    @property
    def whole(self) -> Whole:  # type: ignore[override]
        return self

    @cached_property
    def snapshot(self) -> Snapshot:
        tally = Tally()
        return Snapshot(self._read(tally), tally, self.layout, self.scratch)

    def spans(self) -> np.ndarray:
        return self.snapshot.documents

    def unused_keys(self, options: ReadOptions, report: Report) -> Iterator[str]:
        """A problem for each option that was set, and that applied to nothing in the report."""
        return report.unused_keys(options)

    def split(self, is_strict: bool = True) -> tuple[Part, Part]:
        return Part(self, "train", is_strict), Part(self, "valid", is_strict)

    def held_out(self, is_strict: bool) -> splits.Split:
        known = vars(self).setdefault("_splits", {})
        if is_strict not in known:
            known[is_strict] = self.split_class(self.snapshot, self.name, is_strict)
        return known[is_strict]

    def release(self) -> None:
        """Give back the disk and the memory of the snapshot. It is made again if it is needed."""
        for name in ("snapshot", "_splits"):
            vars(self).pop(name, None)


class Part(Corpus):
    """The training or the validation part of a corpus."""

    def __init__(self, whole: Whole, side: str, is_strict: bool) -> None:
        self.whole, self.side, self.is_strict = whole, side, is_strict
        self.options, self.layout = whole.options, whole.layout
        self.name = f"the {'training' if side == 'train' else 'validation'} part of {whole.name}"

    def identity(self) -> object:
        return self.whole.identity(), self.side, self.is_strict

    def spans(self) -> np.ndarray:
        return getattr(self.whole.held_out(self.is_strict), self.side)

    def report(self) -> dict[str, Any]:
        if self.side == "train":
            return super().report()
        count = self.whole.held_out(self.is_strict).left_out_bytes
        repeats = [{"what": "bytes that would have been in both splits", "count": count, "first": None}]
        return super().report() | {"text_files": 0, "tables": 0, "left_out": repeats if count else []}

    def _share_of_stretches(self, train: Corpus) -> float:
        return self.whole.held_out(self.is_strict).repeated_share()


class Text(Whole):
    """A text that is in memory."""

    def __init__(self, text: str, name: str = "the text", options: ReadOptions = AS_IT_IS) -> None:
        self._text, self.name, self.options = text, name, options

    def _read(self, tally: Tally) -> Iterator[Passage]:
        tally.text_files += 1
        if self.options is AS_IT_IS:
            return iter([Passage(self.name, 1, self._text + END)] if self._text else [])
        blocks = (self._text[start : start + BLOCK_SIZE] for start in range(0, len(self._text), BLOCK_SIZE))
        return text_documents(blocks, self.name, self.options, tally)

    def identity(self) -> object:
        return xxhash.xxh3_128_hexdigest(self._text.encode("utf-8", "surrogatepass")), astuple(self.options)


def _digest_of(path: Path) -> str:
    with explaining(path), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _version_of(path: Path) -> tuple[int, int, int]:
    """What changes when a file is written to or replaced."""
    with explaining(path):
        status = path.stat()
    return status.st_size, status.st_ino, status.st_ctime_ns


class Files(Whole):
    """Each text file is a document, unless the options cut it into several, and so is each row of a table."""

    def __init__(self, location: Location, options: ReadOptions = ReadOptions()) -> None:  # noqa: B008 (frozen)
        self.paths, self.options = find_files(location), options
        self.name = str(next(iter(self.paths))) if len(self.paths) == 1 else _name_of(location)
        self.held_back: list[Path] = []

    def hold_back(self, others: Iterable[Files]) -> None:
        """Leave out the files of other splits, which a folder or a glob may match too."""
        theirs = {path.resolve() for other in others for path in other.paths}
        remaining = {path: is_named for path, is_named in self.paths.items() if path.resolve() not in theirs}
        if remaining:  # otherwise the user validates on the training text, which its repeated share shows
            self.paths, self.held_back = remaining, [path for path in self.paths if path not in remaining]

    @cached_property
    def _digests(self) -> dict[Path, str]:
        return {path: _digest_of(path) for path in self.paths}

    def identity(self) -> object:
        files = [(path.name, self.paths[path], digest) for path, digest in self._digests.items()]
        return files, [path.name for path in self.held_back], astuple(self.options)

    def _read(self, tally: Tally) -> Iterator[Passage]:
        for path in self.held_back:
            tally.leave_out("files that are named for validation or testing", path.name)
        versions, unshown = {path: _version_of(path) for path in self.paths}, 0
        with ProgressBar(f"Reading {self.name}", sum(size for size, _, _ in versions.values())) as progress:
            for passage in self._passages(tally):
                yield passage
                if (unshown := unshown + len(passage.text)) > BLOCK_SIZE:
                    progress.advance(unshown)
                    unshown = 0
        # The token cache goes by the identity, so that must be of the very bytes that were read.
        known, digests = vars(self).get("_digests"), {path: _digest_of(path) for path in self.paths}
        for path in self.paths:
            if _version_of(path) != versions[path] or (known and known[path] != digests[path]):
                raise UserError(f"{path} changed while it was in use. Nothing of it was kept: run this again.")
        self._digests = digests

    def _readable(
        self, columns: Columns, tally: Tally, stack: ExitStack, is_text_wanted: bool
    ) -> list[tuple[File, str]]:
        files: list[tuple[File, bool]] = []
        for path, is_named in self.paths.items():
            try:
                files += [(file, is_named and file is path) for file in stack.enter_context(unzipped(path))]
            except UserError:
                if is_named or len(self.paths) == 1:
                    raise
                tally.leave_out("archives that cannot be read", path.name)
        return readable(files, columns, self.options, tally, is_text_wanted)

    def _passages(self, tally: Tally) -> Iterator[Passage]:
        options, columns = self.options, Columns(text_column=self.options.text_column)
        with ExitStack() as stack:
            for file, file_format in self._readable(columns, tally, stack, is_text_wanted=True):
                name = str(file)
                if file_format == "text":
                    yield from text_documents(read_blocks(file, options.encoding), name, options, tally)
                    continue
                for line, (text,) in read_table(file, file_format, columns, options.encoding, tally):
                    if text:
                        yield from row_documents(text, name, line, options.document_separator, tally)
                    else:
                        tally.leave_out("rows without text", f"{file.name}, line {line}")


def _name_of(location: Location) -> str:
    return (", ".join(map(str, location)) if isinstance(location, list | tuple) else str(location))[:200]


class Pairs(Files):
    """Sources and targets, from two aligned files or from two columns of a table. Each side ends with `END`."""

    layout, split_class = PAIRS, splits.PairSplit

    def __init__(
        self,
        source: Location,
        target: Location,
        table: Location | None = None,
        options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
        prefix: str = "",
    ) -> None:
        super().__init__(table or source, options)
        self.prefix = prefix  # goes before each source
        self.columns = {"source": str(source), "target": str(target)} if table else None
        self.sides = [] if table else [list(self.paths), list(find_files(target))]
        if not table:
            self.paths |= dict.fromkeys(self.sides[1], True)
            self.name = f"{self.name} and {self.sides[1][0] if len(self.sides[1]) == 1 else _name_of(target)}"

    def identity(self) -> object:
        sides = [[self._digests[path] for path in side if path in self.paths] for side in self.sides]
        return "pairs", super().identity(), sides, self.columns, self.prefix

    def unused_keys(self, options: ReadOptions, report: Report) -> Iterator[str]:
        for name in ("text_column", "documents", "document_separator"):
            if getattr(options, name) not in (getattr(ReadOptions, name), ""):
                yield f"`{name}` does not apply to pairs, which `source` and `target` define."

    def _rows(self, tally: Tally) -> Iterator[tuple[object, object, Iterable[tuple[int, Sequence[str]]]]]:
        """The file of the sources, that of the targets, and their rows."""
        if self.columns:
            columns = Columns(**self.columns)
            with ExitStack() as stack:
                for file, file_format in self._readable(columns, tally, stack, is_text_wanted=False):
                    yield file, file, read_table(file, file_format, columns, self.options.encoding, tally)
            return
        sources, targets = ([path for path in side if path in self.paths] for side in self.sides)
        if len(sources) != len(targets):
            raise UserError(f"{self.name} hold different numbers of files, so they cannot be aligned.")
        for source, target in zip(sources, targets, strict=True):
            tally.text_files += 2
            yield source, target, enumerate(aligned_lines(source, target, self.options.encoding), 1)

    def _document(self, source: str, target: str) -> str:
        return source + END + target + END

    def _passages(self, tally: Tally) -> Iterator[Passage]:
        for source_file, target_file, rows in self._rows(tally):
            name = str(target_file)
            for line, cells in rows:
                source, target = (cell.strip() for cell in cells)
                if source and target:
                    yield Passage(name, line, self._document(self.prefix + source, target), is_row=True)
                elif source or target:
                    side, file = ("target", target_file) if source else ("source", source_file)
                    raise UserError(f"{file}, line {line}: the {side} is missing. Fill it in, or remove both sides.")
