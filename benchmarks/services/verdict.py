"""Whether a service ran worse on our pools than on CuPy's."""

from allocator._sizes import MiB

from .running import Outcome

MOST_RATIO, MOST_EXTRA = 1.1, 64 * MiB


def complaints(ours: Outcome, cupys: Outcome) -> list[str]:
    """A service that reads wrong bytes on CuPy's pool sets no standard for bytes or for memory."""
    found = [f"{ours.stalls} stalls"] * (ours.stalls > cupys.stalls)
    if cupys.wrong_bytes:
        return found
    found += [f"{ours.wrong_bytes} wrong bytes"] * bool(ours.wrong_bytes)
    for name, held, standard in (
        ("device", ours.peak_bytes, cupys.peak_bytes),
        ("pinned", ours.pinned_bytes, cupys.pinned_bytes),
    ):
        if held > MOST_RATIO * standard + MOST_EXTRA:
            found.append(f"{held // MiB} MiB of {name} memory against {standard // MiB}")
    return found
