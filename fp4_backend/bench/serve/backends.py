"""The engines that `bench serve` compares."""

from fp4_backend.options import BACKEND_NAME

OURS, BF16 = "fp4", "bf16"
BACKENDS = {
    OURS: {"attention_backend": BACKEND_NAME},
    BF16: {"attention_backend": "FLASH_ATTN"},
    "fp8": {"attention_backend": "FLASH_ATTN", "kv_cache_dtype": "fp8"},
    "flashinfer-fp8": {"attention_backend": "FLASHINFER", "kv_cache_dtype": "fp8"},
    "flashinfer-nvfp4": {"attention_backend": "FLASHINFER", "kv_cache_dtype": "nvfp4"},
}
FP8_BACKENDS = tuple(name for name, arguments in BACKENDS.items() if arguments.get("kv_cache_dtype") == "fp8")
CPU_BACKENDS = (OURS, BF16, "fp8")
DEFAULT_BACKENDS = (*CPU_BACKENDS, "flashinfer-fp8")
