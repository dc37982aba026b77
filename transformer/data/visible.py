"""What a reader sees of a text, so that two sources that look the same are the same."""

import re
import unicodedata

from transformer.config import DataConfig
from transformer.corpora.text import Chosen

# Controls, the soft hyphen, the zero-width space, direction marks, and the word joiner. The joiners ZWJ and ZWNJ and
# the variation selectors are not among them, because they change how letters and emoji look.
_INVISIBLE = re.compile(
    "[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u206f\ufeff]"
)


def visible(text: str) -> str:
    """In Unicode's composed form, NFC, and without invisible marks."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def as_source(text: str, config: DataConfig) -> str:
    """As the model reads it, in training and after."""
    return as_target(visible(text) if config.clean_sources else text, config)


def as_target(text: str, config: DataConfig) -> str:
    """As the model learns to write it. A reference is never changed."""
    if not config.fold_apostrophes:
        return text
    folded = text.replace("’", "'")
    return Chosen.over(folded, as_target(text.rejected, config)) if isinstance(text, Chosen) else folded
