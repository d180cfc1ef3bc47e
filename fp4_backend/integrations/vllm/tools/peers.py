"""vLLM's own low-bit caches, by their names in `eval` and `bench`. vLLM itself refuses one where it cannot run."""

from collections.abc import Iterable

LOW_BIT = "low-bit"  # stands for them all
# The backend and the cache type. TurboQuant keeps its outer layers in 16 bits, which its own backend refuses.
LOW_BIT_CACHES: dict[str, tuple[str | None, str]] = {
    "triton-int4": ("TRITON_ATTN", "int4_per_token_head"),
    "flashinfer-nvfp4": ("FLASHINFER", "nvfp4"),
    "turboquant-4bit": (None, "turboquant_4bit_nc"),
    "turboquant-k8v4": (None, "turboquant_k8v4"),
}


def spelled_out(names: Iterable[str]) -> list[str]:
    return [each for name in names for each in (LOW_BIT_CACHES if name == LOW_BIT else [name])]
