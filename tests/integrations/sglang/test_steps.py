"""SGLang's batches as ours, and what a CUDA graph would read of them. These need no SGLang."""

from types import SimpleNamespace

import pytest
import torch

from fp4_backend import AttentionLayer, PagedBatch, StepPlanner
from fp4_backend.integrations.sglang.settings import OPTIONS_VARIABLE, given_options
from fp4_backend.integrations.sglang.steps import Steps, read_requests
from tests.models import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"
PAGES = torch.tensor([[0, 0, 0], [5, 2, 7], [1, 4, 3]])  # SGLang's row 0 is for padding
TABLE = (PAGES[:, :, None] * 64 + torch.arange(64)).flatten(1).int().to(DEVICE)
TABLE[0] = 0


def forward_batch(mode, rows, lens, written, padding=0, **fields):
    """Each request writes the positions in `written`. A graph's padding has a length of 1."""
    slots = [TABLE[row, positions] for row, positions in zip(rows, written, strict=True)]
    lens = torch.tensor(lens + [1] * padding)
    return SimpleNamespace(
        forward_mode=SimpleNamespace(
            is_target_verify=lambda: mode == "verify", is_decode_or_idle=lambda: mode == "decode"
        ),
        batch_size=len(lens),
        num_padding=padding,
        req_pool_indices=torch.tensor(rows + [0] * padding, device=DEVICE),
        seq_lens=lens.to(DEVICE),
        seq_lens_cpu=lens,
        out_cache_loc=torch.cat(slots).long(),
        **fields,
    )


def new_layer():
    layer = AttentionLayer(
        2, 1, 64, max_requests=4, device=DEVICE, options={"kernels": "auto" if HAS_GPU else "triton"}
    )
    planner = StepPlanner([layer])
    return layer, layer.allocate_cache(8, planner.ring), Steps(planner, TABLE, None)


def rows_of(tokens):
    return torch.randn(tokens, 4, 64, device=DEVICE).bfloat16().split([2, 1, 1], 1)


@pytest.mark.parametrize(
    ("batch", "drafting", "query_lens", "kv_lens"),
    [
        (forward_batch("decode", [2, 1], [65, 9], [[64], [8]]), (), [1, 1], [65, 9]),
        (forward_batch("extend", [2, 1], [66, 1], [[64, 65], [0]], extend_seq_lens_cpu=[2, 1]), (), [2, 1], [66, 1]),
        (
            forward_batch("verify", [2, 1], [63, 9], [[63, 64], [9, 10]], spec_info=SimpleNamespace(draft_token_num=2)),
            (),
            [2, 2],
            [65, 11],
        ),
        (forward_batch("decode", [2, 1], [63, 9], [[63, 64, 65], [9, 10, 11]]), (1, 3), [1, 1], [65, 11]),
    ],
    ids=["decode", "extend", "verify", "second draft"],
)
def test_each_kind_of_step_writes_where_its_lengths_say(batch, drafting, query_lens, kv_lens):
    step = new_layer()[2].plan(read_requests(batch, *drafting))
    expected = PagedBatch.from_lengths(query_lens, kv_lens, PAGES[[2, 1], :2])
    for name in "query_offsets", "kv_lens", "page_table", "slots":
        assert getattr(step, name).tolist() == getattr(expected, name).tolist()
    assert step.host_lengths.kv_lens.tolist() == kv_lens


@pytest.mark.parametrize("width", [1, 3])
def test_a_captured_step_sees_each_later_batch_and_its_padding_writes_nothing(width):
    def batch(rows, cached, padding=0):
        written = [list(range(length, length + width)) for length in cached]
        drafts = SimpleNamespace(draft_token_num=width)
        return read_requests(forward_batch("verify", rows, cached, written, padding, spec_info=drafts))

    (layer, cache, steps), (eager_layer, eager_cache, eager_steps) = new_layer(), new_layer()
    steps.allocate_for_graphs(4, 4 * width)
    captured = steps.plan_for_graph(batch([0, 0, 0], [1, 1, 1]), 3)
    assert captured.slots.tolist() == [-1] * 3 * width
    for rows, cached in ([1, 2], [0, 0]), ([2], [width]), ([2, 1], [2 * width, width]):
        replayed = steps.plan_for_graph(batch(rows, cached, 3 - len(rows)), 3)
        for name in "query_offsets", "kv_lens", "page_table", "slots":
            assert getattr(replayed, name).is_set_to(getattr(captured, name))
        assert replayed.short.requests == captured.short.requests
        inputs, real = rows_of(3 * width), len(rows) * width
        expected = eager_layer(*(part[:real] for part in inputs), eager_cache, eager_steps.plan(batch(rows, cached)))
        torch.testing.assert_close(layer(*inputs, cache, captured if HAS_GPU else replayed)[:real], expected)
    assert torch.equal(cache.pages, eager_cache.pages)
    assert not cache.pages[0].any()


def test_a_pool_of_windows_has_its_own_slots():
    _, _, steps = new_layer()
    steps.translate = lambda slots: slots + 640
    step = steps.plan(read_requests(forward_batch("decode", [1], [65], [[64]])))
    assert (step.page_table.tolist(), step.slots.tolist()) == ([[15, 12]], [12 * 64])


@pytest.mark.parametrize(
    ("text", "ring", "planes"), [("", 32, None), ("Accurate", 32, "keys"), ('{"ring_tokens": 64}', 64, None)]
)
def test_the_variable_takes_a_preset_or_options(monkeypatch, text, ring, planes):
    monkeypatch.setenv(OPTIONS_VARIABLE, text)
    assert (given_options().ring_tokens, given_options().stored_planes) == (ring, planes)
