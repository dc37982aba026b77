"""A corpus in one tab-separated file."""

from collections.abc import Iterator

from etils import epath

from transformer.data.text import Pair, read_lines
from transformer.errors import UserError


def read_table(path: epath.Path, source_language: str, target_language: str) -> Iterator[Pair]:
    """The first two columns, or those that a header names by language. Quotation marks are text."""
    if ".tsv" not in path.name.lower() and ".txt" not in path.name.lower():
        raise UserError(f"{path} is not a .tsv file. Name one, a prefix, or two files as in a.en,a.de")
    columns: list[int] = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        cells = line.split("\t")
        if not columns:
            width, names = len(cells), [cell.strip().strip('"').lower() for cell in cells]
            wanted = [source_language.lower(), target_language.lower()]
            if set(wanted) <= set(names):
                columns = [names.index(language) for language in wanted]
                continue
            columns = [0, 1]
        if len(cells) != max(width, 2):
            raise UserError(
                f"{path}, line {number}: expected {max(width, 2)} tab-separated columns but found {len(cells)}. "
                "Give every line the same columns, with no tab inside a sentence."
            )
        yield cells[columns[0]], cells[columns[1]]
