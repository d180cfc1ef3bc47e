"""The engines that `bench serve` and `bench traffic` compare."""

import sys
from collections.abc import Iterable
from typing import Any

from fp4_backend.integrations.vllm.tools.peers import LOW_BIT_CACHES
from fp4_backend.options import BACKEND_NAME

OURS, BF16, HPC = "fp4", "bf16", "hpc-bf16"
BACKENDS: dict[str, dict[str, Any]] = {
    OURS: {"attention_backend": BACKEND_NAME},
    BF16: {"attention_backend": "FLASH_ATTN"},
    "fp8": {"attention_backend": "FLASH_ATTN", "kv_cache_dtype": "fp8"},
    "flashinfer-fp8": {"attention_backend": "FLASHINFER", "kv_cache_dtype": "fp8"},
    **{
        name: {"attention_backend": backend, "kv_cache_dtype": dtype}
        for name, (backend, dtype) in LOW_BIT_CACHES.items()
    },
    HPC: {"attention_backend": "HPC_ATTN", "block_size": 64},  # its FP8 needs a model with hpc-ops' fused RoPE
}
FP8_BACKENDS = tuple(name for name, arguments in BACKENDS.items() if arguments.get("kv_cache_dtype") == "fp8")
CPU_BACKENDS = (OURS, BF16, "fp8")
DEFAULT_BACKENDS = (*CPU_BACKENDS, "flashinfer-fp8")
TRAFFIC_BACKENDS = (OURS, BF16, "flashinfer-fp8")


def warn_of_compilation(labels: Iterable[str]) -> None:
    if any(BACKENDS[label]["attention_backend"] == "FLASHINFER" for label in labels if label in BACKENDS):
        print("FlashInfer compiles its kernels on first use, for minutes.", file=sys.stderr)
