"""A run's record of the text that its weights have seen: the folder `text/seen`, which holds keys and no text."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from etils import epath

from transformer.corpora.text import Pair
from transformer.data.interface import Vocabulary
from transformer.data.keys import NO_PAIRS, keys_of, probes_found, probes_of
from transformer.data.reading import READING_CODE
from transformer.errors import UserError
from transformer.system.files import write_atomically

_INHERITED, _LEFT_OUT = "inherited.npz", "left_out.npz"


@dataclass(frozen=True)
class Past:
    """What earlier launches have settled about a run's text."""

    inherited: np.ndarray = field(default_factory=NO_PAIRS.copy)  # The keys of all that its parents trained on.
    left_out: np.ndarray | None = None  # The probes that its first launch kept out of training.
    vocabulary: Vocabulary | None = None  # That of its several corpora, which a change of weights must not alter.
    reading_code: str = READING_CODE  # What read its text.


class Seen:
    """It has a file for each of `Past`'s arrays, and one for each training text that the run has had."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder

    def is_known(self) -> bool:
        return (self._folder / _LEFT_OUT).exists()

    def count(self, pairs: Sequence[Pair], shown: Sequence[Pair] = ()) -> int | None:
        """How many of them the weights have trained on, or are `shown` in a prompt. None if nobody can tell."""
        count = int(probes_found(probes_of(pairs), [keys_of(shown), *self._corpora()]).sum())
        return count if count or self.is_known() else None

    def for_a_child(self) -> Past:
        return Past(np.concatenate([NO_PAIRS, *self._corpora()]))

    def for_a_resume(self, vocabulary: Vocabulary | None) -> Past:
        if not self.is_known():
            return Past(vocabulary=vocabulary)
        return Past(_read(self._folder / _INHERITED), _read(self._folder / _LEFT_OUT), vocabulary)

    def record(self, past: Past, digest: str, corpora: Sequence[np.ndarray], is_resuming: bool) -> None:
        """`corpora` are the keys of the training text with this `digest`."""
        if not is_resuming:
            self._folder.rmtree(missing_ok=True)
        files = {f"{digest[:16]}-{number}.npz": keys for number, keys in enumerate(corpora)}
        for name, keys in (files | {_INHERITED: past.inherited, _LEFT_OUT: past.left_out}).items():
            if keys is not None and not (self._folder / name).exists():
                content = io.BytesIO()
                np.savez(content, keys=keys)
                write_atomically(self._folder / name, content.getvalue())

    def _corpora(self) -> Iterator[np.ndarray]:
        return (_read(path) for path in sorted(self._folder.glob("*.npz")) if path.name != _LEFT_OUT)


def _read(path: epath.Path) -> np.ndarray:
    try:
        return np.load(io.BytesIO(path.read_bytes()))["keys"]
    except (zipfile.BadZipFile, FileNotFoundError, EOFError, ValueError, LookupError):
        raise UserError(f"{path} is damaged. Restore it, or delete its folder and launch the run again.") from None
