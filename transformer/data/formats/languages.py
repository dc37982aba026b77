"""Which of a file's labels, such as `de-DE`, `deu` or `German text`, means which language."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from babel import Locale, core

from transformer.data.text import MAX_LINE_BYTES, Pair, too_long
from transformer.errors import UserError

Languages = tuple[str, str]  # The source and the target. An empty one is a side that the caller does not need.
Record = tuple[int, dict[str, Any]]  # Its place in the file, and its text under each label.

# Each side's names, in two ranks.
_ROLES = (
    ({"source", "src"}, {"input", "original"}),
    ({"target", "tgt", "trg"}, {"translation", "reference", "ref", "output", "hypothesis", "prediction"}),
)
_ROLE_NAMES = {name for ranks in _ROLES for names in ranks for name in names}
_FILLERS = {"text", "sentence", "sentences", "segment", "phrase", "words"}


def base_language(code: str) -> str:
    return re.split("[-_]", code.lower())[0]


def _cleaned(label: str) -> str:
    """Empty for what is too long, or ends like a sentence, to be a label."""
    label = label.strip().strip('"').strip().casefold()
    return "" if len(label) > 50 or label.endswith(tuple(".!?")) else label


def _words(label: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", _cleaned(label))) - _FILLERS


def is_role(label: str) -> bool:
    return len(_words(label)) == 1 and _words(label) < _ROLE_NAMES


@functools.cache
def _codes(written_in: Languages) -> dict[str, str]:
    """From each code and name of a language, in English or in a language of the corpus, to its shortest code."""
    english = list(map(str, Locale("en").languages))
    codes = {code: code for code in english if len(code) == 2}
    codes |= {alias: code for alias, code in core.get_global("language_aliases").items() if code in codes}
    for language in ("en", *map(base_language, written_in)):
        if language in english and core.localedata.exists(language):
            names = Locale(language).languages
            codes |= {name.casefold(): code for code in english if "_" not in code and (name := names.get(code))}
    return codes


def language_of(label: str, languages: Languages) -> tuple[str, str] | None:
    """The language that a label names, and its region or script if it gives one."""
    codes, label = _codes(languages), _cleaned(label)
    if label in codes:
        return codes[label], ""
    tag = re.fullmatch(r"([a-z]{2,3})[-_](?!id|text)([a-z]{2}|\d{3}|[a-z]{4}(?:[-_][a-z]{2})?)", label)
    if tag and tag[1] in codes:
        return codes[tag[1]], tag[2].replace("_", "-")
    found = {codes.get(word) for word in _words(label) - _ROLE_NAMES - {"lang", "language"}}
    code = found.pop() if len(found) == 1 else codes.get(label.partition(" (")[0])  # As in "German (Austria)".
    return (code, "") if code else None


def columns_for(labels: Sequence[str], languages: Languages, side: int) -> list[int]:
    """The labels that fit one side best: its very name, else its language, else a role such as `source`."""
    found, wanted = [language_of(label, languages) for label in labels], language_of(languages[side], languages)

    def is_wanted(language: tuple[str, str] | None) -> bool:
        return bool(wanted and language and language[0] == wanted[0] and "" in (language[1], wanted[1]))

    choices = [
        [_cleaned(label) == languages[side].casefold() for label in labels],
        [wanted is not None and language == wanted for language in found],
        list(map(is_wanted, found)),
    ]
    # Beside languages, `source` says where a text is from. `id` is Indonesian's code, but rarely means that.
    others = {language[0] for language in found if language} - {"id"}
    if not others or (side == 1 and others == {base_language(languages[0])}):
        choices += [[len(words) == 1 and words <= names for words in map(_words, labels)] for names in _ROLES[side]]
    return next(([index for index, fits in enumerate(choice) if fits] for choice in choices if any(choice)), [])


def find_columns(labels: Sequence[str], languages: Languages, where: str) -> tuple[int, int] | None:
    """Where the source and the target are, if the labels name each side that is needed."""
    needed = [side for side in (0, 1) if languages[side]]
    columns = [columns_for(labels, languages, side) for side in needed]
    if not all(columns) or (len(needed) == 2 and columns[0] == columns[1]):
        return None
    for side, candidates in zip(needed, columns, strict=True):
        if len(candidates) > 1:
            names = " and ".join(labels[index] for index in candidates)
            raise UserError(
                f"{where}: {names} could each be {languages[side]}. Name the language in full, or rename one."
            )
    return columns[0][0], columns[-1][0]


def named(languages: Languages) -> str:
    return " and ".join(filter(None, languages))


def pick_pairs(
    records: Iterable[Record], languages: Languages, name: str, dropped: Counter[str], unit: str = "line"
) -> Iterator[Pair]:
    """The two sides of each record. One that lacks a side is counted, and is blank where one side is read alone."""
    columns_of = functools.lru_cache(maxsize=1024)(lambda labels: find_columns(labels, languages, name))
    others: dict[str, None] = {}
    any_kept = False
    for number, record in records:
        columns, texts = columns_of(tuple(record)), list(record.values())
        if columns is None or texts[columns[0]] is None or texts[columns[1]] is None:
            dropped[f"without both {named(languages)}"] += 1
            others |= dict.fromkeys(record if len(others) < 10 else ())
            if not all(languages):
                yield "", ""
            continue
        any_kept = True
        yield _checked(texts[columns[0]], name, unit, number), _checked(texts[columns[1]], name, unit, number)
    if others and not any_kept:
        raise UserError(
            f"{name} has no entry with {named(languages)}: its labels are {', '.join(others):.100}. "
            "Check data.source_language and data.target_language."
        )


def _checked(text: Any, name: str, unit: str, number: int) -> str:
    if not isinstance(text, str) or re.search("[\0\ud800-\udfff]", text):
        raise UserError(f"{name}, {unit} {number}: {text!a:.60} is not text. Correct it, or remove the entry.")
    if len(text) > MAX_LINE_BYTES:
        raise too_long(f"{name}, {unit} {number}")
    return text
