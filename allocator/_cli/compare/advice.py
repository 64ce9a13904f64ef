"""Turning the results of the three runs into one sentence of advice."""

from ..._sizes import format_bytes
from .results import TITLES, Result

_WORTHWHILE = 0.05  # the least share of the peak that counts as a saving
# One run of each cannot tell a smaller difference in time from noise.
_SLOWER, _SLOWER_SECONDS = 1.1, 1.0


def advise(results: list[Result], timed: bool) -> str:
    """The results are in the order of `TITLES`. `timed` says whether their times are a GPU's."""
    cupys, *ours = results
    if any(each.bypassed for each in results):
        return (
            "No advice: the program gives CuPy an allocator of its own, whose memory these rows "
            "leave out."
        )
    if all(each.exit_status for each in results):
        if all(each.ooms for each in results):
            return "No advice: the program ran out of memory on all three."
        return (
            "No advice: no run exited with status 0, so the rows may cover only part of the work."
        )
    if not any(each.held or each.ooms for each in results):
        return "Keep CuPy's pool: no run took any device memory from CuPy's allocator."
    if cupys.exit_status and not cupys.ooms:
        if cupys.installs:
            return "No advice: the program calls install(), and failed when that did nothing."
        return "No advice: the run on CuPy's pool failed, though it was refused no device memory."

    finished = [each for each in ours if not each.exit_status]
    served = [each for each in finished if not each.ooms]
    if cupys.ooms and served:
        return (
            f"Use {_name(_best(served))}: it had room for all, and CuPy's pool ran out of memory."
        )
    if cupys.ooms and finished:
        return "No advice: each run that finished was refused memory, so their work may differ."
    if not served:
        return "Keep CuPy's pool: on this allocator the program failed or ran out of memory."
    return _by_memory(cupys, served, timed)


def _by_memory(cupys: Result, served: list[Result], timed: bool) -> str:
    smaller = [each for each in served if _saves(each, cupys)]
    if not smaller:
        return f"Keep CuPy's pool: no other run that went well held {_WORTHWHILE:.0%} less."
    smaller = [each for each in smaller if not _crowds_a_device(each, cupys)]
    if not smaller:
        return "Keep CuPy's pool: this allocator held less in all, but more on one of the devices."
    best = _best([each for each in smaller if not (timed and _is_slower(each, cupys))] or smaller)
    saved = cupys.held - best.held
    if cupys.live - best.live > saved / 2:
        return "No advice: the runs differ more in what the program kept alive than in their cache."
    saving = f"it held {format_bytes(saved)} ({saved / cupys.held:.0%}) less than CuPy's pool"
    if timed and _is_slower(best, cupys):
        longer = best.seconds / cupys.seconds - 1
        return f"Use {_name(best)} only if memory is short: {saving}, but took {longer:.0%} longer."
    return f"Use {_name(best)}: {saving}."


def _best(candidates: list[Result]) -> Result:
    """Prefer the default mode, which is listed first, unless expandable memory holds less."""
    return candidates[-1] if _saves(candidates[-1], candidates[0]) else candidates[0]


def _saves(result: Result, other: Result) -> bool:
    return result.held < other.held and result.held <= other.held * (1 - _WORTHWHILE)


def _crowds_a_device(result: Result, other: Result) -> bool:
    return any(
        held > other.held_on.get(device, 0) * (1 + _WORTHWHILE)
        for device, held in result.held_on.items()
    )


def _is_slower(result: Result, other: Result) -> bool:
    return result.seconds > max(other.seconds * _SLOWER, other.seconds + _SLOWER_SECONDS)


def _name(result: Result) -> str:
    return f"allocator.{TITLES[result.allocator]}"
