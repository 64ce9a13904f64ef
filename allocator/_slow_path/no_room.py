"""What follows when a request finds no room: recovery, then overflow, and then the error."""

from .. import _core
from . import explanation, overflow
from .recovery import Attempts, CacheInTheWay, recover
from .request import BulkRequest, Request


def meet(request: BulkRequest) -> None:
    """Get the memory for a bulk request, with recovery if need be, or raise."""
    with request.device.locked():
        if request.take() or request.grow():
            return
    recover_or_explain(request)


def recover_or_explain(request: Request) -> _core.Block:
    attempts = Attempts()
    try:
        if block := recover(request, attempts) or overflow.serve(request):
            return block
    except CacheInTheWay:
        raise explanation.cache_limit(request) from None
    with request.device.locked():
        raise explanation.out_of_memory(request, attempts)
