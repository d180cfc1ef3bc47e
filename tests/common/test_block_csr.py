import itertools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend.common.csr import kernels
from fp4_backend.common.csr.ops import block_csr
from fp4_backend.common.csr.table import Selections, most_blocks
from tests.steps import DEVICE


def invert(blocks, block_size, block_counts=None, cu_seqlens=None, kv_lens=None, query_block=1, max_blocks=None):
    """The rows, as lists."""
    batch, tiles, heads, slots = blocks.shape
    query_lens = [tiles * query_block] * batch if cu_seqlens is None else cu_seqlens.diff().tolist()
    counts = torch.as_tensor(slots if block_counts is None else block_counts).expand(batch, tiles, heads)
    chosen, counts = blocks.flatten(0, 1).tolist(), counts.flatten(0, 1).tolist()
    rows, tile = [], 0
    for query_len, kv_len in zip(query_lens, query_lens if kv_lens is None else kv_lens.tolist(), strict=True):
        own_rows = [[] for _ in range(math.ceil(kv_len / block_size) * heads)]
        for first_query in range(0, query_len, query_block):
            position = kv_len - query_len + min(first_query + query_block, query_len) - 1
            for head in range(heads):
                for block in chosen[tile][head][: max(counts[tile][head], 0)]:
                    if 0 <= block * block_size <= position:
                        own_rows[block * heads + head].append(tile)
            tile += 1
        rows += own_rows
    return rows if max_blocks is None else (rows + [[]] * (max_blocks * heads))[: max_blocks * heads]


def rows_of(csr, blocks):
    assert csr.indices.dtype == csr.offsets.dtype == torch.int32
    indices, offsets = csr.indices.tolist(), csr.offsets.tolist()
    assert offsets[0] == 0
    assert offsets == sorted(offsets)
    assert indices[offsets[-1] :] == [-1] * (blocks.numel() - offsets[-1])
    return [sorted(indices[start:stop]) for start, stop in itertools.pairwise(offsets)]


def check(blocks, block_size, **options):
    expected = invert(blocks, block_size, **options)
    assert rows_of(block_csr(blocks, block_size, **options), blocks) == expected
    if isinstance(options.get("block_counts"), torch.Tensor):
        options["block_counts"] = options["block_counts"].to(DEVICE)
    assert rows_of(block_csr(blocks.to(DEVICE), block_size, **options, kernels="triton"), blocks) == expected


