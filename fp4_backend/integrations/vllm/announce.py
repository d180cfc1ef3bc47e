"""The start-up line, and the notes that follow it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fp4_backend.integrations.shared.descriptions import LayerDescription, describe_layers, describe_options
from fp4_backend.integrations.vllm.names import init_logger
from fp4_backend.integrations.vllm.placement import Obstacle
from fp4_backend.options import BACKEND_NAME, Options

logger = init_logger("vllm.fp4_backend")  # under vLLM's logger, so that its handlers print it

_LEAST_USE = 0.6  # of the cache's memory


class StockLayer(NamedTuple):
    backend: str
    cache_type: str
    obstacle: Obstacle | None  # None where the command named the backend


def announce_engine(
    options: Options, ours: Sequence[LayerDescription], stock: Mapping[str, StockLayer], gain: float, length: int
) -> None:
    """`gain` is the whole model's, for requests of `length` tokens."""
    share = f": preset {options.preset}, {len(ours)} of {len(ours) + len(stock)} attention layers"
    if not ours:
        logger.warning("%s%s: no layer of this model keeps keys in a cache of ours.", BACKEND_NAME, share)
        return
    pages, kernels = describe_layers(ours)
    _say(
        f"{share}; {pages} ({gain:.2f}x BF16's tokens) for the whole model at {length:,} tokens a request; "
        f"a ring of {options.ring_tokens} tokens; {kernels}.{_describe_stock(stock)}"
    )
    for note in describe_options(options):
        _say(f" {note}.")


def _describe_stock(stock: Mapping[str, StockLayer]) -> str:
    alike = defaultdict(list)
    for name, layer in stock.items():
        alike[layer].append(name)
    return "".join(
        f" {backend} keeps {_abridged(layers)} in {'16 bits' if cache_type == 'auto' else cache_type}: "
        f"{obstacle.cause if obstacle else 'the command names that backend'}."
        for (backend, cache_type, obstacle), layers in alike.items()
    )


def _abridged(layers: Iterable[str]) -> str:
    """As in model.layers.{5,11}.attn."""
    numbers: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in layers:
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1)
        numbers[before, *rest[1:]] += rest[:1]
    return ", ".join(f"{{{','.join(found)}}}".join(parts) for parts, found in numbers.items())


def warn_of_padding(used_share: float) -> None:
    if used_share < _LEAST_USE:
        logger.warning(
            "%s loses capacity beside stock layers: keys and values fill %.0f%% of vLLM's blocks, and the rest is "
            "padding. Pages pack best with --block-size 64 and no VLLM_KV_CACHE_LAYOUT, and never in a hybrid.",
            BACKEND_NAME,
            100 * used_share,
        )


def announce_changes(cache_type: str, given_block: int | None, block: int) -> None:
    changes = [f"replaces --kv-cache-dtype {cache_type} with FP4"] if cache_type != "auto" else []
    if given_block and given_block != block:
        changes.append(f"{'raises' if block > given_block else 'lowers'} --block-size from {given_block} to {block}")
    if changes:
        _say(f" {', and '.join(changes)}.")


def announce_match_unit(tokens: int) -> None:
    _say(f" sets --prefix-match-unit {tokens}, since its small pages make a hybrid's blocks long.")


def announce_stock_layers(backend: str) -> None:
    logger.info_once("%s leaves encoder layers, which keep no cache, to %s.", BACKEND_NAME, backend)


def announce_replaced_cache(kv_cache_dtype: str) -> None:
    if kv_cache_dtype != "auto":
        logger.info_once("%s replaces the %s cache that the checkpoint names.", BACKEND_NAME, kv_cache_dtype)


def _say(text: str) -> None:
    logger.info("%s%s", BACKEND_NAME, text)
