"""A corpus is a stream of text, and so are its training and validation parts. None is ever held whole."""

import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .files import BLOCK_SIZE, TABLE_SUFFIXES, Location, aligned_lines, find_files, kind, read_blocks, read_table

END = "\0"  # ends a document, and each side of a pair. No text holds it, and every tokenizer has a token for it.
VALID_SHARE = 0.1
MAX_VALID_PAIRS = 2000
_WORD_END = re.compile(r"(?<=\w)(?<!<br)[ \n]|(?<=\0)", re.IGNORECASE)


class Piece(NamedTuple):
    file: str
    line: int  # on which the text starts
    text: str


def cut_between_words(blocks: Iterable[str], size: int) -> Iterator[str]:
    """The same text in parts of about `size` characters, cut where no tokenizer would join the two sides."""
    rest = ""
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) - start > size and (cut := _WORD_END.search(rest, start + size)):
            yield rest[start : cut.start()]
            start = cut.start()
        rest = rest[start:]
        if len(rest) > 4 * BLOCK_SIZE:  # a text without spaces, such as a genome
            yield rest
            rest = ""
    if rest:
        yield rest


class Corpus(ABC):
    name: str
    is_pairs = False

    @abstractmethod
    def pieces(self) -> Iterator[Piece]:
        """The text in order. If there are many documents, each ends with `END`."""

    @abstractmethod
    def identity(self) -> object:
        """A value whose `repr` changes whenever the text does."""

    @abstractmethod
    def size(self) -> float:
        """Roughly how many characters there are, for progress bars."""

    def blocks(self) -> Iterator[str]:
        """The text in blocks that are large enough to tokenize efficiently."""
        gathered, length = [], 0
        for piece in self.pieces():
            gathered.append(piece.text)
            length += len(piece.text)
            if length >= BLOCK_SIZE // 2:
                yield "".join(gathered)
                gathered, length = [], 0
        if length:
            yield "".join(gathered)

    def text(self) -> str:
        return "".join(self.blocks())

    def digest(self) -> str:
        """A hash of the text itself, however it was saved."""
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block.encode())
        return digest.hexdigest()

    @staticmethod
    def has_lines(file: str) -> bool:
        """Whether the line ends in a piece are those of its file. A table's row has one number."""
        return kind(Path(file)) not in TABLE_SUFFIXES

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The numbers of characters and of `END` marks."""
        counts = [(len(block), block.count(END)) for block in self.blocks()]
        return sum(length for length, _ in counts), sum(ends for _, ends in counts)

    def split(self) -> tuple["Corpus", "Corpus"]:
        return Part(self, is_valid=False), Part(self, is_valid=True)


def _numbered(file: str, blocks: Iterable[str]) -> Iterator[Piece]:
    line = 1
    for text in cut_between_words(blocks, BLOCK_SIZE // 2):
        yield Piece(file, line, text)
        line += text.count("\n")


class Text(Corpus):
    """A text that is in memory."""

    def __init__(self, text: str, name: str = "the text") -> None:
        self._text, self.name = text, name

    def pieces(self) -> Iterator[Piece]:
        return _numbered(self.name, [self._text])

    def identity(self) -> object:
        return hashlib.sha256(self._text.encode("utf-8", "surrogatepass")).hexdigest()

    def size(self) -> float:
        return len(self._text)


class Files(Corpus):
    """Each text file is a document, and so is each row of a table."""

    def __init__(self, location: Location, encoding: str = "utf-8", column: str = "text") -> None:
        self.paths, self.encoding, self.column = find_files(location), encoding, column
        self.name = str(self.paths[0]) if len(self.paths) == 1 else str(location)[:200]

    def without(self, others: Iterable[Corpus | None]) -> "Files":
        """Leave out the files of other splits, which a folder or a glob may match too."""
        theirs = {path.resolve() for other in others if isinstance(other, Files) for path in other.paths}
        self.paths = [path for path in self.paths if path.resolve() not in theirs] or self.paths
        return self

    def _documents(self) -> Iterator[Iterator[Piece]]:
        for path in self.paths:
            if kind(path) in TABLE_SUFFIXES:
                rows = read_table(path, {"text_column": self.column}, self.encoding)
                yield from (iter([Piece(str(path), line, text)]) for line, (text,) in rows if text)
            elif first := next(pieces := _numbered(str(path), read_blocks(path, self.encoding)), None):
                yield chain([first], pieces)

    def pieces(self) -> Iterator[Piece]:
        documents = self._documents()
        first_two = list(islice(documents, 2))
        for document in chain(first_two, documents):
            for piece in document:
                yield piece
            if len(first_two) > 1:
                yield Piece(piece.file, piece.line, END)

    @cached_property
    def _digests(self) -> list[tuple[str, bool, str]]:
        digests = []
        for path in self.paths:
            try:
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}.") from None
            digests.append((digest, path.suffix.lower() == ".gz", kind(path) if kind(path) in TABLE_SUFFIXES else ""))
        return digests

    def identity(self) -> object:
        return self._digests, self.encoding, self.column

    def size(self) -> float:
        return sum(path.stat().st_size * (3 if path.suffix.lower() == ".gz" else 1) for path in self.paths)


class Pairs(Corpus):
    """Sources and targets, from two aligned files or from two columns of a table. Each side ends with `END`."""

    is_pairs = True

    def __init__(
        self, source: str, target: str, table: Location | None = None, encoding: str = "utf-8", prefix: str = ""
    ) -> None:
        self.prefix = prefix  # goes before each source
        self.columns = {"source": str(source), "target": str(target)} if table else None
        self.sides = [Files(location, encoding) for location in ([table] if table else [source, target])]
        self.name, self.encoding = " and ".join(side.name for side in self.sides), encoding
        if table and (odd := [path for path in self.sides[0].paths if kind(path) not in TABLE_SUFFIXES]):
            raise UserError(
                f"With `text` set, `source` and `target` name its columns, but {odd[0]} is no table "
                f"({', '.join(sorted(TABLE_SUFFIXES))}). For two aligned files, leave `text` out."
            )
        if len({len(side.paths) for side in self.sides}) > 1:
            raise UserError(f"{self.name} hold different numbers of files, so they cannot be aligned.")

    def pieces(self) -> Iterator[Piece]:
        for paths in zip(*(side.paths for side in self.sides), strict=True):
            rows: Iterable[tuple[int, Sequence[str]]] = enumerate(aligned_lines(paths[0], paths[-1], self.encoding), 1)
            if self.columns:
                rows = read_table(paths[0], self.columns, self.encoding)
            for line, cells in rows:
                source, target = (cell.strip() for cell in cells)
                if source and target:
                    yield Piece(str(paths[-1]), line, self.prefix + source + END + target + END)
                elif source or target:
                    side, path = ("target", paths[-1]) if source else ("source", paths[0])
                    raise UserError(f"{path}, line {line}: the {side} is missing. Fill it in, or remove both sides.")

    def identity(self) -> object:
        return "pairs", [side.identity() for side in self.sides], self.columns, self.prefix

    def size(self) -> float:
        return sum(side.size() for side in self.sides)


class Part(Corpus):
    """The training or the validation part of a corpus.

    One text gives its last tenth for validation. Many documents give about a tenth of themselves, whole. They are
    picked by their content, so a document that stands in the corpus twice cannot be on both sides.
    """

    def __init__(self, whole: Corpus, is_valid: bool) -> None:
        self.whole, self.is_valid, self.is_pairs = whole, is_valid, whole.is_pairs
        self.name = f"the {'validation' if is_valid else 'training'} part of {whole.name}"

    def identity(self) -> object:
        return self.whole.identity(), self.is_valid

    def size(self) -> float:
        return self.whole.size() * (VALID_SHARE if self.is_valid else 1 - VALID_SHARE)

    def pieces(self) -> Iterator[Piece]:
        return self._documents() if self.whole.extent[1] else self._stretch()

    def _stretch(self) -> Iterator[Piece]:
        before_cut = int(self.whole.extent[0] * (1 - VALID_SHARE))
        for file, line, text in self.whole.pieces():
            head, tail = text[:before_cut], text[before_cut:]
            before_cut -= len(head)
            if self.is_valid and tail:
                yield Piece(file, line + head.count("\n"), tail)
            elif not self.is_valid and head:
                yield Piece(file, line, head)

    def _marked(self) -> Iterator[tuple[int, Piece]]:
        """Each piece with a hash of the start of its document, or of its pair's source."""
        mark = None
        for piece in self.whole.pieces():
            if mark is None:
                mark = zlib.crc32(piece.text.partition(END)[0].encode())
            yield mark, piece
            if piece.text.endswith(END):
                mark = None

    @cached_property
    def _valid_marks(self) -> Container[int]:
        n_documents = self.whole.extent[1] // (2 if self.is_pairs else 1)
        share = min(VALID_SHARE, MAX_VALID_PAIRS / n_documents) if self.is_pairs else VALID_SHARE
        if n_documents > 10_000:
            return range(int(share * 2**32))
        sizes: Counter[int] = Counter()  # among few documents, chance might give validation none, or the largest
        for mark, piece in self._marked():
            sizes[mark] += len(piece.text)
        if len(sizes) == 1:
            raise UserError(f"All the documents of {self.whole.name} are alike, so none is left to validate on.")
        chosen, room = set(), share * sizes.total()
        for mark in sorted(sizes):
            if sizes[mark] < 2 * room:  # taking it comes nearer to the share than leaving it
                chosen.add(mark)
                room -= sizes[mark]
        return chosen or {min(sizes, key=sizes.__getitem__)}

    def _documents(self) -> Iterator[Piece]:
        return (piece for mark, piece in self._marked() if (mark in self._valid_marks) == self.is_valid)
