"""Find the rows of a CSV table, whatever Windows or a spreadsheet has put around them."""

import csv
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TextIO

from allocator._replay.readers.cells import quote

Columns = tuple[str, ...]

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 1000
_LONGEST_ROW = 16_384


class Table:
    """The rows of a CSV file whose header has one of several sets of columns.

    A problem raises `ValueError`. `line` is where the row being read starts, or 0 with no header.
    """

    def __init__(self, text: TextIO) -> None:
        self.line = 0
        self.separator = ","
        self.header: list[str] = []
        self.lines_skipped = 0
        self.row_may_be_cut = False  # The row has no line end, and lacks its last cell.
        self._lines: Iterator[str] = iter(lambda: text.readline(_LONGEST_ROW + 1), "")
        self._row_length = 0
        self._is_unfinished = False  # whether the last line read has no line end

    def find_header(
        self, layouts: Collection[Columns], implied: Mapping[re.Pattern[str], Columns]
    ) -> Columns:
        """Skip titles and notes, and return the layout that the header has.

        With no header, a line that matches one of the `implied` patterns gives the columns.
        """
        above: list[str] = []
        for text in itertools.islice(self._lines, _MOST_LINES_ABOVE_HEADER):
            if len(text) > _LONGEST_ROW:
                self.line = len(above) + 1
                raise _too_long()
            for separator, layout in itertools.product(_SEPARATORS, layouts):
                names = _names(_split(text, separator))
                if 2 * len(set(layout).intersection(names)) > len(layout):
                    self.separator, self.header = separator, names
                    self._refuse_rows_in(above)
                    self.line = len(above) + 1
                    self._require(layout)
                    return layout
            above.append(text)
        for (line, text), pattern in itertools.product(enumerate(above), implied):
            if pattern.fullmatch(text.strip()):
                self.line, self.header = line, list(implied[pattern])
                self._lines = itertools.chain(above[line:], self._lines)
                return implied[pattern]
        if not any(text.strip() for text in above):
            raise ValueError("there is no text in the file")
        raise ValueError(
            "not a trace: expected the CSV header 'op,id,size,stream', an RMM log or a snapshot"
        )

    def rows(
        self, columns: Columns, is_foreign: Callable[[str], bool] | None = None
    ) -> Iterator[Sequence[str]]:
        """The given cells of each row below the header. A column that is absent is empty."""
        width = len(self.header)
        pick = operator.itemgetter(
            *(self.header.index(name) if name in self.header else width for name in columns)
        )
        lines = self._checked_lines(is_foreign)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        first_line = self.line = self.line + 1
        try:
            for row in reader:
                if self._is_unfinished:
                    self.row_may_be_cut = len(row) < width or row[-1].strip() in ("", "0x")
                if len(row) == width:
                    yield pick([*row, ""])
                elif not _is_comment(row):
                    yield pick([*self._fit(row), ""])
                self.line, self._row_length = first_line + reader.line_num, 0
        except csv.Error as error:
            raise ValueError(f"the row is not valid CSV; check its quotes ({error})") from None

    def _checked_lines(self, is_foreign: Callable[[str], bool] | None) -> Iterator[str]:
        for text in self._lines:
            self._row_length += len(text)
            if self._row_length > _LONGEST_ROW:
                raise _too_long()
            self._is_unfinished = not text.endswith("\n")
            is_whole = self._row_length == len(text) and not self._is_unfinished
            if is_foreign and is_whole and is_foreign(text):
                self.lines_skipped += not is_filler([text], ())
                text = ""
            yield text

    def _require(self, layout: Columns) -> None:
        for column in layout:
            if column not in self.header:
                raise ValueError(f"the header has no {column!r} column")
            if self.header.count(column) > 1:
                raise ValueError(f"the header has more than one {column!r} column")

    def _refuse_rows_in(self, above: list[str]) -> None:
        for line, text in enumerate(above, 1):
            if sum(cell.strip().isdecimal() for cell in _split(text, self.separator)) > 1:
                self.line = line
                raise ValueError("there is data above the header; were the rows sorted?")

    def _fit(self, row: list[str]) -> list[str]:
        width = len(self.header)
        for cell in row[width:]:
            if cell.strip():
                raise ValueError(f"{quote(cell)} lies beyond the header's {width} columns")
        return row + [""] * (width - len(row))


def is_filler(cells: Sequence[str], columns: Columns) -> bool:
    """Whether a row cannot be a damaged event: a blank, a rule, a comment, the header again."""
    return (
        not any(character.isalnum() for cell in cells for character in cell)
        or _is_comment(cells)
        or (bool(columns) and tuple(_names(cells[: len(columns)])) == columns)
    )


def _too_long() -> ValueError:
    return ValueError(f"the row is too long to be an event (over {_LONGEST_ROW:,} characters)")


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
