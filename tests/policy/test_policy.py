"""The rules for sizing, release and pages, with no device."""

import pytest

from tests.internals import page_sizes, release_policy, segment_sizes

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("size", "has_outgrown", "spare", "expected"),
    [
        (512, False, 0, 2 * MiB),
        (3 * MiB, False, GiB, 6 * MiB),
        (3 * MiB, False, 0, 4 * MiB),
        (8 * MiB, False, GiB, 8 * MiB),
        (GiB + 1, False, GiB, GiB + 2 * MiB),
        (GiB + 1, True, GiB, GiB + 64 * MiB),
        (GiB + 1, True, MiB, GiB + 2 * MiB),
    ],
)
def test_segment_sizes(size, has_outgrown, spare, expected):
    unpadded = segment_sizes.unpadded_size(size, has_limit=False)
    assert segment_sizes.segment_size(size, has_outgrown, unpadded, spare) == expected


def test_under_a_limit_a_segment_is_exact_once_the_padding_is_spent():
    size = 3 * MiB + 512
    assert (
        segment_sizes.segment_size(
            size, False, segment_sizes.unpadded_size(size, has_limit=True), 0
        )
        == size
    )


def test_a_growing_array_gets_no_more_room_than_the_credit_covers():
    sizes = [segment_sizes.room_to_grow(400 * MiB, credit) for credit in (0, 10 * MiB, GiB)]
    assert sizes == [400 * MiB, 410 * MiB, 500 * MiB]


def test_only_a_release_that_takes_far_longer_than_its_size_explains_starts_a_pause():
    pause = release_policy.pause_after
    assert pause(0.05, 40 * GiB, is_pinned=False) == pause(0.3, GiB, is_pinned=True) == 0
    assert pause(0.3, GiB, is_pinned=False) == 300


def test_looks_at_a_busy_device_become_rare_but_never_stop():
    gaps = [release_policy.frees_until_next_look(failed) for failed in range(100)]
    assert gaps == sorted(gaps)
    assert (gaps[0], gaps[-1]) == (1, 256)


def test_pages_follow_the_request_within_bounds():
    sizes = [
        page_sizes.page_size(size, 2 * MiB) // MiB
        for size in (9 * MiB, 16 * MiB, 64 * MiB, 1500 * MiB, 64 * GiB)
    ]
    assert sizes == [8, 16, 32, 128, 256]


def test_gaps_are_filled_with_idle_pages_that_fit_and_then_with_new_ones():
    pages = page_sizes.lay_out([(0, 6), (10, 9)], overhang=0, idle=[8, 4], wanted=99, page_size=2)
    assert list(pages) == [(0, 4, 1), (4, 2, None), (10, 8, 0), (18, 1, None)]


def test_a_moved_page_may_reach_past_the_last_gap():
    assert list(page_sizes.lay_out([(0, 6)], 2, [8], 6, 4)) == [(0, 8, 0)]
