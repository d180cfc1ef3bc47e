"""Which dense layers are ours. vLLM builds each of the others as it would without our flag."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

from fp4_backend.cache.formats import HEAD_SIZES, MAX_PRESET_HEAD_SIZE
from fp4_backend.integrations.shared.refusals import USE_ANOTHER_BACKEND, refusal
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.selection import is_ours
from fp4_backend.options import BACKEND_NAME, cpu_mode_requested

WINDOWS = "sliding_window"  # as --kv-cache-dtype-skip-layers names them


class Traits(NamedTuple):
    """What decides whether our kernels can compute a layer."""

    head_size: int
    value_size: int | None = None  # of a V head; None where it is K's
    goes_beyond_dense: bool = False  # by the options


class Obstacle(NamedTuple):
    """Why a layer is not ours, and what to do if that leaves none."""

    cause: str
    remedy: str = USE_ANOTHER_BACKEND


def obstacle_in(layer: Traits) -> Obstacle | None:
    """The one place that knows our kernels' limits. A layer becomes ours when its line here stops applying."""
    head_size, value_size, beyond_dense = layer
    obstacles = {
        Obstacle(f"head size {head_size}, only up to {HEAD_SIZES[-1]}"): head_size > HEAD_SIZES[-1],
        Obstacle(f"head size {head_size} with this preset", "use the default preset"): (
            beyond_dense and head_size > MAX_PRESET_HEAD_SIZE
        ),
        Obstacle(f"V heads of {value_size} beside K heads of {head_size}"): (value_size or 0) > head_size,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def model_obstacle(config: Any, model: Any = None) -> Obstacle | None:
    """What keeps some layers of an engine's model from us, as far as its configuration shows."""
    model = model or config.model_config
    if model.use_mla:
        return None
    return obstacle_in(Traits(model.get_head_size(), None, _goes_beyond_dense(config)))


def obstacle_of(layer: Any) -> Obstacle | None:
    """Of a built layer that was meant for us and stayed with a stock backend."""
    return getattr(layer, "fp4_obstacle", None)


def build_layer(build: Callable[..., None], layer: Any, *arguments: Any, **keywords: Any) -> None:
    """Around a dense layer's constructor, since vLLM tells a backend too little to decide by."""
    config = names.get_current_vllm_config()
    call = inspect.signature(build).bind(layer, *arguments, **keywords)
    call.apply_defaults()
    given = call.arguments
    if not _is_meant_for_us(config, layer, given):
        return build(layer, *arguments, **keywords)
    from fp4_backend.integrations.vllm.backend import Fp4StreamBackend, chunked_backend

    if obstacle := _obstacle(config, given):
        if given.get("attn_backend"):  # its code has a stock backend in mind, which we cannot know
            raise ValueError(refusal(f"{obstacle.cause} in a model that passes its own backend", obstacle.remedy))
        with _without_us(config.attention_config):
            build(layer, *arguments, **keywords)
        layer.fp4_obstacle = obstacle
        return None
    if given.get("attn_backend"):
        chunk_size = getattr(layer, "attention_chunk_size", None)
        given["attn_backend"] = chunked_backend(chunk_size) if chunk_size else Fp4StreamBackend
    return build(*call.args, **call.kwargs)


def _is_meant_for_us(config: Any, layer: Any, given: Mapping[str, Any]) -> bool:
    """A model's own backend, or its wrapper around ours, is left alone here and refused later."""
    if given.get("attn_type", "decoder") != "decoder":
        return False
    if passed := given.get("attn_backend"):
        is_known = passed.__module__.startswith(__package__) or isinstance(layer, names.ChunkedLocalAttention)
        return is_known and passed.get_name() == BACKEND_NAME
    attention, kind = config.attention_config, "full_attention" if _window(given) is None else WINDOWS
    return is_ours(attention.backend_per_kind.get(kind, attention.backend))


def _goes_beyond_dense(config: Any) -> bool:
    from fp4_backend.integrations.vllm.support import engine_options

    with suppress(ValueError):  # bad options are refused with all else
        return engine_options(config).goes_beyond_dense
    return False


def _obstacle(config: Any, given: Mapping[str, Any]) -> Obstacle | None:
    """A layer that reads another's cache goes where that one went."""
    if target := config.compilation_config.static_forward_context.get(given["kv_sharing_target_layer_name"]):
        is_stock = target.get_attn_backend().get_name() != BACKEND_NAME
        return obstacle_of(target) or (Obstacle("layers that read a stock layer's cache") if is_stock else None)
    traits = Traits(given["head_size"], given.get("head_size_v"), _goes_beyond_dense(config))
    return obstacle_in(traits) or _named_by_flags(config.cache_config, given)


def _named_by_flags(cache: Any, given: Mapping[str, Any]) -> Obstacle | None:
    has_window, skipped = _window(given) is not None, cache.kv_cache_dtype_skip_layers
    if skipped and ((has_window and WINDOWS in skipped) or str(names.extract_layer_index(given["prefix"])) in skipped):
        return Obstacle("layers that --kv-cache-dtype-skip-layers names", "leave that flag out")
    if has_window and getattr(cache, "sliding_window_cache_dtype", None):
        return Obstacle("windows for which the --kv-cache-dtype recipe names a type", "pass --kv-cache-dtype fp8")
    return None


def _window(given: Mapping[str, Any]) -> int | None:
    if "attention_chunk_size" in given:
        return None
    return given["per_layer_sliding_window"] or getattr(given["cache_config"], "sliding_window", None)


@contextmanager
def _without_us(attention: Any) -> Iterator[None]:
    """The CPU mode's default is ours, so there its stock backend is named."""
    stock = import_module(names.REGISTRY_MODULE).AttentionBackendEnum[names.CPU_BACKEND]
    named = attention.backend, attention.backend_per_kind
    attention.backend, attention.backend_per_kind = stock if cpu_mode_requested() else None, {}
    try:
        yield
    finally:
        attention.backend, attention.backend_per_kind = named
