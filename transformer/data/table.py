"""A corpus in one tab-separated file."""

import csv
import itertools
from collections.abc import Iterator

from etils import epath

from transformer.data.text import Pair, read_lines
from transformer.errors import UserError

HEADER_WITHIN = 10  # Rows. A title may stand above it.
_LANGUAGE_NAMES = {"english": "en", "german": "de", "deutsch": "de", "french": "fr", "français": "fr"}


def read_table(path: epath.Path, languages: tuple[str, str]) -> Iterator[Pair]:
    """The two columns that a header names, or without one, the only two.

    Quotation marks are text, unless the header's own show that a spreadsheet quoted every cell.
    """
    if not {".tsv", ".txt"} & {suffix.lower() for suffix in path.suffixes}:
        raise UserError(f"{path} is not a .tsv file. Name one, a prefix, or two files as in a.en,a.de")
    rows = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    first_rows = list(itertools.islice(rows, HEADER_WITHIN))
    columns, width, is_quoted = (0, 1), 2, False
    for index, (_, line) in enumerate(first_rows):
        if named := _named_columns(line, languages):
            columns, width, is_quoted = named, line.count("\t") + 1, line.startswith('"')
            del first_rows[: index + 1]
            break
    else:
        if first_rows and {language.lower() for language in languages} & set(_names(first_rows[0][1])):
            raise UserError(f"{path}: its header does not name both {' and '.join(languages)}. Check the languages.")
    for number, line in itertools.chain(first_rows, rows):
        cells = next(csv.reader([line.replace("\r", " ")], delimiter="\t")) if is_quoted else line.split("\t")
        if len(cells) != width:
            raise UserError(
                f"{path}, line {number}: expected {width} tab-separated columns but found {len(cells)}. Remove any "
                f"tab inside a sentence; with more columns, add a header that names {' and '.join(languages)}."
            )
        yield cells[columns[0]], cells[columns[1]]


def _names(line: str) -> list[str]:
    names = [cell.strip().strip('"').lower() for cell in line.split("\t")]
    return [_LANGUAGE_NAMES.get(name, name) for name in names]


def _named_columns(line: str, languages: tuple[str, str]) -> tuple[int, int] | None:
    names = _names(line)
    for source, target in ((languages[0].lower(), languages[1].lower()), ("source", "target"), ("src", "tgt")):
        if source in names and target in names:
            return names.index(source), names.index(target)
    return None
