import pytest

from tests.peers import Peer


@pytest.fixture(scope="package")
def lasting_reader():
    with Peer() as peer:
        peer("import os; kept = set(globals()) | {'kept'}")
        yield peer


@pytest.fixture
def reader(lasting_reader):
    yield lasting_reader
    lasting_reader("for name in set(globals()) - kept: del globals()[name]")
    assert lasting_reader("sim.violations if sim else []") == []
