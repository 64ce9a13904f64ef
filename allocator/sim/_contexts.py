"""Contexts, and what CUDA remembers about each host thread."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from threading import get_ident

from allocator.sim import _libcuda
from allocator.sim._devices import Device
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._monitor import Monitor

_FIRST_HANDLE = 0xC7C0_0000
_HANDLE_STEP = 0x100


@dataclass(eq=False, slots=True)
class Context:
    """A CUDA context, which owns streams and events. A device's contexts share its memory."""

    handle: int
    device: Device
    is_primary: bool
    destroyed: bool = False
    legacy_stream: int = 0  # a handle


@dataclass(eq=False, slots=True)
class Thread:
    serial: int
    contexts: list[Context] = field(default_factory=list)  # a stack; the last is current
    capture_mode: int = 0
    own_streams: dict[Context, int] = field(default_factory=dict)  # per-thread default streams
    callback: str | None = None  # names the running callback, in which CUDA calls are forbidden
    prepared_devices: set[int] = field(default_factory=set)  # on which CuPy has launched kernels

    def update_mirror(self) -> None:
        """Copy this state to C's thread-local mirror. Only the thread itself may call this."""
        if self.contexts:
            context = self.contexts[-1]
            streams = context.legacy_stream, self.own_streams.get(context, 0)
            _libcuda.mirror_thread(context.device.index, bool(self.callback), *streams)
        else:
            _libcuda.mirror_thread(0, bool(self.callback), 0, 0)


class Contexts:
    def __init__(self, devices: list[Device], monitor: Monitor) -> None:
        self.devices = devices
        self.on_thread_exit: Callable[[Thread], None] = lambda thread: None
        self._monitor = monitor
        self._handles = count(_FIRST_HANDLE, _HANDLE_STEP)
        self._by_handle: dict[int, Context] = {}
        self.primary = [self.add(device, is_primary=True) for device in devices]
        # Not a threading.local, which is emptied before a dying thread's last destructors run.
        self._threads: dict[int, Thread] = {}

    def thread(self) -> Thread:
        thread = self._threads.get(get_ident())
        if thread is None or thread.serial != _libcuda.thread_serial():
            if thread is not None:
                self.on_thread_exit(thread)
            thread = self._threads[get_ident()] = Thread(_libcuda.thread_serial())
        return thread

    def mark_in_callback(self, kind: str | None) -> None:
        """Mark the calling thread as inside a callback, or with None as out of it again."""
        thread = self.thread()
        thread.callback = kind
        thread.update_mirror()

    def device(self, index: int) -> Device:
        require(0 <= index < len(self.devices), Status.INVALID_DEVICE)
        return self.devices[index]

    def current(self) -> Context:
        stack = self.thread().contexts
        if not stack:
            raise CudaError(Status.INVALID_CONTEXT)
        context = stack[-1]
        if context.destroyed or (context.is_primary and not context.device.has_context):
            raise CudaError(Status.CONTEXT_IS_DESTROYED)
        return context

    # The runtime's view

    def bind(self, thread: Thread) -> None:
        """Give a thread with no context that of device 0, as most runtime calls do first."""
        if not thread.contexts:
            thread.contexts.append(self.primary[0])
            thread.update_mirror()
        if (context := thread.contexts[-1]).is_primary:
            context.device.held_by_runtime = True

    def get_device(self) -> int:
        stack = self.thread().contexts
        return stack[-1].device.index if stack else 0

    def set_device(self, device: int) -> None:
        self.device(device).held_by_runtime = True
        self.set_current(self.primary[device].handle)

    def can_access_peer(self, device: int, peer: int) -> int:
        return int(self.device(device).can_access(self.device(peer)) and device != peer)

    def enable_peer(self, peer: int) -> None:
        require(peer not in self.current().device.peers, Status.PEER_ACCESS_ALREADY_ENABLED)
        self.ensure_peer(peer)

    def ensure_peer(self, peer: int) -> None:
        user, owner = self.current().device, self.device(peer)
        require(owner is not user, Status.INVALID_DEVICE)
        require(user.can_access(owner), Status.PEER_ACCESS_UNSUPPORTED)
        if peer not in user.peers:
            user.require_room_for({owner})
            owner.held_by_runtime = True
            user.peers.add(peer)
            user.connect(owner, 1)

    def disable_peer(self, peer: int) -> None:
        require(peer in self.current().device.peers, Status.PEER_ACCESS_NOT_ENABLED)
        self.current().device.peers.remove(peer)
        self.current().device.connect(self.device(peer), -1)

    # The driver's view

    def add(self, device: Device, is_primary: bool = False) -> Context:
        handle = next(self._handles)
        context = self._by_handle[handle] = Context(handle, device, is_primary)
        return context

    def remove(self, context: Context) -> None:
        """Destroy a context. It stays current on other threads, whose calls then fail."""
        del self._by_handle[context.handle]
        context.destroyed = True
        if self.get_current() == context.handle:
            self.pop()

    def resolve(self, context: int) -> Context:
        return self._monitor.look_up(self._by_handle, context, "context")

    def retain(self, index: int) -> int:
        self.device(index).retains += 1
        return self.primary[index].handle

    def release(self, index: int) -> None:
        device = self.device(index)
        require(device.retains, Status.INVALID_CONTEXT)
        device.retains -= 1

    def get_current(self) -> int:
        stack = self.thread().contexts
        return stack[-1].handle if stack else 0

    def set_current(self, context: int) -> None:
        thread = self.thread()
        thread.contexts[-1:] = [self.resolve(context)] if context else []
        thread.update_mirror()

    def push(self, context: int) -> None:
        require(context)
        thread = self.thread()
        thread.contexts.append(self.resolve(context))
        thread.update_mirror()

    def pop(self) -> int:
        thread = self.thread()
        require(thread.contexts, Status.INVALID_CONTEXT)
        context = thread.contexts.pop()
        thread.update_mirror()
        return context.handle
