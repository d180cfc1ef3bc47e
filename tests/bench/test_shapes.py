import math
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend.bench.shapes import EngineShape, Group, PrefillShape, Shape, evened

LENGTHS = st.integers(1, 200_000) | st.integers(1, 200).map(lambda count: count * 1024)
GROUPS = st.builds(lambda requests, *ends: Group(requests, *sorted(ends)), st.integers(1, 50), LENGTHS, LENGTHS)


@given(st.lists(GROUPS, min_size=1, max_size=3))
def test_a_shape_survives_its_text_and_draws_within_its_ranges(groups):
    shape = Shape(tuple(groups))
    parsed = Shape.parse(str(shape).upper().replace("+", " + "))
    lengths = shape.lengths()
    assert (parsed, parsed.lengths()) == (shape, lengths)
    owners = [group for group in groups for _ in range(group.requests)]
    assert all(group.shortest <= length <= group.longest for group, length in zip(owners, lengths, strict=True))
    even = evened(lengths)
    assert (len(even), sum(even)) == (shape.requests, sum(lengths))
    assert max(even) - min(even) <= 1


def test_sums_keep_their_order_and_ranges_are_log_uniform():
    assert Shape.parse("1x128k+2x1000").lengths() == [131072, 1000, 1000]
    assert mean(map(math.log2, Shape.parse("4000x128-128k").lengths())) == pytest.approx(12, abs=0.15)


def test_a_prefix_belongs_to_its_group_and_leaves_the_draw_alone():
    shape = PrefillShape.parse("1x512 + 2x64-8K @ 32K")
    assert str(shape) == "1x512+2x64-8k@32k"
    first, second, third = Shape.parse("1x512+2x64-8k").lengths()
    assert (shape.query_lens(), shape.lengths()) == ([first, second, third], [first, second + 32768, third + 32768])


@pytest.mark.parametrize("text", ["1x2k@", "@2k", "1x2k@0", "1x2k@1k-2k", "1x2k@1k@1k"])
def test_a_prefix_is_one_length(text):
    with pytest.raises(ValueError, match="write it like 1x2k, 1x2k@32k"):
        PrefillShape.parse(text)


def test_an_engine_shape_may_fill_the_cache():
    assert [EngineShape.parse(text) for text in ("32x8K", "Full x 100")] == [
        EngineShape(32, 8192),
        EngineShape(None, 100),
    ]
    assert str(EngineShape(None, 16384)) == "fullx16k"


@pytest.mark.parametrize("text", ["", "4", "0x4", "4x0", "4x", "x4", "4x4+", "4x4-", "4x1.5k", "-1x4", "4x" + "9" * 20])
@pytest.mark.parametrize("kind", [Shape, PrefillShape, EngineShape])
def test_anything_else_is_refused_with_an_example(kind, text):
    with pytest.raises(ValueError, match="write it like"):
        kind.parse(text)
