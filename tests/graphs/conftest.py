from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import allocator
from tests.support import ForeignGraph, external_stream, new_stream

MODES = {"global": 0, "thread_local": 1, "relaxed": 2}


@contextmanager
def _ours(mode):
    with allocator.capture(mode=mode) as graph:
        yield graph


@contextmanager
def _cupys(mode):
    graphs = []
    with new_stream() as stream:
        stream.begin_capture(MODES[mode])
        try:
            yield SimpleNamespace(launch=lambda on=None: graphs[0].launch(on), close=graphs.clear)
        finally:
            graphs.append(stream.end_capture())


@contextmanager
def _anothers(mode):
    with external_stream() as stream, ForeignGraph(stream, MODES[mode]) as graph, stream:
        yield graph


@contextmanager
def _anothers_on_cupys_stream(mode):
    with new_stream() as stream, ForeignGraph(stream, MODES[mode]) as graph:
        yield graph


@pytest.fixture(params=[_ours, _cupys, _anothers, _anothers_on_cupys_stream])
def capturing(request):
    """Each way to capture, as a context that gives something to launch and close."""
    return lambda mode="global": request.param(mode)
