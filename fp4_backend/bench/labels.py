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
PREFILL_PEERS = (BF16, UNPAGED, FP8, FLASHINFER)
BF16_PREFILL_PEERS = (BF16, UNPAGED, FLASHINFER)
PREFILL_HEADINGS = {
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

DECODE, PREFILL = "decode", "prefill"  # the phases of `bench sparse`
