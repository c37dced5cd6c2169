"""From a file to its text: unpacked, decoded, and with one kind of line end."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest
from pathlib import Path, PurePosixPath
from typing import IO, Any

import webencodings

from ..errors import UserError
from .finding import CLUTTER

BLOCK_SIZE = 1 << 20
MAX_LINE_LENGTH = 1 << 28
_FIRST_LINE_FEED_WITHIN = 1 << 24  # characters. A file with none that far is taken to end its lines with CR.
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd, ".zstd": zstd}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, NotImplementedError)
_EXPORT_IT = "Save it as plain text or as CSV."
_SIGNATURES = {  # how files that people take for text begin
    rb"\x1f\x8b": "compressed with gzip. Add .gz to its name, or unpack it.",
    rb"BZh\d1AY&SY": "compressed with bzip2. Add .bz2 to its name.",
    rb"\xfd7zXZ": "compressed with xz. Add .xz to its name.",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Add .zst to its name.",
    rb"PAR1\x15": "a Parquet file. Set file_format=parquet.",
    rb"PK\x03\x04": "a zip archive, or a Word, Excel or EPUB document. Give an archive the suffix .zip. "
    "Save a document as plain text or as CSV.",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar {0,2}\x00": "an archive. Unpack it, and name its folder.",
    rb"\x89PNG|\xff\xd8\xff": "a picture, which is a binary file.",
    rb"%PDF-\d": f"a PDF document. {_EXPORT_IT}",
    rb"\xd0\xcf\x11\xe0": f"a Word or Excel document. {_EXPORT_IT}",
}

File = Path | zipfile.Path


class NotText(UserError):
    """A picture, a program, an archive or the like."""


@contextmanager
def explaining(file: object) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def unzipped(path: Path) -> Iterator[list[File]]:
    """The files in a zip archive, which is read like a folder. Any other file stands for itself."""
    if path.suffix.lower() != ".zip":
        yield [path]
        return
    with explaining(path):
        archive = zipfile.ZipFile(path)
    with archive:
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise UserError(f"{path} needs a password. Unpack it, and name its folder.")
        names = sorted(member.filename for member in archive.infolist() if not member.is_dir())
        yield [
            zipfile.Path(archive, name) for name in names if not any(map(CLUTTER.fullmatch, PurePosixPath(name).parts))
        ]


def suffix_of(file: File) -> str:
    """The suffix that says what a file holds, whether or not it is compressed."""
    name = Path(file.name.lower())
    return (name.with_suffix("") if name.suffix in _DECOMPRESSORS else name).suffix


@contextmanager
def opened(file: File) -> Iterator[IO[bytes]]:
    """A file's bytes, decompressed."""
    with explaining(file), ExitStack() as stack:
        if isinstance(file, Path) and len(inside := stack.enter_context(unzipped(file))) != 1:
            raise UserError(f"{file} holds {len(inside)} files, and one is needed here. Unpack it.")
        file = inside[0] if isinstance(file, Path) else file
        stream = stack.enter_context(file.open("rb"))
        decompressor = _DECOMPRESSORS.get(Path(file.name.lower()).suffix)
        yield stack.enter_context(decompressor.open(stream)) if decompressor else stream


def encoding_problem(encoding: str) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        return f"encoding {encoding!r} is not one of Python's text codecs, such as utf-8, cp1252 or utf-16."
    return None


def decode(chunks: Iterable[bytes], name: object, encoding: str = "utf-8") -> Iterator[str]:
    """Bytes as blocks of text, without a byte-order mark and with "\\n" for every line end."""
    if problem := encoding_problem(encoding):
        raise UserError(problem)
    position, newest = 0, b""

    def counted() -> Iterator[bytes]:
        nonlocal position, newest
        for newest in chunks:
            for signature, what in () if position else _SIGNATURES.items():
                if re.match(signature, newest, re.DOTALL):
                    raise NotText(f"{name} is not text: it is {what}")
            position += len(newest)
            yield newest

    def decoded() -> Iterator[str]:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
        for block in webencodings.iter_decode(counted(), codec, errors="strict")[0]:
            if "\0" in block:
                raise _refusal(f"{name} holds NUL bytes", newest, encoding)
            yield block

    try:
        yield from filter(None, _with_line_feeds(decoded()))
    except UnicodeDecodeError as error:
        where = f"byte 0x{error.object[error.start]:02x} at position {position - len(error.object) + error.start}"
        codec = encoding if error.encoding == "charmap" else error.encoding
        raise _refusal(f"{name} is not valid {codec}: {where}", newest, encoding) from None
    except UnicodeError as error:
        raise _refusal(f"{name} is not valid {encoding}: {error}", newest, encoding) from None


