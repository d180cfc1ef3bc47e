import pytest
import torch
import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.cache.kernels.scale_search import rounders_near, squared_error, stepped
from fp4_backend.cache.reference.quantize import quantize_rows, squared_errors
from tests.cache.exact_search import exact_search
from tests.steps import DEVICE

SAMPLES = {
    "normal": lambda normal: normal,
    "uniform": lambda normal: normal.uniform_(-1, 1),
    "heavy tails": lambda normal: normal**3,
    "one large channel": lambda normal: normal * torch.tensor([1000.0] + [1] * 127),
    "groups of all sizes": lambda normal: normal * 2.0 ** -torch.arange(0, 24, 3).repeat_interleave(16),
    "few levels": lambda normal: normal.round(),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_fp16_loses_under_a_thousandth_to_an_exact_search(sample):
    rows = SAMPLES[sample](torch.randn(2048, 128))

    def error_of_each_group():
        factors, base, _ = quantize_rows(rows)
        return (base.values() * factors - rows).double().square().view(-1, 8, 16).sum((0, 2))

    with exact_search():
        least = error_of_each_group()
    assert (error_of_each_group() < 1.001 * least).all()


@triton.jit
def errors_kernel(sizes, middles, errors, STEP: tl.constexpr, GROUPS: tl.constexpr):
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    sizes, middles = tl.load(sizes + group * 16 + tl.arange(0, 16)[None, :]), tl.load(middles + group)
    tl.store(errors + group, squared_error(sizes, stepped(middles, STEP), rounders_near(sizes, middles), True))


@pytest.mark.parametrize("step", [-1, 0, 1])
def test_neighbouring_scales_round_every_size_right_with_shared_rounders(step):
    bits = torch.tensor([formats.MIN_SCALE_BITS, *range(56, 64), formats.MAX_SCALE_BITS])
    middles, scales = (
        near.clamp(formats.MIN_SCALE_BITS, formats.MAX_SCALE_BITS).byte().view(torch.float8_e4m3fn).float()
        for near in (bits, bits + step)
    )
    # Every FP16 in the eight binades below 8 times the scale, alone in its group.
    ends = (8 * middles).half().view(torch.int16)
    sizes = torch.zeros(len(bits), 8192, 16, dtype=torch.float16)
    sizes[..., 0] = (ends[:, None] - torch.arange(8192, dtype=torch.int16)).view(torch.float16)
    errors, groups = torch.empty(len(bits), 8192, 1, device=DEVICE), 128 if DEVICE == "cuda" else 8192
    arguments = sizes.to(DEVICE), middles.repeat_interleave(8192).to(DEVICE), errors, step, groups
    errors_kernel[(errors.numel() // groups,)](*arguments, enable_fp_fusion=False)
    assert torch.equal(errors.cpu(), squared_errors(sizes, scales[:, None, None]))
