"""A second process on this suite's kind of device, which runs the code that it is sent."""

import multiprocessing
import textwrap
import traceback

import allocator.sim


def _serve(pipe, simulated, strict, prelude):
    names = {"sim": allocator.sim.install(devices=2, strict=strict) if simulated else None}
    exec(prelude, names)
    while True:
        code, given = pipe.recv()
        names.update(given, result=None)
        del given
        try:
            try:
                compiled = compile(f"result = ({code}\n)", "<sent>", "exec")
            except SyntaxError:
                compiled = code
            exec(compiled, names)
            pipe.send((names.pop("result"), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class PeerError(Exception):
    pass


class Peer:
    """It has not called `install()`."""

    def __init__(
        self, prelude="import allocator, pickle; from tests.support import *", strict=True
    ):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, bool(allocator.sim.current()), strict, prelude
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, code, **given):
        """Runs statements, or returns an expression's value."""
        self._pipe.send((textwrap.dedent(code), given))
        result, error = self._pipe.recv()
        if error:
            raise PeerError(error)
        return result

    def exit(self):
        self._pipe.send(("raise SystemExit", {}))
        self.process.join()

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()
