import pytest

from tests.internals import Result, advise

_USUAL = Result("", 0, 10.0, {0: 1000}, 500, 1, 0, 0, 1, installs=False, bypassed=False)
_LESS, _LEAST = {"held_on": {0: 700}}, {"held_on": {0: 550}}
_FAILED, _FULL = {"exit_status": 3}, {"exit_status": 1, "ooms": 1}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{}, {"held_on": {0: 1150}}, {"held_on": {0: 970}}], "Keep CuPy's pool"),
        ([{}, _LESS, {"held_on": {0: 690}}], "Use allocator.install():"),
        ([{}, _LESS, _LEAST], "Use allocator.install(expandable=True):"),
        ([{}, _LESS, _LEAST | _FAILED], "Use allocator.install():"),
        ([{}, _LESS, _LEAST | {"seconds": 20}], "Use allocator.install():"),
        ([{}, _LESS | {"seconds": 20}, {}], "Use allocator.install() only if memory is short"),
        ([{}, _LESS | {"ooms": 1}, _LEAST | _FULL], "Keep CuPy's pool"),
        ([{}, _LESS | {"live": 200}, {}], "No advice: the runs differ"),
        ([{"held_on": {0: 900, 1: 100}}, {"held_on": {0: 400, 1: 300}}, _FAILED], "Keep CuPy's"),
        ([_FULL, _FULL, {}], "Use allocator.install(expandable=True): it had room"),
        ([_FULL, _FULL, _FULL], "No advice: the program ran out of memory"),
        ([{"ooms": 1}] * 3, "No advice: each run that finished was refused"),
        ([_FAILED, _LESS, _LESS], "No advice: the run on CuPy's pool failed"),
        ([_FAILED | {"installs": True}, {}, {}], "No advice: the program calls install()"),
        ([_FAILED, _FAILED | _LESS, _FAILED], "No advice: no run exited with status 0"),
    ],
)
def test_advice(changes, expected):
    named = zip(["cupy", "default", "expandable"], changes, strict=True)
    results = [_USUAL._replace(allocator=name, **change) for name, change in named]
    assert advise(results, timed=True).startswith(expected)
