import json

import pytest

from tests.internals import command_line, read_trace


@pytest.fixture
def read(tmp_path):
    """Read text or bytes as a trace file."""

    def read(content, name="trace.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, **options)

    return read


@pytest.fixture
def replay(sim, capsys):
    """The `replay` command, in this process. Gives our pool's result."""

    def replay(path, *flags):
        status = command_line(["replay", str(path), "--json", *flags])
        ours = json.loads(capsys.readouterr().out)["results"][0]
        assert status == bool(ours["error"] and {"--sim", "--limit"} & set(flags))
        return ours

    return replay
