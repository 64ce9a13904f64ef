"""Find the rows of a CSV table, whatever Windows or a spreadsheet has put around them."""

import codecs
import csv
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence

from allocator._replay.readers.cells import quote

Columns = tuple[str, ...]

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 100


def guess_encoding(head: bytes) -> str:
    """The codec for a text file that begins with these bytes."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in head[:2]:
        return "utf-16-le" if head[0] else "utf-16-be"
    # Everything that is read is ASCII, so this also serves for the Windows code pages.
    return "utf-8-sig"


class Table:
    """The rows of a CSV file whose header has one of several sets of columns.

    A problem raises `ValueError`. `line` is where the row being read starts, or 0 with no header.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self.line = 0
        self._lines = iter(lines)
        self.separator = ","
        self._header: list[str] = []

    def find_header(self, layouts: Collection[Columns]) -> Columns:
        """Skip titles and notes, and return the layout that the header has."""
        above: list[str] = []
        for text in itertools.islice(self._lines, _MOST_LINES_ABOVE_HEADER):
            for separator, layout in itertools.product(_SEPARATORS, layouts):
                names = _names(_split(text, separator))
                if 2 * len(set(layout).intersection(names)) > len(layout):
                    self.separator, self._header = separator, names
                    self._refuse_rows_in(above)
                    self.line = len(above) + 1
                    self._require(layout)
                    return layout
            above.append(text)
        if not any(text.strip() for text in above):
            raise ValueError("there is no text in the file")
        raise ValueError(
            "not a trace: expected the CSV header 'op,id,size,stream', an RMM log or a snapshot"
        )

    def rows(self, columns: Columns) -> Iterator[Sequence[str]]:
        """The given cells of each row below the header."""
        pick = operator.itemgetter(*map(self._header.index, columns))
        width = len(self._header)
        reader = csv.reader(
            self._lines, delimiter=self.separator, skipinitialspace=True, strict=True
        )
        first_line = self.line = self.line + 1
        try:
            for row in reader:
                if len(row) == width:
                    yield pick(row)
                elif not _is_comment(row):
                    yield pick(self._fit(row))
                self.line = first_line + reader.line_num
        except csv.Error as error:
            raise ValueError(f"the row is not valid CSV; check its quotes ({error})") from None

    def _require(self, layout: Columns) -> None:
        for column in layout:
            if column not in self._header:
                raise ValueError(f"the header has no {column!r} column")
            if self._header.count(column) > 1:
                raise ValueError(f"the header has more than one {column!r} column")

    def _refuse_rows_in(self, above: list[str]) -> None:
        for line, text in enumerate(above, 1):
            if sum(cell.strip().isdecimal() for cell in _split(text, self.separator)) > 1:
                self.line = line
                raise ValueError("there is data above the header; were the rows sorted?")

    def _fit(self, row: list[str]) -> list[str]:
        width = len(self._header)
        for cell in row[width:]:
            if cell.strip():
                raise ValueError(f"{quote(cell)} lies beyond the header's {width} columns")
        return row + [""] * (width - len(row))


def is_filler(cells: Sequence[str], columns: Columns) -> bool:
    """Whether a row cannot be a damaged event: a blank, a rule, a comment, the header again."""
    return (
        not any(character.isalnum() for cell in cells for character in cell)
        or _is_comment(cells)
        or tuple(_names(cells)) == columns
    )


def _is_comment(row: Sequence[str]) -> bool:
    # The space tells a comment from a spreadsheet's error, such as #REF!.
    return bool(row) and row[0].startswith("# ")


def _split(text: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _names(cells: Sequence[str]) -> list[str]:
    names = [cell.replace("\ufeff", "").strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
