"""Whole numbers as spreadsheets rewrite them."""

import re
import unicodedata

_LONGEST_NUMBER = 40
_HEX = re.compile(r"0x[0-9a-f]+")
_ZERO_DECIMALS = re.compile(r"(?P<whole>[0-9]+)(?P<mark>[.,])0+")
_FRACTION = re.compile(r"[0-9]+\.[0-9]+")
_GROUPED = re.compile(
    r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[.,' _\u2019])[0-9]{3}(?:(?P=mark)[0-9]{3})*)"
    r"(?:(?!(?P=mark))[.,]0+)?"
)
_SCIENTIFIC = re.compile(r"(?P<lead>[0-9])(?:[.,](?P<rest>[0-9]+))?e\+?(?P<power>[0-9]{1,2})")


def quote(cell: str) -> str:
    """A cell as an error message shows it: short, and on one line."""
    return repr(cell if len(cell) <= _LONGEST_NUMBER else cell[:_LONGEST_NUMBER] + "...")


class NumberReader:
    """Reads the cells of one file, and refuses any whose exact value is in doubt.

    `512.000` is 512 in London and 512,000 in Berlin. It is read only once the file has shown,
    with a number such as `1.024`, that it groups thousands with that mark. Where commas separate
    the cells a point is probably a decimal point, so there it takes a number such as `1.048.576`.
    """

    def __init__(self, separator: str) -> None:
        self._point_is_decimal = separator == ","
        self._thousands_marks: set[str] = set()

    def read(self, cell: str, column: str) -> int:
        if len(cell) > _LONGEST_NUMBER:
            cell = cell.strip()
            if len(cell) > _LONGEST_NUMBER:
                raise ValueError(f"{column} {quote(cell)} is too long to be a number")
        if cell.isdecimal():
            return int(cell)
        text = cell if cell.isascii() else _plain(cell)
        text = text.strip().lower()
        if not text:
            raise ValueError(f"{column} is missing")
        try:
            return self._read_formatted(text)
        except ValueError as problem:
            raise ValueError(f"{column} {quote(cell.strip())} {problem}") from None

    def _read_formatted(self, text: str) -> int:
        if text.isdecimal():
            return int(text)
        if _HEX.fullmatch(text):
            return int(text, 16)
        grouped, decimal = _GROUPED.fullmatch(text), _ZERO_DECIMALS.fullmatch(text)
        if grouped:
            if grouped["mark"] not in self._thousands_marks:
                if decimal or (self._point_is_decimal and _FRACTION.fullmatch(text)):
                    raise ValueError("may have decimals or thousands; save it as plain digits")
                self._thousands_marks.add(grouped["mark"])
            return int(grouped["whole"].replace(grouped["mark"], ""))
        if decimal:
            return int(decimal["whole"])
        if scientific := _SCIENTIFIC.fullmatch(text):
            return _expand(
                scientific["lead"] + (scientific["rest"] or ""), int(scientific["power"])
            )
        raise ValueError("is not a whole number of 0 or more")


def _plain(cell: str) -> str:
    """Replace no-break spaces and full-width digits, but not `2³`, which would become 23."""
    return "".join(
        unicodedata.normalize("NFKC", character)
        if character.isspace() or character.isdecimal()
        else character
        for character in cell
    )


def _expand(digits: str, power: int) -> int:
    whole, fraction = digits[: power + 1], digits[power + 1 :]
    if len(whole) <= power:
        raise ValueError(
            "may have lost digits to scientific notation; "
            "save the original again with the column as plain digits"
        )
    if fraction.strip("0"):
        raise ValueError("is not a whole number of 0 or more")
    return int(whole)
