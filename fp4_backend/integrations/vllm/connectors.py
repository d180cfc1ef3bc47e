"""KV connectors: which of them can carry our pages, and how pages written another way are kept apart.

Each one that is allowed files its pages, or checks its peers, by the model's name. So it is shown a name that also
says how the pages were written.
"""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from fp4_backend.cache import formats
from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.integrations.vllm import support
from fp4_backend.integrations.vllm.mla.support import is_sparse
from fp4_backend.integrations.vllm.packing import PACKED
from fp4_backend.integrations.vllm.placement import model_obstacle
from fp4_backend.integrations.vllm.scales import probe
from fp4_backend.integrations.vllm.scales.checkpoint import weights_digest
from fp4_backend.integrations.vllm.selection import is_ours, named_backends
from fp4_backend.mla import formats as mla_formats
from fp4_backend.options import BACKEND_NAME, Options
from fp4_backend.smoothing.calibration import Calibration
from fp4_backend.smoothing.scales import SCALES_VERSION

_OFFLOADING, _SIMPLE_OFFLOADING = "OffloadingConnector", "SimpleCPUOffloadConnector"
_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
_IN_MEMORY = "CPUOffloadingSpec"
_SPECS, _TIERS = (_IN_MEMORY, "TieringOffloadingSpec", "FSOffloadingSpec"), ("fs", "obj", "p2p")
_WHY_NOT = {
    "LMCacheConnectorV1": ", which moves single tokens and so would tear a page",
    "LMCacheMPConnector": ", which has never carried our pages, as LMCache 0.5.7 does not load it in this vLLM",
}
# The last has its own entry.
_NOT_IN_PAGES = ("preset", "kernels", "ring_tokens", "share_prefixes", "prefill_bits", "smoothing")


def connector_refusals(config: Any, options: Options) -> list[str]:
    """Others copy single tokens, which would tear a page, or would not keep our pages apart."""
    reasons = []
    for name, settings in _connectors(config):
        if name not in (_OFFLOADING, _SIMPLE_OFFLOADING, *_NIXL):
            remedy = f"use {_OFFLOADING}, {_SIMPLE_OFFLOADING} or {_NIXL[0]}"
            reasons.append(refusal(f"the KV connector {name}{_WHY_NOT.get(name, '')}", remedy))
        if (spec := settings.get("spec_name", _IN_MEMORY)) not in _SPECS:
            reasons.append(refusal(f"the offloading spec {spec}", f"use one of {', '.join(_SPECS)}"))
        for tier in settings.get("secondary_tiers", ()):
            if (kind := tier.get("type")) not in _TIERS:
                reasons.append(refusal(f"the offloading tier {kind}", f"use one of {', '.join(_TIERS)}"))
        for setting, needed in ("canonical_layout", False), ("enforce_handshake_compat", True):
            if bool(settings.get(setting, needed)) != needed:
                reasons.append(refusal(f"this value of the connector setting {setting}", "leave it out"))
    if pages_leave_the_engine(config) and options.smoothing == "weights" and config.load_config.load_format == "dummy":
        what = "sharing pages through a connector when the weights that smooth them are dummies"
        reasons.append(refusal(what, 'set the option "smoothing" to "off" or to a calibration file'))
    return reasons


def pages_leave_the_engine(config: Any) -> bool:
    return any(
        name in _NIXL or settings.get("spec_name", _IN_MEMORY) != _IN_MEMORY for name, settings in _connectors(config)
    )


def page_identity(config: Any) -> str:
    """Equal for engines that can read each other's pages. Stored pages are filed under it, so it must not drift."""
    options, model, defaults = support.engine_options(config), config.model_config, asdict(Options())
    factors = {name: value for name, value in asdict(options).items() if value != defaults[name]}
    factors = {name: value for name, value in factors.items() if name not in _NOT_IN_PAGES}
    factors["format"] = (mla_formats if model.use_mla else formats).FORMAT_VERSION
    factors |= _stock_layers(config)
    if sizes := _smaller_values(config, options):
        factors["sizes"] = sizes
    if model.use_mla and is_sparse(model):
        factors["layout"] = "token-major"
    if options.sparse_share != "off":
        factors["summaries"] = formats.SUMMARY_VERSION
    if options.smoothing != "off":
        factors["smoothing"] = _origin_of_scales(config)
        factors |= {"mean": "subtracted"} if model.use_mla else {}
    if options.calibration_file:
        scales = Calibration.load(options.calibration_file).scales
        factors["calibration"] = {name: layer.tolist() for name, layer in scales.items()}
    return hashlib.sha256(json.dumps(factors, sort_keys=True).encode()).hexdigest()[:16]


def as_connectors_see(config: Any) -> Any:
    shown = copy.copy(config)
    shown.model_config = copy.copy(config.model_config)
    shown.model_config.model = f"{config.model_config.model}@fp4-{page_identity(config)}"
    return shown


def _smaller_values(config: Any, options: Options) -> list[tuple[int, int]]:
    """The stored sizes of keys and values, where they differ. It is empty for most models."""
    drafting, found = config.speculative_config, set()
    for model in config.model_config, drafting and drafting.draft_model_config:
        for prefix in ("", "swa_") if model and not model.use_mla else ():
            head_size = getattr(model.hf_text_config, f"{prefix}head_dim", None) or model.get_head_size()
            value_size = getattr(model.hf_text_config, f"{prefix}v_head_dim", None) or head_size
            if value_size < head_size <= formats.HEAD_SIZES[-1]:
                found.add(formats.PageFormat.for_heads(head_size, options, value_size).sizes)
    return sorted(sizes for sizes in found if sizes[0] != sizes[1])


def _stock_layers(config: Any) -> dict[str, Any]:
    """What decides which layers are not ours, and their bytes. It is empty where all are ours."""
    cache, drafting = config.cache_config, config.speculative_config
    models = [model for model in (config.model_config, drafting and drafting.draft_model_config) if model]
    backends = named_backends(config)
    all_ours = is_ours(config.attention_config.backend) and set(backends.values()) <= {BACKEND_NAME}
    factors = {
        "obstacles": [obstacle.cause for model in models if (obstacle := model_obstacle(config, model))],
        "skipped": sorted(set(cache.kv_cache_dtype_skip_layers)),
        "windows": getattr(cache, "sliding_window_cache_dtype", None),
        "backends": None if all_ours else backends,
        "packed": cache.kv_cache_layout == PACKED,
    }
    factors = {name: value for name, value in factors.items() if value}
    return factors and factors | {"cache type": cache.cache_dtype}


def _origin_of_scales(config: Any) -> list[Any]:
    """Not the scales themselves, whose last digits depend on the GPU and on the number of ranks."""
    load, draft = config.load_config, config.speculative_config and config.speculative_config.draft_model_config
    if load.load_format == "dummy":
        return ["dummy"]
    models = [model for model in (config.model_config, draft) if model]
    weights = {(weights_digest(model, load), str(model.quantization), model.model_impl) for model in models}
    return [SCALES_VERSION, sorted(weights), probe.sequences_for(config)]


def _connectors(config: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The name and settings of each."""
    transfer = config.kv_transfer_config
    waiting = [vars(transfer)] if transfer is not None and transfer.kv_connector else []
    while waiting:
        given = waiting.pop()
        name, settings = given.get("kv_connector"), given.get("kv_connector_extra_config") or {}
        if module := given.get("kv_connector_module_path"):
            yield f"{module}.{name}", settings
        elif name == "MultiConnector":
            waiting += settings.get("connectors", ())
        else:
            yield str(name), settings
