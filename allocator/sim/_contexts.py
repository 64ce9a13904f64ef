"""Primary contexts, and what CUDA remembers about each host thread."""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident

from allocator.sim import _libcuda
from allocator.sim._devices import Device
from allocator.sim._errors import CudaError, Status, require
from allocator.sim._monitor import Monitor

_FIRST_HANDLE = 0xC7C0_0000
_HANDLE_STEP = 0x100


@dataclass(eq=False, slots=True)
class Thread:
    serial: int
    contexts: list[Device] = field(default_factory=list)  # a stack; the last is current
    capture_mode: int = 0
    own_streams: dict[Device, int] = field(default_factory=dict)  # per-thread default streams
    callback: str | None = None  # what it is running, if that forbids CUDA calls
    prepared_devices: set[int] = field(default_factory=set)  # on which CuPy has launched kernels

    def update_mirror(self) -> None:
        """Only the thread itself may call this."""
        if self.contexts:
            device = self.contexts[-1]
            own_stream = self.own_streams.get(device, 0)
            _libcuda.mirror_thread(device.index, True, bool(self.callback), own_stream)
        else:
            _libcuda.mirror_thread(0, False, bool(self.callback), 0)


class Contexts:
    def __init__(self, devices: list[Device], monitor: Monitor) -> None:
        self.devices = devices
        self.on_thread_exit: Callable[[Thread], None] = lambda thread: None
        self._monitor = monitor
        self._by_handle = {self.handle(device): device for device in devices}
        # Not a threading.local, which is emptied before a dying thread's last destructors run.
        self._threads: dict[int, Thread] = {}

    def thread(self) -> Thread:
        thread = self._threads.get(get_ident())
        if thread is None or thread.serial != _libcuda.thread_serial():
            if thread is not None:
                self.on_thread_exit(thread)
            thread = self._threads[get_ident()] = Thread(_libcuda.thread_serial())
        return thread

    def run_callback(self, kind: str | None) -> None:
        """Mark the calling thread as inside a callback, or with None as out of it again."""
        thread = self.thread()
        thread.callback = kind
        thread.update_mirror()

    def device(self, index: int) -> Device:
        require(0 <= index < len(self.devices), Status.INVALID_DEVICE)
        return self.devices[index]

    def current(self) -> Device:
        """The device of the calling thread's context."""
        stack = self.thread().contexts
        if not stack:
            raise CudaError(Status.INVALID_CONTEXT)
        if not stack[-1].has_context:
            raise CudaError(Status.CONTEXT_IS_DESTROYED)
        return stack[-1]

    # The runtime's view

    def bind(self, thread: Thread) -> None:
        """Most runtime calls begin so: a thread that never chose a device gets device 0."""
        if not thread.contexts:
            thread.contexts.append(self.devices[0])
            thread.update_mirror()
        thread.contexts[-1].held_by_runtime = True

    def get_device(self) -> int:
        stack = self.thread().contexts
        return stack[-1].index if stack else 0

    def set_device(self, device: int) -> None:
        chosen = self.device(device)
        chosen.held_by_runtime = True
        self.set_current(self.handle(chosen))

    def can_access_peer(self, device: int, peer: int) -> int:
        return int(self.device(device) is not self.device(peer))

    def enable_peer(self, peer: int) -> None:
        require(peer not in self.current().peers, Status.PEER_ACCESS_ALREADY_ENABLED)
        self.ensure_peer(peer)

    def ensure_peer(self, peer: int) -> None:
        require(self.device(peer) is not self.current(), Status.INVALID_DEVICE)
        self.device(peer).held_by_runtime = True
        self.current().peers.add(peer)

    def disable_peer(self, peer: int) -> None:
        require(peer in self.current().peers, Status.PEER_ACCESS_NOT_ENABLED)
        self.current().peers.remove(peer)

    # The driver's view

    @staticmethod
    def handle(device: Device) -> int:
        return _FIRST_HANDLE + _HANDLE_STEP * device.index

    def resolve(self, context: int) -> Device:
        return self._monitor.look_up(self._by_handle, context, "context")

    def retain(self, index: int) -> int:
        device = self.device(index)
        device.retains += 1
        return self.handle(device)

    def release(self, index: int) -> None:
        device = self.device(index)
        require(device.retains, Status.INVALID_CONTEXT)
        device.retains -= 1

    def get_current(self) -> int:
        stack = self.thread().contexts
        return self.handle(stack[-1]) if stack else 0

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
        device = thread.contexts.pop()
        thread.update_mirror()
        return self.handle(device)