def _refusal(problem: str, sample: bytes, encoding: str) -> UserError:
    """The error for bytes that do not decode, with the advice that fits them."""
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    as_utf8 = sample.decode(errors="replace")
    n_invalid, n_valid = as_utf8.count("\ufffd"), len(re.findall("[^\0-\x7f\ufffd]", as_utf8))
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        advice = "It is UTF-32. Save it as UTF-8."
    elif sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        advice = "Its byte-order mark says UTF-16, so it is damaged or cut short."
    elif max(even, odd) > max(len(sample) / 5, 20 * min(even, odd), 1):
        advice = f"If it is UTF-16 without a byte-order mark, set encoding=utf-16-{'be' if even > odd else 'le'}."
    elif re.search(rb"[\x00-\x06\x0e-\x19]", sample):
        stray = "" if n_invalid else " If it is meant as text, remove the NUL bytes."
        return NotText(f"{problem}. It is a binary file.{stray}")
    elif codecs.lookup(encoding).name != "utf-8":
        advice = "If it is UTF-8, leave `encoding` out. Otherwise set `encoding` to the one that it was saved in."
    elif n_valid > n_invalid:
        advice = "The rest is UTF-8, so it is damaged there, or was joined from files in different encodings."
    elif len(re.findall(rb"[\x80-\xff]{2}", sample)) * 4 > n_invalid:
        advice = (
            "Set `encoding` to the one that it was saved in, such as gbk or big5 for Chinese, shift_jis for Japanese, "
            "euc_kr for Korean or cp1251 for Russian."
        )
    else:
        advice = "Set `encoding` to the one that it was saved in. For western Europe, that is often encoding=cp1252."
    return UserError(f"{problem}. {advice}")


def _with_line_feeds(blocks: Iterator[str]) -> Iterator[str]:
    """CR LF becomes LF. A lone CR ends a line only in a text that has no LF: elsewhere it would misalign two files."""
    start: list[str] = []  # from the first line end of either kind, until it is clear which kind this text has
    length = 0
    for block in blocks:
        if not start and "\n" not in block and "\r" not in block:
            yield block
            continue
        start.append(block)
        if "\n" in block or (length := length + len(block)) > _FIRST_LINE_FEED_WITHIN:
            break
    is_old_mac = not any("\n" in block for block in start)
    held = ""  # CRs that an LF may follow
    for block in chain(start, blocks):
        if held or "\r" in block:
            whole = held + block
            block = whole.rstrip("\r")
            held, block = whole[len(block) :], block.replace("\r\n", "\n")
            if "\r" in block:
                block = block.replace("\r", "\n") if is_old_mac else re.sub(r"(?<!\r)\r++\n", "\n", block)
        yield block
    yield "\n" * (len(held) if is_old_mac else bool(held))


def read_blocks(file: File, encoding: str = "utf-8") -> Iterator[str]:
    with opened(file) as stream:
        yield from decode(iter(lambda: stream.read(BLOCK_SIZE), b""), file, encoding)


def read_text(file: File, encoding: str = "utf-8") -> str:
    return "".join(read_blocks(file, encoding))


def split_lines(blocks: Iterable[str], name: object) -> Iterator[str]:
    """Lines without their ends. Only "\\n" ends one: `str.splitlines` would misalign files at a U+2028."""
    unfinished: list[str] = []
    for block in blocks:
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished = "".join([*unfinished, lines[0]]), []
            yield from lines
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_LINE_LENGTH:
            raise UserError(f"{name} has a line of more than {MAX_LINE_LENGTH:,} characters, which is the limit.")
    if last := "".join(unfinished):
        yield last


def read_lines(file: File, encoding: str = "utf-8") -> Iterator[str]:
    return split_lines(read_blocks(file, encoding), file)


def aligned_lines(first: Any, second: Any, encoding: str = "utf-8") -> Iterator[tuple[str, Any]]:
    """Each line of the first beside the second's, or beside None. Either is a path, a list of lines or one line."""

    def lines(given: Any) -> Iterable[str]:
        if isinstance(given, os.PathLike):
            return read_lines(Path(given), encoding)
        return [given] if isinstance(given, str) else given

    if second is None:
        yield from ((line, None) for line in lines(first))
        return
    names = [
        str(side) if isinstance(side, os.PathLike) else name
        for side, name in ((first, "the source"), (second, "the reference"))
    ]
    for number, (left, right) in enumerate(zip_longest(lines(first), lines(second)), 1):
        if None in (left, right) and (left or right or "").strip():  # empty lines at the end of one file are harmless
            shorter, longer = names if left is None else reversed(names)
            raise UserError(f"The lines do not pair up: {shorter} ends before line {number}, but {longer} goes on.")
        if left is not None:
            yield left, right or ""
