"""A failure's reasons, as the error and the reports list them."""

from collections.abc import Mapping, Sequence


def to_show(reasons: Mapping[str, str], ruled_out: Sequence[str]) -> list[tuple[str, str]]:
    """The reasons that apply, and then one line that names those ruled out."""
    rest = dict.fromkeys(ruled_out)
    shown = [(source, text) for source, text in reasons.items() if source not in rest]
    return [*shown, ("not the cause", ", ".join(rest))] if rest else shown
