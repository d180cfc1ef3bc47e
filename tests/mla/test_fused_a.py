import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend import fused_a_gemm
from tests.steps import DEVICE

SHAPES = [(2112, 7168), (6144, 7168), (2624, 6144), (2112, 5120), (16, 256), (9008, 512)]


def operands(tokens, outputs, depth, dtype=torch.bfloat16):
    return torch.randn(tokens, depth, dtype=dtype, device=DEVICE), torch.randn(outputs, depth, device=DEVICE).to(
        dtype
    ).T


def error(out, a, b):
    exact = a.double() @ b.double()
    return ((out - exact).norm() / exact.norm().clamp_min(1e-9)).item()


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "depth"), SHAPES)
@pytest.mark.parametrize("constant_b", [False, True])
def test_every_token_count_is_as_accurate_as_cublas(outputs, depth, constant_b):
    rows, b = operands(16, outputs, depth)
    for tokens in range(1, 17):
        room = torch.full((tokens + 1, outputs + 3), torch.nan, dtype=b.dtype, device=DEVICE)
        a, out = rows[:tokens], room[:tokens, 1 : outputs + 1]
        assert fused_a_gemm(a, b, out, constant_b=constant_b) is out
        assert error(out, a, b) <= 1.0001 * error(a @ b, a, b)
        assert room.isnan().sum() == room.numel() - out.numel()


@pytest.mark.gpu
def test_the_kernel_is_the_only_launch_for_up_to_16_tokens():
    a, b = operands(17, 64, 1024, torch.float16)
    out = fused_a_gemm(a[:16], b)
    assert error(out, a[:16], b) < 4e-4
    assert ["fused_a_kernel" in name for name in kernels_of(lambda: fused_a_gemm(a[:16], b, out))] == [True]
    assert not any("fused_a" in name for name in kernels_of(lambda: fused_a_gemm(a, b)))


@pytest.mark.gpu
def test_a_graph_of_products_that_feed_each_other():
    """Dependent launches must wait for the tokens, and for any weight that is not constant."""
    a, b = operands(16, 2048, 2048)
    b /= 45

    def chain(multiply, **promise):
        rows = multiply(multiply(a, b, **promise), b, **promise)
        return multiply(a, multiply(rows, b).T)

    chain(fused_a_gemm, constant_b=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain(fused_a_gemm, constant_b=True)
    for _ in range(20):
        a.normal_()
        graph.replay()
        torch.testing.assert_close(out, chain(torch.mm), atol=1.5, rtol=2e-2)


@given(
    tokens=st.integers(0, 20),
    shape=st.sampled_from([(32, 256), (24, 256), (32, 100)]),
    skipped=st.sampled_from([0, 1, 8]),
    row_major=st.booleans(),
)
def test_any_shape_and_layout(tokens, shape, skipped, row_major):
    a, b = operands(tokens, *shape)
    a, b = torch.nn.functional.pad(a, (skipped, 0))[:, skipped:], b.contiguous() if row_major else b
    for out in None, a.new_empty(shape[0], tokens).T:
        product = fused_a_gemm(a, b, out)
        assert product.shape == (tokens, shape[0])
        assert error(product, a, b) < 4e-3


def test_it_compiles_into_one_graph_for_any_number_of_tokens():
    _, b = operands(1, 32, 256)
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def both(a, out):
        fused_a_gemm(a, b, out)
        return fused_a_gemm(2 * a, b)

    for tokens in 3, 16, 40:
        a = operands(tokens, 32, 256)[0]
        out = a.new_zeros(tokens, 32)
        assert error(both(a, out), 2 * a, b) < 4e-3
        assert error(out, a, b) < 4e-3


def test_the_operations_pass_torchs_own_checks():
    a, b = operands(4, 32, 256)
    for name, arguments in ("fused_a_gemm", (a, b)), ("fused_a_gemm_into", (a, b, a.new_empty(4, 32))):
        assert set(torch.library.opcheck(getattr(torch.ops.fp4_backend, name), arguments).values()) == {"SUCCESS"}


def test_a_weight_that_requires_gradients_is_read_like_any_other():
    a, b = operands(4, 32, 256)
    assert torch.equal(fused_a_gemm(a, torch.nn.Parameter(b.T).T), fused_a_gemm(a, b))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: (a[:, :128], b), "not [4, 128] and [256, 32]"),
        (lambda a, b: (a[0], b), "not [256] and [256, 32]"),
        (lambda a, b: (a.half(), b), "not torch.float16 and torch.bfloat16"),
        (lambda a, b: (a.float(), b.float()), "not torch.float32 and torch.float32"),
        (lambda a, b: (a.to("meta"), b), "one device, not on meta and"),
        (lambda a, b: (a, b, a.new_empty(4, 16)), "not torch.bfloat16 [4, 16]"),
        (lambda a, b: (a, b, a.new_empty(4, 32).float()), "not torch.float32 [4, 32]"),
        (lambda a, b: (a, b, a[:, :32]), "must not share memory"),
    ],
)
def test_mismatches_are_named(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fused_a_gemm(*change(*operands(4, 32, 256)))
