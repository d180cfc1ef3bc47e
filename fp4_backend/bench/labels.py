"""The contenders' names in flags and reports, and their headings. Light, since --help reads them."""

OURS = "fp4"
BF16, BF16_WITH_WRITE, FP8, XQA_FP8, NVFP4 = "fa-bf16", "fa-bf16-write", "fa-fp8", "xqa-fp8", "nvfp4"
PEERS = (BF16, FP8, XQA_FP8, NVFP4)
HEADINGS = {
    OURS: "FP4",
    BF16: "FA BF16",
    BF16_WITH_WRITE: "FA BF16+write",
    FP8: "FA FP8",
    XQA_FP8: "XQA FP8",
    NVFP4: "FI NVFP4",
}

PLAIN_GRID, STREAMED, WITH_APPEND = "fp4-grid", "fp4-streamed", "fp4-append"
UNPAGED, FLASHINFER = "fa-unpaged", "flashinfer"
EIGHT_BIT, EIGHT_BIT_WITH_APPEND = "fp4-8bit", "fp4-8bit-append"
FP8_WITH_WRITE, FLASHINFER_FP8, CUDNN_FP8 = QUANTIZING_PEERS = "fa-fp8-write", "flashinfer-fp8", "cudnn-fp8"
PREFILL_PEERS = (BF16, UNPAGED, FP8, FLASHINFER, *QUANTIZING_PEERS)
BF16_PREFILL_PEERS = (BF16, UNPAGED, FLASHINFER)
FLASHINFER_PEERS = (XQA_FP8, NVFP4, FLASHINFER, FLASHINFER_FP8)
MAIN_PREFILL_HEADINGS = {
    OURS: HEADINGS[OURS],
    PLAIN_GRID: "grid",
    STREAMED: "streamed",
    BF16: HEADINGS[BF16],
    UNPAGED: "FA unpaged",
    FLASHINFER: "FI BF16",
    FP8: HEADINGS[FP8],
    WITH_APPEND: "+append",
    BF16_WITH_WRITE: "FA+write",
}
EIGHT_BIT_HEADINGS = {
    EIGHT_BIT: "8-bit",
    EIGHT_BIT_WITH_APPEND: "8-bit+append",
    FP8_WITH_WRITE: "FA FP8+write",
    FLASHINFER_FP8: "FI FP8+write",
    CUDNN_FP8: "cuDNN FP8",
}
PREFILL_HEADINGS = MAIN_PREFILL_HEADINGS | EIGHT_BIT_HEADINGS

FLASHMLA, FA_MLA, FLASHMLA_FP8 = MLA_PEERS = "flashmla-bf16", "fa-mla-bf16", "flashmla-fp8"
MLA_HEADINGS = {OURS: HEADINGS[OURS], FLASHMLA: "FlashMLA BF16", FA_MLA: "FA3 MLA BF16", FLASHMLA_FP8: "FlashMLA FP8"}

CUBLAS, VLLM_GEMM, VLLM_EARLY, VLLM_FP8 = GEMM_PEERS = "cublas", "vllm", "vllm-pdl", "vllm-fp8"
WAITING = "fp4-waiting"  # ours without `constant_b`
GEMM_HEADINGS = {CUBLAS: "cuBLAS", VLLM_GEMM: "vLLM", VLLM_EARLY: "vLLM PDL", VLLM_FP8: "vLLM FP8"}

DECODE, PREFILL = "decode", "prefill"  # the phases of `bench sparse`
