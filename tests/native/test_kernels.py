"""The all-FP4 kernels, against the reference that quantises the same way."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import fp4_attention, paged_attention
from fp4_backend.native import ops
from fp4_backend.native.kernels import nvfp4, rounds
from fp4_backend.native.ops import plan_native
from fp4_backend.native.plan import Recipe, Repair, native_settings
from tests.poison import poisoned_partials, poisoned_workspace
from tests.steps import DEVICE, assert_rows_close, moved, step_after_prefix

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True, scope="module")
def poisoned_scratch():
    """0x7F is a NaN as a scale, so a residual that is read and was never packed shows."""

    def poisoned_planes(*arguments):
        planes = nvfp4.allocate_planes(*arguments)
        for plane in planes:
            plane.codes.fill_(0x77), plane.scales.fill_(0x7F)
        return planes

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "allocate_planes", poisoned_planes)
        patch.setattr(rounds, "allocate_workspace", poisoned_workspace)
        patch.setattr("fp4_backend.dense.prefill.rounds.allocate_partials", poisoned_partials)
        yield


def draw(queries, keys, heads=2, kv_heads=1, head_size=64, batch=1, dtype=torch.bfloat16):
    """Tiles of keys differ much in weight, and of values in size, so that rounding changes no selection."""
    q = torch.randn(batch, queries, heads, head_size)
    k, v = torch.randn(2, batch, keys, kv_heads, head_size) * torch.rand(2, batch, keys, kv_heads, 1).add(0.5)
    tile = torch.arange(keys)[:, None] // 128
    q[..., 0], k[..., 0] = head_size**0.5 / 2, (tile * 5 % 7).float()
    return tuple(rows.to(dtype) for rows in (q, k + torch.randn(head_size), v * (1 + tile % 3)[..., None]))


def check(tensors, **options):
    expected, expected_lse = fp4_attention(*tensors, return_lse=True, **options)
    on_device = [rows.to(DEVICE) for rows in tensors]
    out, lse = fp4_attention(*on_device, return_lse=True, kernels="triton", **options)
    assert all(torch.equal(rows.cpu(), given) for rows, given in zip(on_device, tensors, strict=True))
    # A weight that lies between two codes may round either way, which moves a row but not the whole.
    assert_rows_close(out, expected, 0.1)
    assert_rows_close(out.flatten(), expected.flatten(), 6e-3)
    torch.testing.assert_close(lse.cpu(), expected_lse, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("head_size", "causal", "repair", "terms"),
    [(64, True, 0, 4), (64, False, 0.4, 2), (128, True, 0.4, 3), (128, False, 1, 4)],
)
def test_each_number_of_terms(head_size, causal, repair, terms):
    check(draw(70, 300, head_size=head_size), causal=causal, repair=repair, terms=terms)


def test_budgets_for_each_head_and_product():
    check(draw(40, 380, heads=6, kv_heads=2), repair=[0, 0.6], pv_repair=[1, 0.3], terms=4, pv_terms=3)


def test_a_batch_of_sliced_fp16_tensors_without_smoothing():
    q, k, v = draw(20, 140, heads=3, batch=2, dtype=torch.float16)
    check((q[:, ::2, 1:], k, v), causal=True, scale=0.2, smooth_k=False)


@settings(max_examples=25 if DEVICE == "cuda" else 4)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 80), st.integers(0, 140)), min_size=1, max_size=3), causal=st.booleans()
)
def test_any_ragged_batch(lengths, causal):
    torch.manual_seed(0)
    lengths = [(1, 0), *((queries, keys + causal * queries) for queries, keys in lengths)][causal:]
    of_queries, of_keys = (torch.tensor([0, *accumulate(column)]) for column in zip(*lengths, strict=True))
    tensors = draw(int(of_queries[-1]) + 2, int(of_keys[-1]) + 1)
    check(tensors, causal=causal, repair=1, cu_seqlens=of_queries, cu_seqlens_k=of_keys)


def test_split_keys_and_several_rounds(monkeypatch):
    def crowded(device):
        return replace(native_settings(device), workers=3, round_bytes=9 * 128 * 64 * 4)

    def spy(*arguments):
        plans.append(plan_sequences(*arguments))
        return plans[-1]

    plans, plan_sequences = [], ops.plan_sequences
    monkeypatch.setattr(ops, "native_settings", crowded)
    monkeypatch.setattr(ops, "plan_sequences", spy)
    check(draw(10, 1150, kv_heads=2), causal=True, repair=0.4)
    assert len(plans[-1].rounds) == 2
    assert (plans[-1].tasks.cut_tasks[:, 0, -1] > 1).all()


@pytest.mark.parametrize(("query_size", "key_size", "value_size"), [(1e-6, 1e6, 1e5), (1e5, 1e-5, 1e-6), (0, 0, 0)])
def test_extreme_magnitudes(query_size, key_size, value_size):
    q, k, v = draw(9, 130)
    check((q * query_size, k * key_size, v * value_size), causal=True)


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_shows_in_its_own_sequence_and_in_no_other(poisoned):
    tensors = [rows.to(DEVICE) for rows in draw(20, 20)]
    tensors[poisoned][0, 3, :, 7] = torch.nan
    out = fp4_attention(*tensors, cu_seqlens=torch.tensor([0, 9, 20]), kernels="triton")[0]
    assert not out[3].isfinite().any()
    assert out[9:].isfinite().all()


@pytest.mark.parametrize(
    "scoring", [{}, {"window": 150, "soft_cap": 5.0, "sinks": torch.tensor([3.0, -1])}, {"exact": False}]
)
def test_prefills_behind_cached_prefixes_beside_a_decode(scoring):
    step = step_after_prefix([1, 30, 70, 1], [90, 330, 70, 50], heads=2, kv_heads=1)
    recipe, scoring = Recipe(Repair((1,), 4), Repair((1,), 4)), dict(scoring)
    exact = scoring.pop("exact", True)

    def attend(kernels, device):
        options = {"window": scoring.get("window"), "exact_chunks": exact, "kernels": kernels}
        plan = plan_native(moved(step.batch, device), 2, 1, 64, recipe, **options)
        return step.attend(kernels, device, exact, prefill_plan=plan, **scoring)

    (out, lse), (plain, plain_lse) = attend("triton", DEVICE), step.attend(exact=exact, **scoring)
    # The unpacked prefix is rounded otherwise than the reference's, so some of its codes differ.
    assert_rows_close(out, attend("auto", "cpu")[0], 4e-2)
    assert_rows_close(out, plain, 4e-2)
    assert_rows_close(out[:1], plain[:1], 1e-2)
    assert (out[1:] - plain[1:]).norm() > 8e-3 * plain[1:].norm()
    torch.testing.assert_close(lse, plain_lse, atol=3e-2, rtol=0)


def test_a_request_that_outgrows_its_plan_gives_nan_and_another_batch_is_refused():
    step = step_after_prefix([20], [200], heads=2, kv_heads=1)
    query, key, value, cache, batch = (moved(part, DEVICE) for part in vars(step).values())
    short = replace(batch, host_lengths=batch.host_lengths._replace(kv_lens=batch.host_lengths.kv_lens - 100))
    layer = {"key": key, "value": value, "kernels": "triton"}
    layer["prefill_plan"] = plan_native(short, 2, 1, 64, Recipe(), kernels="triton")
    assert paged_attention(query, cache, short, **layer).isnan().all()
    with pytest.raises(ValueError, match="prefill_plan was made for another batch"):
        paged_attention(query, cache, batch, **layer)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(7, 1, 128), (16, 1, 64), (2, 2, 128)])
def test_long_prompts_in_any_group(heads, kv_heads, head_size):
    check(draw(700, 1500, heads, kv_heads, head_size), causal=True, repair=0.4)


@pytest.mark.gpu
def test_128k_keys():
    check(draw(64, 1 << 17), causal=True, repair=0.43)


@pytest.mark.gpu
def test_other_lengths_compile_nothing(monkeypatch):
    def run(queries, keys, batch):
        fp4_attention(*(rows.cuda() for rows in draw(queries, keys, batch=batch)), causal=queries < 100)

    run(5, 3000, 1)
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for lengths in (1, 1, 1), (16, 128, 3), (777, 129, 16), (64, 20000, 2):
        run(*lengths)
    assert compiled == []
