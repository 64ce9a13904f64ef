import contextlib
import os
import random
from fractions import Fraction

import cupy
import numpy
import pytest

import allocator
from tests.internals import Options, parse_conf, parse_options
from tests.support import GiB, MiB


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (0, 0),
        (1, 1),
        (numpy.int64(4096), 4096),
        (2e9, 2 * 10**9),
        (0.8, Fraction(4, 5)),
        (numpy.float32(0.5), Fraction(1, 2)),
        (1.0, Fraction(1)),
        ("0.8", Fraction(4, 5)),
        (" 80 % ", Fraction(4, 5)),
        ("100%", Fraction(1)),
        ("0%", 0),
        ("1073741824", GiB),
        ("1_000", 1000),
        ("1e9", 10**9),
        ("2GiB", 2 * GiB),
        ("2 gb", 2 * 10**9),
        ("1.5\N{NO-BREAK SPACE}GB", 15 * 10**8),
        ("512mi", 512 * MiB),
        ("4G", 4 * 10**9),
        ("1 byte", 1),
        ("None", 0),
    ],
)
def test_sizes_as_people_write_them(given, meant):
    limit = parse_options({"limit": given})["limit"]
    assert (limit, type(limit)) == (meant, type(meant))


@pytest.mark.parametrize(
    "given",
    [-1, 1.5, True, float("nan"), float("inf"), 2**64, "", "101%", "2 GiBs", "1,5GB", "0.5b", [1]],
)
def test_a_bad_size_names_the_option_the_value_and_what_is_accepted(given):
    with pytest.raises(ValueError, match=r"^max_cache must be .*'80%'.*'2GiB'") as caught:
        allocator.CachingPool(max_cache=given)
    assert str(caught.value).endswith(repr(given))


@pytest.mark.parametrize(
    "text",
    [
        "limit:80%,expandable:true,max_fragments:3",
        " Limit : 80 % , EXPANDABLE : True , max-fragments : 3 , ",
        '"limit=0.8;expandable=1;max_fragments=3"\r\n',
        "limit:1GiB,limit:'80%',expandable:on,max fragments:3",
    ],
)
def test_the_variable_as_people_type_it(text):
    assert parse_conf(text) == {"limit": Fraction(4, 5), "expandable": True, "max_fragments": 3}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("expandable", "expected option:value.*'expandable'"),
        ("expandable_segments:True", "did you mean 'expandable'.*the options are limit, "),
        ("share_streams:maybe", "share_streams must be true or false.*'maybe'"),
        ("max_fragments:-1", "max_fragments must be a whole number"),
        ("limit:1,5GB", "'5GB'"),
    ],
)
def test_a_bad_variable_raises_at_once_and_is_named(monkeypatch, text, words):
    monkeypatch.setenv("CUPY_ALLOCATOR_CONF", text)
    with pytest.raises(ValueError, match=f"^CUPY_ALLOCATOR_CONF: .*{words}"):
        allocator.install()
    assert not allocator.is_installed()


def test_code_outranks_the_variable_which_outranks_cupys(monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "50%")
    assert allocator.CachingPool().get_limit() == cupy.cuda.runtime.memGetInfo()[1] // 2
    monkeypatch.setenv("CUPY_ALLOCATOR_CONF", "limit:2GiB")
    assert allocator.CachingPool().get_limit() == 2 * GiB
    assert allocator.CachingPool(limit=GiB).get_limit() == GiB


def test_random_text_is_read_or_refused_with_a_value_error():
    rng = random.Random(0)
    names = [*vars(Options()), "LIMIT", "x"]
    words = [*":=,; '\"%._-e\0\n\N{SUPERSCRIPT TWO}\N{ARABIC-INDIC DIGIT ONE}", "GiB", "b", "true"]
    words += ["0", "1", "80", "9" * 30, "9" * 5000, "e99", "none", "nan", "\ud800"]
    accepted = 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", "5000"))):
        text = f"{rng.choice(names)}:{''.join(rng.choices(words, k=rng.randrange(5)))}"
        with contextlib.suppress(ValueError):
            options = Options(**parse_conf(text))
            assert 0 <= options.limit < 2**64
            assert not isinstance(options.limit, Fraction) or options.limit <= 1
            accepted += 1
    assert accepted > 20
