"""A corpus in one tab-separated file."""

from collections.abc import Iterator

from etils import epath

from transformer.data.text import Pair, read_lines
from transformer.errors import UserError

_LANGUAGE_NAMES = {"english": "en", "german": "de", "deutsch": "de", "french": "fr", "français": "fr"}


def read_table(path: epath.Path, languages: tuple[str, str]) -> Iterator[Pair]:
    """The two columns that a header names, or without one, the only two. Quotation marks are text."""
    if not {".tsv", ".txt"} & {suffix.lower() for suffix in path.suffixes}:
        raise UserError(f"{path} is not a .tsv file. Name one, a prefix, or two files as in a.en,a.de")
    columns, width = None, 2
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        cells = line.split("\t")
        if columns is None and (columns := _named_columns(cells, languages, f"{path}, line {number}")):
            width = len(cells)
            continue
        columns = columns or (0, 1)
        if len(cells) != width:
            raise UserError(
                f"{path}, line {number}: expected {width} tab-separated columns but found {len(cells)}. Remove any "
                f"tab inside a sentence; with more columns, add a header that names {' and '.join(languages)}."
            )
        yield cells[columns[0]], cells[columns[1]]


def _named_columns(cells: list[str], languages: tuple[str, str], where: str) -> tuple[int, int] | None:
    names = [cell.strip().strip('"').lower() for cell in cells]
    names = [_LANGUAGE_NAMES.get(name, name) for name in names]
    wanted = languages[0].lower(), languages[1].lower()
    for source, target in (wanted, ("source", "target"), ("src", "tgt")):
        if source in names and target in names:
            return names.index(source), names.index(target)
    if set(wanted) & set(names):
        raise UserError(f"{where}: this header does not name both {' and '.join(languages)}. Check the two languages.")
    return None
