"""A command's input and output files."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from transformer.errors import UserError

LINES_AT_ONCE, CHARACTERS_AT_ONCE = 4000, 2**21


def in_chunks(lines: Iterable[str], most_lines: int) -> Iterator[list[str]]:
    chunk, characters = [], 0
    for line in lines:
        chunk.append(line)
        characters += len(line)
        if len(chunk) >= most_lines or characters >= CHARACTERS_AT_ONCE:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def local_path(name: str) -> Path:
    if "://" in name:
        raise UserError(f"--output={name} is not a local path. Write it locally, then copy it.")
    return Path(name).expanduser()


@contextlib.contextmanager
def draft_of(name: str) -> Iterator[Path]:
    """A file takes the place of an old one only once it is whole, so it may even be the input."""
    path = local_path(name)
    if path.is_dir():
        raise UserError(f"--output={name} is a folder. Name a file.")
    if path.parts[:2] in (("/", "dev"), ("/", "proc")) or (path.exists() and not path.is_file()):
        yield path
        return
    path = path.resolve()
    if not path.parent.is_dir():
        raise UserError(f"the folder {path.parent} does not exist. Create it, or change --output.")
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def text_output(name: str) -> Iterator[TextIO]:
    from xopen import xopen

    with draft_of(name) as draft, xopen(draft, "wt", threads=0, encoding="utf-8", newline="\n") as file:
        yield file  # type: ignore[misc]
