"""From the string that names a corpus to its sentence pairs."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from etils import epath

from transformer.config import DataConfig
from transformer.data.download import download_if_missing
from transformer.data.synthetic import SyntheticCorpus
from transformer.data.table import read_table
from transformer.data.text import Pair, align, open_binary, read_lines
from transformer.data.tfds import TfdsCorpus
from transformer.errors import UserError

_COMPRESSIONS = ("", ".gz", ".bz2", ".xz")


class Source(Protocol):
    """One of the parts that `+` joins."""

    def pairs(self) -> Iterator[Pair]: ...

    def fingerprint(self) -> str:
        """Changes when the text does, but not when it is moved."""


@dataclass(frozen=True)
class TwoFiles:
    source: epath.Path
    target: epath.Path

    def pairs(self) -> Iterator[Pair]:
        return align(read_lines(self.source), read_lines(self.target), str(self.source), str(self.target))

    def fingerprint(self) -> str:
        return _file_hash(self.source) + _file_hash(self.target)


@dataclass(frozen=True)
class Table:
    path: epath.Path
    languages: tuple[str, str]

    def pairs(self) -> Iterator[Pair]:
        return read_table(self.path, self.languages)

    def fingerprint(self) -> str:
        return _file_hash(self.path)


class Corpus:
    """Finds every part at once, so that a wrong name fails before any long work."""

    def __init__(self, name: str, config: DataConfig) -> None:
        self.name = name
        self._sources = [_find_source(part.strip(), config) for part in name.split("+")] if name else []

    def pairs(self) -> Iterator[Pair]:
        for source in self._sources:
            yield from source.pairs()

    def is_built(self) -> bool:
        """False if reading it would first have TFDS build a data set."""
        return all(source.is_built() for source in self._sources if isinstance(source, TfdsCorpus))

    def fingerprint(self) -> str:
        return "+".join(source.fingerprint() for source in self._sources)


def read_held_out(name: str, config: DataConfig, here_first: bool = False) -> list[Pair]:
    """A dev or test set, whole: no line is dropped. `here_first` prefers the working folder to `data.dir`."""
    here = dataclasses.replace(config, dir="")
    first = re.split("[+,]", name)[0].strip()
    if here_first and (_existing_file(first, here) or _existing_file(f"{first}.{config.source_language}", here)):
        config = here
    pairs = list(Corpus(name, config).pairs())
    if name and not any(source.strip() for source, _ in pairs):
        raise UserError(f"the corpus {name} has no sentences. Name another, or none.")
    return pairs


def _find_source(name: str, config: DataConfig) -> Source:
    languages = config.source_language, config.target_language
    if name.startswith("synthetic:"):
        return SyntheticCorpus(name.removeprefix("synthetic:"), languages)
    if name.startswith("tfds:"):
        return TfdsCorpus(name.removeprefix("tfds:"), config.dir, languages)
    if name.count(",") == 1:
        return TwoFiles(*(_find_file(side.strip(), config) for side in name.split(",")))
    if (path := _existing_file(name, config)) is not None:
        return Table(path, languages)
    return TwoFiles(*(_find_file(f"{name}.{language}", config) for language in languages))


def _in_data_dir(name: str, config: DataConfig) -> epath.Path:
    is_whole_path = "://" in name or name.startswith("~")
    return (epath.Path(name) if is_whole_path else epath.Path(config.dir) / name).expanduser()


def _existing_file(name: str, config: DataConfig) -> epath.Path | None:
    candidates = (_in_data_dir(name + suffix, config) for suffix in _COMPRESSIONS)
    return next((path for path in candidates if path.exists() and not path.is_dir()), None)


def _find_file(name: str, config: DataConfig) -> epath.Path:
    path = _existing_file(name, config) or download_if_missing(name, config)
    if path is None:
        raise UserError(
            f"{_in_data_dir(name, config)} does not exist, compressed or not. "
            "Check data.dir, the corpus name and the two languages."
        )
    return path


def _file_hash(path: epath.Path) -> str:
    with open_binary(path) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
