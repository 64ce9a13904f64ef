"""Escaping untrusted text, such as file names, so that it is safe to print."""

# Joiners shape Persian, Indic scripts and emoji, and can neither hide nor reorder anything.
_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey, or fail to encode, as a backslash escape.

    That covers control characters (and so ANSI sequences and line breaks), bidirectional
    overrides, and the lone surrogates that stand for undecodable bytes in file names.
    """
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _JOINERS else char.encode("unicode_escape").decode()
        for char in text
    )
