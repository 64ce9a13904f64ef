"""CuPy's cached FFT plans.

A graph may use a plan's tables, which no scan can find, and the cache may evict the plan. So a
graph keeps the plans that were cached during its capture. One that only graphs refer to gives up
its work area, which is then held like any other dropped array, if a graph uses it.
"""

import atexit
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ..._core import instances
from ..._cuda.cupy import cupy
from ..._device.captures import Capture
from . import private

_exiting = False


class _Kept:
    def __init__(self, plan: Any) -> None:
        self.plan = plan

    def references(self) -> int:
        return sys.getrefcount(self.plan)


_ONLY_KEPT = _Kept(object()).references()
# Both are keyed by the plan's id. The second has only plans that still have their work areas.
_kept: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()
_with_work_areas: dict[int, weakref.ref[_Kept]] = {}


def _own_cache() -> Any:
    return (private.parts().get_plan_cache or cupy.fft.config.get_plan_cache)()


def keep_plans(capture: Capture) -> None:
    """Make the capture keep the calling thread's cached plans on the current device."""
    if _exiting or not (cache := _own_cache()).get_curr_size():
        return
    # Check again and copy in one step, since the main thread may have begun to exit.
    for _, node in [] if _exiting else list(cache):
        if not (kept := _kept.get(key := id(node.plan))):
            _kept[key] = kept = _Kept(node.plan)
            _with_work_areas[key] = weakref.ref(kept)
        capture.keep(kept)


def free_unused_work_areas() -> None:
    for key, reference in _with_work_areas.copy().items() if _with_work_areas else ():
        kept = reference()
        if not kept or kept.references() <= _ONLY_KEPT:
            _with_work_areas.pop(key, None)
            if kept:
                _free_work_areas(kept.plan)


def _free_work_areas(plan: Any) -> None:
    for area in _work_areas(plan):
        if hasattr(area.mem, "_record_use"):  # No other pool would hold it for a graph.
            area.mem.free()


def _work_areas(plan: Any) -> list[Any]:
    areas = plan.work_area if isinstance(plan.work_area, list) else [plan.work_area]
    return [area for area in areas if area is not None]


def _is_only_cached(node: Any) -> bool:
    """Whether nothing but this node of a plan cache refers to its plan."""
    return sys.getrefcount(node.plan) <= _ONLY_KEPT


def _plan_types() -> tuple[type, ...]:
    cufft = sys.modules.get("cupy.cuda.cufft")
    return (cufft.Plan1d, cufft.PlanNd) if cufft else ()


def drop_plans(lies_in_pool: Callable[[int], bool]) -> None:
    """Drop every thread's cached plans that have a work area in the pool."""
    own = _own_cache()

    def lies_there(plan: Any) -> bool:
        return any(lies_in_pool(area.ptr) for area in _work_areas(plan))

    plans = (plan for kind in _plan_types() for plan in instances(kind))
    if gc.get_freeze_count() and any(map(lies_there, plans)):
        gc.unfreeze()  # Frozen objects are hidden, and one may be another thread's cache.

    for cache in {own, *instances(type(own))}:
        for key, node in list(cache):
            if lies_there(node.plan):
                del cache[key]
                # Without the GIL, another thread's plan would live until that thread woke.
                if _is_only_cached(node):
                    _free_work_areas(node.plan)


def addresses() -> list[int]:
    """Return the addresses of the work areas that `drop` would free."""
    nodes = [node for _, node in _own_cache()]
    only_cached = filter(_is_only_cached, nodes)
    return [area.ptr for node in only_cached for area in _work_areas(node.plan)]


def drop() -> None:
    """Drop this thread's cached plans that have work areas. `clear` would run the collector."""
    for key, node in [] if _exiting else list(cache := _own_cache()):
        if _work_areas(node.plan):
            del cache[key]


def _note_exit() -> None:
    global _exiting
    _exiting = True


# CuPy takes its caches apart in weakref's exit handler, and reading one after that crashes.
# The last handler to be registered runs first, so have weakref register its own now.
weakref.finalize(_note_exit, int).detach()
atexit.register(_note_exit)
