"""Replacing what a signal does by default, unseen by the program."""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

_REPEAT_SECONDS = 0.05


class DefaultActions:
    """Runs `actions` on signals that the program leaves at, or sets back to, `SIG_DFL`.

    The program is told `SIG_DFL`, so that it neither chains to an action nor defers to one.
    """

    def __init__(self, actions: Mapping[int, Callable[[], None]]) -> None:
        self._actions = actions
        self._set_handler, get_handler = signal.signal, signal.getsignal
        self._may_repeat = get_handler(signal.SIGTERM) == signal.SIG_DFL
        self._asked_to_repeat = self._repeating = False
        self._forking = threading.local()
        for number in actions:
            if get_handler(number) == signal.SIG_DFL:
                self._set_handler(number, self._act)
        signal.signal = self._set_or_restore
        signal.getsignal = lambda signalnum: self._hidden(get_handler(signalnum))
        os.register_at_fork(
            before=self._hold, after_in_parent=self._release, after_in_child=self._release_in_child
        )

    def die_of(self, number: int) -> None:
        self._set_handler(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process outlives signals it does not handle.

    def repeat_sigterm(self) -> None:
        """From now on, resend any SIGTERM to the main thread until its action has begun.

        Python sleeps through a signal that comes just before it blocks. That is when a pool
        terminates its workers, for which it then waits for ever.
        """
        self._asked_to_repeat = True
        if self._repeating or not self._may_repeat:
            return
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)  # An event loop owns it, and wakes the main thread.
            os.close(reading)
            os.close(writing)
            return
        self._repeating = True
        arguments = reading, threading.get_ident()
        threading.Thread(target=self._repeat, args=arguments, daemon=True).start()

    def _repeat(self, reading: int, main_thread: int) -> None:
        while signal.SIGTERM not in os.read(reading, 256):
            pass
        while self._may_repeat:
            signal.pthread_kill(main_thread, signal.SIGTERM)
            time.sleep(_REPEAT_SECONDS)

    def _act(self, number: int, frame: object) -> None:
        self._may_repeat &= number != signal.SIGTERM
        self._actions[number]()

    def _hidden(self, handler: Any) -> Any:
        return signal.SIG_DFL if handler == self._act else handler

    def _set_or_restore(self, signalnum: int, handler: Any) -> Any:
        restores = signalnum in self._actions and handler == signal.SIG_DFL
        previous = self._set_handler(signalnum, self._act if restores else handler)
        if signalnum == signal.SIGTERM:
            # A SIGTERM that the program's handler took may still be in the pipe.
            self._may_repeat = restores and (self._may_repeat or not self._repeating)
            if self._asked_to_repeat:
                self.repeat_sigterm()
        return self._hidden(previous)

    def _hold(self) -> None:
        """Block the signals during a fork, since Python drops any that reach a starting child."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._actions.keys())

    def _release(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _release_in_child(self) -> None:
        if self._repeating:
            signal.set_wakeup_fd(-1)
        self._asked_to_repeat = self._repeating = False
        self._release()
