"""CuPy's streams. csrc/clients/cupy_streams.c reports them, and calls the steps here only where a
capture is open, or may be."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ... import _core
from ..._cuda import driver
from ..._cuda.cupy import runtime
from ..._cuda.streams import PER_THREAD, Place, current_streams
from ..._device import captures
from ..._device.device import Device, devices, get_device
from . import private

_Method = Callable[..., Any]


def default_stream() -> int:
    """The handle that CuPy works on while its null stream is current."""
    if ask := private.parts().default_stream_ptr:
        return PER_THREAD if ask() == PER_THREAD else 0
    return PER_THREAD if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", 0)) else 0


def report_current() -> Place:
    driver.start()
    return Place(*_core.cupy_place())


def device_of(stream: Any) -> Device:
    return get_device(stream.device_id if stream.device_id >= 0 else runtime.getDevice())


def adopt(stream: Any) -> None:
    """Track a stream from before `install()`, if dropping it destroys its handle."""
    fields = vars(stream)
    if fields.get("device_id", -1) >= 0 and fields.get("_foreign_stream_ref") is None:
        _core.track_stream(stream.device_id, fields["ptr"])


def forget_all() -> None:
    """Stop following streams and captures, and destroy the streams that were dropped already."""
    for capture in captures.open_now():
        capture.close()
    _core.forget_streams()
    for index in list(devices):
        _core.notify(index)


def _before_switch(stream: Any) -> None:
    """Scan and leave the current external streams, whose handles may not outlive the switch."""
    external = {i: k for i, k in current_streams().items() if k > 0 and not _core.is_tracked(k)}
    try:
        for index, key in external.items():
            # Asking fails for another device's stream, on which CuPy cannot have launched anything.
            with suppress(runtime.CUDARuntimeError), driver.relaxed(index):
                if (capture := captures.on_stream(index, key)) and capture.external:
                    capture.scan(key)
    finally:
        with ExitStack() as locks:
            for index in sorted(external):  # Another thread may be asking the stream.
                locks.enter_context(get_device(index).lock)
            _core.leave_external_streams()


def _after_switch(stream: Any, result: Any, error: BaseException | None = None) -> Any:
    """Look for other libraries' captures now, since one may use arrays without allocating."""
    if error:
        raise error
    captures.at(report_current())
    for capture in captures.open_now(_core.thread_serial()):
        if capture.external:
            device = get_device(capture.device)
            with device.locked():
                device.scan(capture)
            if not (_core.is_tracked(capture.stream) or capture.still_open()):
                capture.close()
    return result


def _after_enter(stream: Any, *outcome: Any) -> Any:
    try:
        return _after_switch(stream, *outcome)
    except BaseException:
        _core.leave_external_streams()
        inspect.unwrap(type(stream).__exit__)(stream, None, None, None)
        with suppress(RuntimeError):
            report_current()
        raise


def _drop_later(stream: Any) -> None:
    get_device(stream.device_id).dropped.append((vars(stream)["ptr"], runtime.streamDestroy))
    _core.notify(stream.device_id)


# The stream methods that C replaces, each with the Python steps that it may call before and after.
IN_C: dict[str, tuple[_Method, ...]] = {
    "__init__": (),
    "__del__": (_drop_later,),
    "__enter__": (_before_switch, _after_enter),
    "__exit__": (_before_switch, _after_switch),
    "use": (_before_switch, _after_switch),
    "synchronize": (),
    "record": (),
    "wait_event": (),
}
