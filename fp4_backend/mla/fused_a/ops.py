"""The GEMM of an MLA model's fused Q and KV down-projection, as torch custom operations."""

import torch

from fp4_backend.common.checks import DTYPES
from fp4_backend.common.device import HOPPER, describe
from fp4_backend.mla.fused_a.settings import FUSED_A_DEPTH, fused_a_settings
from fp4_backend.options import MAX_FUSED_A_TOKENS

_NARROW_TOKENS, _OUTPUTS_MULTIPLE = 8, 16


def fused_a_gemm(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None, *, constant_b: bool = False
) -> torch.Tensor:
    """`a @ b` for [tokens, K] and [K, N] in BF16 or FP16, summed in FP32, and written straight into any `out`.

    The kernel takes 1 to 16 tokens on sm_90 or later, where `b` is the transpose of a contiguous
    weight, N is a multiple of 16, and K of 256. Everything else takes torch's matmul.

    `constant_b` promises that the kernel launched just before does not write `b`, which is then read sooner.
    """
    _check(a, b, out)
    if out is None:
        return _product(a, b, constant_b)
    _product_into(a, b, out, constant_b)
    return out


def why_matmul(b: torch.Tensor) -> str | None:
    """Why the kernel cannot multiply by `b`, whatever the number of tokens."""
    depth, outputs = b.shape
    if not b.is_cuda or (describe(b.device).capability or (0, 0)) < HOPPER:
        return "the kernel needs a GPU of sm_90 or later"
    if b.dtype not in DTYPES:
        return f"the weight is {b.dtype}"
    if not b.numel() or outputs % _OUTPUTS_MULTIPLE or depth % FUSED_A_DEPTH:
        return f"its shape {outputs} x {depth} is no multiple of {_OUTPUTS_MULTIPLE} x {FUSED_A_DEPTH}"
    if b.stride() != (1, depth) or b.data_ptr() % 16:
        return "the weight is not contiguous and 16-byte aligned"
    return None


def warm_up_fused_a(b: torch.Tensor) -> None:
    """Compile and load both kernels for this constant weight."""
    for tokens in _NARROW_TOKENS, MAX_FUSED_A_TOKENS:
        fused_a_gemm(b.new_zeros(tokens, len(b)), b, constant_b=True)


@torch.library.custom_op("fp4_backend::fused_a_gemm", mutates_args=())
def _product(a: torch.Tensor, b: torch.Tensor, constant_b: bool = False) -> torch.Tensor:
    out = _product_shape(a, b)
    _multiply(a, b, out, constant_b)
    return out


@torch.library.custom_op("fp4_backend::fused_a_gemm_into", mutates_args=("out",))
def _product_into(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, constant_b: bool = False) -> None:
    if _overlap(out, a) or _overlap(out, b):
        raise ValueError("out must not share memory with a or b")
    _multiply(a, b, out, constant_b)


def _product_shape(a: torch.Tensor, b: torch.Tensor, constant_b: bool = False) -> torch.Tensor:
    _check(a, b, None)
    return a.new_empty(a.shape[0], b.shape[1])


_product.register_fake(_product_shape)
_product_into.register_fake(lambda a, b, out, constant_b=False: None)


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, constant_b: bool) -> None:
    """The choice is made within the operation, since torch.compile would freeze one side of it."""
    tokens = a.shape[0]
    if not 0 < tokens <= MAX_FUSED_A_TOKENS or out.stride(1) != 1 or why_matmul(b):
        torch.mm(a, b, out=out)
        return
    from fp4_backend.mla.fused_a.kernel import compile_gemm

    if a.stride(1) != 1 or a.stride(0) % 8 or a.data_ptr() % 16:
        a = a.clone(memory_format=torch.contiguous_format)
    gpu, (depth, outputs) = describe(b.device), b.shape
    settings = fused_a_settings(gpu, outputs, depth, tokens > _NARROW_TOKENS, constant_b)
    compile_gemm(b.dtype, outputs, depth, settings, gpu.capability)(a.detach(), b.detach().T, out.detach())


def _check(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None) -> None:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must have shapes [tokens, K] and [K, N], not {list(a.shape)} and {list(b.shape)}")
    if a.dtype != b.dtype or a.dtype not in DTYPES:
        raise ValueError(f"a and b must both be bfloat16 or both float16, not {a.dtype} and {b.dtype}")
    if a.device != b.device:
        raise ValueError(f"a and b must be on one device, not on {a.device} and {b.device}")
    if out is not None and (out.shape, out.dtype, out.device) != ((a.shape[0], b.shape[1]), a.dtype, a.device):
        wanted, given = f"{a.dtype} {[a.shape[0], b.shape[1]]} on {a.device}", f"{out.dtype} {list(out.shape)}"
        raise ValueError(f"out must be {wanted}, not {given} on {out.device}")


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the ranges of bytes that they span meet."""

    def end(matrix: torch.Tensor) -> int:
        (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
        return matrix.data_ptr() + matrix.itemsize * ((rows - 1) * row_stride + (columns - 1) * column_stride + 1)

    return bool(first.numel() and second.numel()) and first.data_ptr() < end(second) and second.data_ptr() < end(first)
