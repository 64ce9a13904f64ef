"""The model, put together. All of it runs under the lock of the native library."""

from allocator.sim import _libcuda
from allocator.sim._captures import CaptureRules
from allocator.sim._commands import Commands
from allocator.sim._contexts import Contexts, Thread
from allocator.sim._devices import Device, Usage
from allocator.sim._errors import Status, require
from allocator.sim._events import Events
from allocator.sim._functions import Functions
from allocator.sim._graphs import Graphs
from allocator.sim._ipc_memory import IpcMemory
from allocator.sim._memory import Memory
from allocator.sim._monitor import Monitor
from allocator.sim._regions import MemoryMap
from allocator.sim._streams import Streams
from allocator.sim._user_objects import UserObjects
from allocator.sim._virtual import VirtualMemory
from allocator.sim._work import Scheduler


class Machine:
    def __init__(self, capacity: int, devices: int, strict: bool, driver_version: int) -> None:
        self.driver_version = driver_version
        self.locked = _libcuda.locked
        self.usage = Usage()
        self.devices = [
            Device(index=i, capacity=capacity, total=self.usage) for i in range(devices)
        ]
        self.monitor = monitor = Monitor(strict)
        self.contexts = contexts = Contexts(self.devices, monitor)
        memory_map = MemoryMap(strict)
        rules = self.rules = CaptureRules(monitor, contexts)
        self.scheduler = scheduler = Scheduler(monitor, contexts, memory_map)
        self.functions = Functions(monitor)
        self.user_objects = UserObjects(monitor, contexts)
        self.graphs = Graphs(monitor, scheduler, rules, self.user_objects)
        self.streams = Streams(monitor, contexts, scheduler, rules, self.graphs)
        self.events = Events(monitor, contexts, scheduler, rules, self.streams)
        self.memory = Memory(monitor, contexts, scheduler, rules, memory_map)
        self.ipc_memory = IpcMemory(monitor, contexts, scheduler, rules, memory_map, self.memory)
        self.virtual = VirtualMemory(monitor, contexts, rules, memory_map, self.memory)
        self.commands = Commands(contexts, scheduler, self.streams, memory_map)

    def enter(self, name: str) -> Thread:
        """Begin the CUDA call `name`."""
        self.monitor.admit(name)
        thread = self.contexts.thread()
        if thread.callback:
            self.monitor.forbid(f"{name} called from {thread.callback}")
        if self.user_objects.waiting:
            self.user_objects.count_call()
        return thread

    def create_context(self, device: int) -> int:
        context = self.contexts.add(self.contexts.device(device))
        self.streams.open_context(context)
        self.contexts.push(context.handle)
        return context.handle

    def destroy_context(self, handle: int) -> None:
        """Wait for a context's work, then destroy it with its streams, events and allocations."""
        require(handle)
        context = self.contexts.resolve(handle)
        require(not context.is_primary, Status.INVALID_CONTEXT)
        self.streams.synchronize_context(handle)
        self.contexts.remove(context)
        self.streams.close_context(context)
        self.events.close_context(context)
        self.memory.close_context(context)
