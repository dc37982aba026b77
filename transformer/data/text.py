"""Lines of UTF-8 text, from plain or compressed files."""

import codecs
import contextlib
import io
import itertools
import lzma
import shlex
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from etils import epath
from xopen import xopen

from transformer.errors import UserError

MAX_LINE_BYTES = 2**20
Pair = tuple[str, str]


def fold_whitespace(text: str) -> str:
    return " ".join(text.split())


class _RemoteFile(io.RawIOBase):
    """A bucket's file has `read`, but not the rest of what Python's own readers call."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)


@contextlib.contextmanager
def open_binary(path: epath.PathLike) -> Iterator[io.BufferedReader]:
    with epath.Path(path).expanduser().open("rb") as file:
        yield file if isinstance(file, io.BufferedReader) else io.BufferedReader(_RemoteFile(file), 2**22)


def read_lines(path: epath.PathLike) -> Iterator[str]:
    """The lines of a file, which may be compressed with gzip, bzip2 or xz."""
    try:
        with open_binary(path) as stored, xopen(stored, "rb", threads=0) as stream:
            yield from split_lines(stream, str(path))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Name a text file.") from None
    except (OSError, EOFError, ImportError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {error}. Check that it is whole and readable.") from None


def split_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    """Only LF ends a line: real corpora have CR and U+2028 inside their sentences."""
    for number, raw in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
        if number == 1:
            raw = raw.removeprefix(codecs.BOM_UTF8)
        if len(raw) > MAX_LINE_BYTES - len(codecs.BOM_UTF8) and not raw.endswith(b"\n"):
            raise UserError(f"{name}, line {number}: over 1 MB, so not a sentence. Put one sentence on each line.")
        try:
            line = raw.decode()
        except UnicodeDecodeError:
            raise _not_utf8(name, number) from None
        if "\0" in line:  # UTF-16 without a byte order mark is valid UTF-8 full of these.
            raise _not_utf8(name, number, " (it has a NUL byte)")
        if number == 1 and not line.endswith("\n") and "\r" in line.rstrip("\r"):
            raise UserError(f"{name}, line 1: lines seem to end in CR alone. Convert them with: tr '\\r' '\\n'")
        yield line.rstrip("\r\n")


def _not_utf8(name: str, number: int, sign: str = "") -> UserError:
    return UserError(
        f"{name}, line {number}: not UTF-8 text{sign}. Convert it from its own encoding, such as WINDOWS-1252 or "
        f"UTF-16, with: iconv -f WINDOWS-1252 -t UTF-8 {shlex.quote(name)}"
    )


def align(first: Iterable[str], second: Iterable[str], first_name: str, second_name: str) -> Iterator[Pair]:
    """Pairs two texts line by line. Only blank lines may be left over at the end."""
    first_count = second_count = 0
    text_left_over = False
    for left, right in itertools.zip_longest(first, second):
        first_count += left is not None
        second_count += right is not None
        if left is not None and right is not None:
            yield left, right
        elif (left or right or "").strip():
            text_left_over = True
    if text_left_over:
        raise UserError(
            f"{first_name} has {first_count:,} lines but {second_name} has {second_count:,}. "
            "The two files must match line by line."
        )
