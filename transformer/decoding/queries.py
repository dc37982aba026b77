"""What goes into a search and what comes out, whichever engine runs it."""

from collections.abc import Sequence
from typing import NamedTuple

from transformer.batch import START


class Query(NamedTuple):
    source: Sequence[int]  # With its tags, and without its end token.
    limit: int  # The most tokens that an output may have.
    prefix: Sequence[int] = ()  # What it must start with.
    draw: int = 0  # Numbers the samples of one source.
    start: int = START  # What the model reads before its first token. To continue a text, that text's last one.


class Hypothesis(NamedTuple):
    tokens: list[int]  # Without the end token.
    score: float
