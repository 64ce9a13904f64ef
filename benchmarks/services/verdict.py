"""Whether a service ran worse on our pools than on CuPy's."""

from allocator._sizes import MiB

from .running import Outcome

MOST_RATIO, MOST_EXTRA = 1.1, 64 * MiB


def is_too_much(held: int, standard: int) -> bool:
    return held > MOST_RATIO * standard + MOST_EXTRA


def complaints(ours: Outcome, cupys: Outcome) -> list[str]:
    """A service that reads wrong bytes on CuPy's pool sets no standard for bytes or for memory."""
    found = [f"{ours.stalls} stalls"] * (ours.stalls > cupys.stalls)
    if cupys.wrong_bytes:
        return found
    if ours.wrong_bytes:
        found.append(f"{ours.wrong_bytes} wrong bytes")
    if is_too_much(ours.peak_bytes, cupys.peak_bytes):
        found.append(f"{ours.peak_bytes // MiB} MiB against {cupys.peak_bytes // MiB}")
    if is_too_much(ours.pinned_bytes, cupys.pinned_bytes):
        found.append(f"{ours.pinned_bytes // MiB} MiB pinned against {cupys.pinned_bytes // MiB}")
    return found