def lengths(*numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def running_sums(query_lens, device="cpu"):
    return lengths(0, *itertools.accumulate(query_lens), device=device)


@st.composite
def integers(draw, shape, stop):
    """Numbers from -1 up to `stop` among some junk, in either dtype and any layout."""
    dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    limits = torch.iinfo(dtype)
    junk = [limits.min, limits.max, -7, 1 << (limits.bits // 2)]  # the last is 0 in half the bits
    pool = torch.tensor([*range(-1, stop)] * 4 + junk, dtype=dtype)
    order, step = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
    stored = pool[torch.randint(len(pool), (*[shape[axis] for axis in order], step), generator=generator)]
    return stored[..., -1].permute([order.index(axis) for axis in range(len(shape))])


@st.composite
def calls(draw, varlen):
    block_size, query_block = draw(st.sampled_from([4, 1, 3, 16])), draw(st.sampled_from([1, 1, 2, 5, 8]))
    options = {"query_block": query_block}
    if varlen:
        query_lens = draw(st.lists(st.sampled_from([9, 0, 0, 1, 2, 8, 16, 21]), min_size=1, max_size=6))
        batch, tiles = 1, sum(math.ceil(length / query_block) for length in query_lens) + draw(st.integers(0, 3))
        options["cu_seqlens"] = running_sums(query_lens).to(draw(st.sampled_from([torch.int32, torch.int64])))
    else:
        batch, tiles = draw(st.integers(1, 3)), draw(st.integers(1, 12))
        query_lens = [tiles * query_block] * batch
    kv_lens = query_lens
    if draw(st.booleans()):
        kv_lens = [length + draw(st.integers(0, 40)) for length in query_lens]
        options["kv_lens"] = lengths(*kv_lens).repeat_interleave(2)[::2]
    block_totals = [math.ceil(length / block_size) for length in kv_lens]
    if draw(st.booleans()):
        options["max_blocks"] = sum(block_totals) + draw(st.integers(0, 3))
    shape = batch, tiles, draw(st.integers(1, 3)), draw(st.sampled_from([3, 1, 4, 7, 13]))
    options["block_counts"] = draw(st.none() | st.integers(0, shape[3] + 1) | integers(shape[:3], shape[3] + 2))
    return draw(integers(shape, max(block_totals) + 2)), block_size, options


@pytest.mark.parametrize("varlen", [False, True])
@settings(max_examples=80)
@given(data=st.data())
def test_both_implementations_equal_a_plain_inversion(varlen, data):
    blocks, block_size, options = data.draw(calls(varlen))
    check(blocks, block_size, **options)


def test_tiles_after_a_prefix_by_example():
    blocks = torch.tensor([[0, 1, 2], [2, 2, -1], [0, 1, -1], [0, 0, 0]]).view(1, 4, 1, 3)
    csr = block_csr(blocks, 4, cu_seqlens=lengths(0, 3, 3, 4), kv_lens=lengths(9, 2, 1), query_block=2)
    assert csr.offsets.tolist() == [0, 1, 2, 4, 4, 5]
    assert csr.indices.tolist() == [0, 0, 1, 1, 2] + [-1] * 7


def test_more_slots_than_a_program_is_wide():
    slots = 4 * kernels.SORT_WIDTH.value + 3
    counts = torch.randint(slots // 2, slots, (1, 3, 2))
    check(torch.randint(-1, 700, (1, 3, 2, slots)), 2, block_counts=counts, kv_lens=lengths(1300), query_block=8)


@pytest.mark.parametrize("programs", [1, 256])
def test_more_sequences_and_tiles_than_a_program_is_wide(programs):
    query_lens = torch.randint(0, 6, (2 * kernels.LOCATE_WIDTH.value + 5,))
    blocks = torch.randint(-1, 4, (1, int((query_lens + 1).sum()) // 2, 1, 2))
    with mock.patch.object(kernels, "_MAX_LOCATE_PROGRAMS", programs):
        check(blocks, 3, cu_seqlens=running_sums(query_lens.tolist()), kv_lens=query_lens + 4, query_block=2)


@pytest.mark.parametrize("shape", [(0, 5, 2, 3), (2, 0, 2, 3), (2, 5, 0, 3), (2, 5, 2, 0)])
def test_an_empty_axis(shape):
    check(torch.zeros(shape, dtype=torch.int32), 4)


def test_no_sequences():
    check(torch.zeros(1, 3, 2, 2, dtype=torch.int32), 4, cu_seqlens=lengths(0), kv_lens=lengths())


def test_the_longest_lengths():
    longest, blocks = (1 << 31) - 1, torch.tensor([0, 1, 2]).expand(1, 2, 1, 3)
    check(blocks, 1 << 30, cu_seqlens=lengths(0, longest), kv_lens=lengths(longest), query_block=1 << 30)
    check(blocks, longest, kv_lens=lengths(longest))


def run_unchecked(blocks, cu_seqlens, kv_lens, max_blocks):
    """As with lengths on a GPU, which the host never sees."""
    tensors = blocks.to(DEVICE), None, blocks.shape[3], cu_seqlens.to(DEVICE), kv_lens.to(DEVICE)
    return rows_of(kernels.block_csr(Selections(*tensors, 4, 2, max_blocks)), blocks)


@pytest.mark.parametrize("max_blocks", [0, 2, 5, 7])
def test_the_kernels_drop_blocks_past_max_blocks(max_blocks):
    blocks, cu_seqlens, kv_lens = torch.randint(-1, 6, (1, 7, 2, 5)), lengths(0, 5, 8, 12), lengths(20, 13, 9)
    expected = invert(blocks, 4, None, cu_seqlens, kv_lens, 2, max_blocks)
    assert run_unchecked(blocks, cu_seqlens, kv_lens, max_blocks) == expected


@given(cu_seqlens=integers((5,), 12), kv_lens=integers((4,), 20))
def test_the_kernels_give_a_well_formed_result_for_any_lengths(cu_seqlens, kv_lens):
    rows = run_unchecked(torch.randint(-1, 9, (1, 6, 2, 5)), cu_seqlens.contiguous(), kv_lens.contiguous(), 6)
    assert set(itertools.chain(*rows)) <= set(range(6))


@settings(max_examples=200)
@given(st.lists(st.integers(0, 40)), st.integers(1, 9), st.integers(1, 17))
def test_the_bound_from_shapes_covers_any_lengths(query_lens, query_block, block_size):
    tiles, blocks = (sum(math.ceil(length / size) for length in query_lens) for size in (query_block, block_size))
    assert most_blocks(tiles, len(query_lens), query_block, block_size) >= blocks


BLOCKS = torch.zeros(1, 6, 2, 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_indices": [[0]]}, "block_indices must be an int32 or int64 tensor"),
        ({"block_indices": BLOCKS.float()}, "block_indices must be int32 or int64"),
        ({"block_indices": BLOCKS[0]}, r"\[batch, tokens, heads, slots\]"),
        ({"block_indices": BLOCKS.to("meta")}, "not supported"),
        ({"block_indices": BLOCKS.expand(1 << 27, -1, -1, -1)}, "split the batch"),
        ({"block_size": 0}, "block_size must be a whole number from 1"),
        ({"block_size": 4.0}, "block_size must be a whole number"),
        ({"block_size": 1 << 31}, "block_size must be a whole number"),
        ({"query_block": True}, "query_block must be a whole number"),
        ({"query_block": 1 << 30}, "lower query_block"),
        ({"block_counts": -1}, "block_counts must be a whole number from 0"),
        ({"block_counts": BLOCKS}, r"shape \[1, 6, 2\]"),
        ({"block_counts": BLOCKS[..., 0].bool()}, "block_counts must be int32 or int64"),
        ({"block_counts": BLOCKS[..., 0].to("meta")}, "block_counts is on meta"),
        ({"cu_seqlens": [0, 6]}, "cu_seqlens must be an int32 or int64 tensor"),
        ({"cu_seqlens": lengths()}, "cu_seqlens is empty"),
        ({"cu_seqlens": lengths(0, 6)[None]}, "cu_seqlens must have one axis"),
        ({"cu_seqlens": lengths(0, 6, device="meta")}, "cu_seqlens is on meta"),
        ({"cu_seqlens": lengths(0, 6), "block_indices": BLOCKS.expand(2, -1, -1, -1)}, "batch must be 1"),
        ({"cu_seqlens": lengths(1, 6)}, "start at 0"),
        ({"cu_seqlens": lengths(0, 4, 3)}, "never decrease"),
        ({"cu_seqlens": torch.tensor([0, 1 << 31])}, "fit int32"),
        ({"cu_seqlens": lengths(0, 5, 12), "query_block": 2}, "needs 7 entries"),
        ({"kv_lens": lengths(6, 6)}, "one length a sequence"),
        ({"kv_lens": lengths(5)}, "at least each sequence's number of queries"),
        ({"kv_lens": lengths(4, 1), "cu_seqlens": lengths(0, 4, 6)}, "at least each sequence's number of queries"),
        ({"kv_lens": torch.tensor([1 << 31])}, "kv_lens must fit int32"),
        ({"kv_lens": lengths(1 << 30), "block_size": 1}, "more rows than int32"),
        ({"max_blocks": -1}, "max_blocks must be a whole number"),
        ({"max_blocks": 1}, "have 2 blocks, but max_blocks is 1"),
        ({"max_blocks": 2, "kv_lens": lengths(9)}, "have 3 blocks"),
        ({"max_blocks": 2, "cu_seqlens": lengths(0, 1, 6)}, "have 3 blocks"),
        ({"max_blocks": 1 << 30}, "more rows than int32"),
        ({"kernels": "fast"}, "kernels"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        block_csr(**{"block_indices": BLOCKS, "block_size": 4, **changes})


def step_on_gpu(query_lens, prefixes):
    kv_lens = lengths(*map(sum, zip(query_lens, prefixes, strict=True)), device="cuda")
    return torch.randint(-1, 40, (1, 50, 4, 700), device="cuda").int(), running_sums(query_lens, "cuda"), kv_lens


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["dense", "bounded by shapes", "bounded by max_blocks", "lengths on the CPU"])
def test_the_host_does_not_wait_for_the_gpu(form):
    blocks, cu_seqlens, kv_lens = step_on_gpu([100, 0, 250], [300, 20, 0])
    options = {
        "dense": {},
        "bounded by shapes": {"cu_seqlens": cu_seqlens},
        "bounded by max_blocks": {"cu_seqlens": cu_seqlens, "kv_lens": kv_lens, "max_blocks": 60},
        "lengths on the CPU": {"cu_seqlens": cu_seqlens.cpu(), "kv_lens": kv_lens.cpu()},
    }[form]
    block_csr(blocks, 16, query_block=8, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        csr = block_csr(blocks, 16, query_block=8, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    rows, expected = rows_of(csr, blocks), invert(blocks, 16, query_block=8, **options)
    assert rows[: len(expected)] == expected
    assert not any(rows[len(expected) :])


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_selections_and_lengths():
    blocks, cu_seqlens, kv_lens = inputs = step_on_gpu([100, 0, 250], [300, 20, 0])
    options = {"cu_seqlens": cu_seqlens, "kv_lens": kv_lens, "query_block": 8, "max_blocks": 80}
    block_csr(blocks, 16, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        csr = block_csr(blocks, 16, **options)
    for step in ([7, 300, 1], [500, 0, 90]), ([0, 0, 33], [0, 0, 100]):
        for tensor, changed in zip(inputs, step_on_gpu(*step), strict=True):
            tensor.copy_(changed)
        graph.replay()
        assert rows_of(csr, blocks) == invert(blocks, 16, **options)


@pytest.mark.gpu
def test_kv_lens_on_a_gpu_are_read_unless_a_graph_is_captured():
    blocks, cu_seqlens, kv_lens = step_on_gpu([100, 0, 250], [300, 20, 0])
    options = {"cu_seqlens": cu_seqlens, "kv_lens": kv_lens, "query_block": 8}
    assert rows_of(block_csr(blocks, 16, **options), blocks) == invert(blocks, 16, **options)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        block_csr(blocks, 16, **options, max_blocks=60)
        with pytest.raises(ValueError, match="give max_blocks"):
            block_csr(blocks, 16, **options)
        with pytest.raises(ValueError, match="cannot read kv_lens from the CPU"):
            block_csr(blocks, 16, **options | {"kv_lens": lengths(400, 20, 250)})
