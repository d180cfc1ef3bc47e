"""The start-up line, and the notes that follow it."""

from fp4_backend import formats, latent_format
from fp4_backend.config import BACKEND_NAME, Options
from fp4_backend.device import DeviceInfo, choose_kernels, choose_latent_decode
from fp4_backend.integrations.vllm.names import init_logger

logger = init_logger("vllm.fp4_backend")  # under vLLM's logger, so that its handlers print it


def announce_dense(head_size: int, options: Options, device: DeviceInfo, kv_cache_dtype: str) -> None:
    stored_size, planes = formats.stored_head_size(head_size), options.stored_planes
    token_bytes = formats.token_bytes(stored_size, summaries=options.sparse_share != "off", residual_planes=planes)
    choice = choose_kernels(device, stored_size, options.kernels)
    padding = f", heads of {head_size} padded to {stored_size}" if stored_size != head_size else ""
    _say(
        f": cache format {formats.FORMAT_VERSION}, {token_bytes} bytes a token and KV head "
        f"({4 * head_size / token_bytes:.2f}x BF16's tokens){padding}, a ring of {options.ring_tokens} tokens; "
        f"{choice.decode} decode, {'all-FP4' if options.native_prefill else choice.prefill} prefill."
    )
    if options.sparse_share != "off":
        _say(
            f" reads {100 * options.sparse_share:g}% of a request's pages, from {options.dense_below} cached tokens on."
        )
    if options.repair_share != "off":
        sides = "keys" if planes == "keys" else "keys and values"
        _say(f" repairs the {sides} of {100 * options.repair_share:g}% of a decode's tiles.")
    if options.native_prefill and device.is_gpu and not device.multiplies_fp4:
        logger.warning_once("%s emulates all-FP4 prefill on this GPU, which is slow; it needs Blackwell.", BACKEND_NAME)
    _announce_replaced_cache(kv_cache_dtype)


def announce_latent(options: Options, device: DeviceInfo, kv_cache_dtype: str) -> None:
    token_bytes = latent_format.TOKEN_BYTES
    _say(
        f": latent cache format {latent_format.FORMAT_VERSION}, {token_bytes} bytes a token "
        f"({2 * latent_format.ROW_SIZE / token_bytes:.2f}x BF16's tokens), a ring of {options.ring_tokens} tokens; "
        f"{choose_latent_decode(device, options.kernels)} decode."
    )
    _announce_replaced_cache(kv_cache_dtype)


def announce_stock_layers(backend: str) -> None:
    _say(f" leaves encoder layers, which keep no cache, to {backend}.")


def _announce_replaced_cache(kv_cache_dtype: str) -> None:
    if kv_cache_dtype != "auto":
        _say(f" replaces the {kv_cache_dtype} cache that the checkpoint names.")


def _say(text: str) -> None:
    logger.info_once("%s%s", BACKEND_NAME, text)
