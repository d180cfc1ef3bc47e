"""What a start-up line says of the cache and the kernels."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fp4_backend.cache import formats
from fp4_backend.common.device import DeviceInfo
from fp4_backend.dense.prefill.plan import kernels_for_heads
from fp4_backend.layer import AttentionLayer
from fp4_backend.mla import formats as mla_formats
from fp4_backend.mla.ops import decode_kernel
from fp4_backend.options import Options


class LayerDescription(NamedTuple):
    pages: str
    kernels: str


def describe_dense(layer: AttentionLayer) -> LayerDescription:
    options, token_bytes = layer.options, layer.format.token_bytes
    choice = kernels_for_heads(layer.gpu, layer.format.head_size, options.kernels)
    given, stored = (
        " and ".join(map(str, dict.fromkeys(sizes)))
        for sizes in ((layer.head_size, layer.value_size), layer.format.sizes)
    )
    padding = f", heads of {given} padded to {stored}" if layer.pads else ""
    return LayerDescription(
        f"cache format {formats.FORMAT_VERSION}{padding}, {token_bytes} bytes a token and KV head",
        f"{choice.decode} decode, {'all-FP4' if options.native_prefill else choice.prefill} prefill",
    )


def describe_latent(size: int, sparse: bool, options: Options, device: DeviceInfo) -> LayerDescription:
    choice, pages = decode_kernel(device, size, options.kernels), mla_formats.LatentFormat(size, token_major=sparse)
    return LayerDescription(
        f"{'token-major ' * sparse}latent cache format {mla_formats.FORMAT_VERSION}, {pages.token_bytes} bytes a token",
        f"{choice} {'sparse attention' if sparse else 'decode'}",
    )


def describe_layers(layers: Iterable[LayerDescription]) -> LayerDescription:
    return LayerDescription(*(" and ".join(dict.fromkeys(parts)) for parts in zip(*layers, strict=True)))


def describe_options(options: Options) -> Iterator[str]:
    """Each goes on from the backend's name."""
    if options.sparse_share != "off":
        yield f"reads {100 * options.sparse_share:g}% of a request's pages, and at least {options.dense_below} tokens"
    if options.repair_share != "off":
        sides = "keys" if options.stored_planes == "keys" else "keys and values"
        yield f"repairs the {sides} of {100 * options.repair_share:g}% of a decode's tiles"
    if options.calibration_file:
        yield f"smooths keys with {options.smoothing}"
