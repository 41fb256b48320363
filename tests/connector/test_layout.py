import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_connector.layout.fingerprint import check_fingerprint, make_fingerprint
from baton_connector.layout.pages import Selection
from baton_connector.layout.plan import plan_reads
from baton_connector.transport.chunks import cut_into_chunks
from baton_connector.wire.failure import TransferError
from baton_connector.wire.messages import Piece, RankInfo
from tests.support.caches import Cache


def ranks(count, **shape):
    caches = [Cache(0, rank, count, **{"head_bytes": 8, **shape}) for rank in range(count)]
    return [RankInfo(str(i), (), c.memory.layers) for i, c in enumerate(caches)]


def first_layer(plan):
    return [(rank.rank_id, pieces[0].first_head, pieces[0].num_heads) for rank, pieces in plan]


def test_a_rank_reads_just_its_own_heads():
    assert first_layer(plan_reads(ranks(2)[1].layers, ranks(1), 1)) == [("0", 2, 2)]
    assert first_layer(plan_reads(ranks(1)[0].layers, ranks(2), 0)) == [("0", 0, 2), ("1", 2, 2)]


def test_readers_spread_over_ranks_that_hold_the_same_head():
    both = ranks(2, heads=1)
    assert [first_layer(plan_reads(both[r].layers, both, r)) for r in (0, 1)] == [
        [("0", 0, 1)],
        [("1", 0, 1)],
    ]


def test_heads_of_another_size_are_not_planned():
    with pytest.raises(TransferError, match=r"head 0 of layer\.0 in 8 bytes"):
        plan_reads(ranks(1)[0].layers, ranks(1, head_bytes=16), 0)


@pytest.mark.parametrize(
    ("piece", "block_id"),
    [
        (Piece("no such layer", 2, 1), 1),
        (Piece("layer.0", 1, 2), 1),
        (Piece("layer.0", 3, 2), 1),
        (Piece("layer.0", 2, 2), 0),
        (Piece("layer.0", 2, 2), 8),
    ],
)
def test_a_selection_cannot_leave_the_ranks_cache_or_touch_the_null_block(piece, block_id):
    memory = Cache(0, rank=1, ranks=2, head_bytes=8).memory
    assert memory.measure(Selection([Piece("layer.0", 2, 2)], [[1, 7]])) == 32
    with pytest.raises(TransferError):
        memory.measure(Selection([piece], [[block_id]]))


@given(st.lists(st.binary(max_size=30), max_size=8), st.integers(1, 40))
def test_chunks_end_at_the_same_places_however_memory_is_cut_up(parts, size):
    whole = b"".join(parts)
    chunks = [b"".join(chunk) for chunk in cut_into_chunks(map(memoryview, parts), size)]
    assert chunks == [whole[start : start + size] for start in range(0, len(whole), size)]


def test_a_fingerprint_mismatch_gives_both_values_and_the_fix():
    ours = make_fingerprint(block_size=128, rope={"a": 1, "b": "x" * 99})
    check_fingerprint(ours, make_fingerprint(rope={"b": "x" * 99, "a": 1}, block_size=128))
    with pytest.raises(TransferError, match=r"'128' here and '16' on .* same --block-size"):
        check_fingerprint(ours, {**ours, "block_size": "16"})
    with pytest.raises(TransferError, match="added_later"):
        check_fingerprint(ours, {**ours, "added_later": "1"})
