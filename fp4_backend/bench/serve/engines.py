"""Whole engines, one after another: cache capacity, prefill and decode through vLLM."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from fp4_backend.bench.serve.backends import BACKENDS, BF16, CPU_BACKENDS, DEFAULT_BACKENDS, OURS
from fp4_backend.bench.serve.capacity import SPARE_STEPS
from fp4_backend.bench.serve.models import DEFAULT_MODEL, loadable
from fp4_backend.bench.serve.report import EngineResult
from fp4_backend.bench.serve.timing import SETTLING_STEPS, time_engine
from fp4_backend.bench.shapes import TIMED_STEPS, EngineShape
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.integrations.vllm.tools.processes import run_in_processes
from fp4_backend.options import OPTIONS_KEY, Options
from fp4_backend.smoothing.calibration import Calibration

_EXTRA_TOKENS = 4096  # that a request generates while others prefill
_LENGTH_STEP = 256  # whole blocks, so that vLLM reports all of its cache
_SMALL_GPU_REQUESTS, _LARGE_GPU_REQUESTS = 256, 1024  # vLLM's defaults for max_num_seqs
_GRAPH_SIZE_STEP, _LARGEST_GRAPH = 16, 512
# What the measurement needs of an engine: every prompt computed, and one token a request in each step.
_RESERVED = {"enable_prefix_caching": False, "speculative_config": None, "kv_cache_dtype": "auto"}


@dataclass(frozen=True)
class ServeSettings:
    shapes: Sequence[EngineShape]
    model: str | None = None  # a built-in shape, a model id or a folder
    backends: Sequence[str] | None = None
    cache_bytes: int | None = None
    steps: int = TIMED_STEPS
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)
    variants: Mapping[str, Options] = field(default_factory=dict)  # further engines of ours, by label


def bench_serve(settings: ServeSettings) -> Iterator[tuple[str, EngineResult]]:
    """Each engine's result as it ends. Ours go first, and only the failure of the plain one ends the run."""
    backends = _check(settings)
    model, shapes = settings.model or DEFAULT_MODEL, list(dict.fromkeys(settings.shapes))
    memory = local.prepare(model, "MODEL")
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # greedy decoding would compile it and never call it
    with loadable(model) as (location, loading):
        config = local.model_config(location, loading | dict(settings.engine_arguments))
        if config.use_mla and not settings.backends:
            backends = [label for label in backends if label in (CPU_BACKENDS if local.uses_gpu() else [OURS])]
        if any(BACKENDS[label]["attention_backend"] == "FLASHINFER" for label in backends):
            print("FlashInfer compiles its kernels on first use, for minutes.", file=sys.stderr)
        defaults = loading | engine_defaults(shapes, settings.steps, config.max_model_len)
        defaults["skip_tokenizer_init"] = not config.is_multimodal_model
        if settings.cache_bytes:
            defaults |= memory | {"kv_cache_memory_bytes": settings.cache_bytes}
        ours = [label for label in backends if label == OURS]
        for label in dict.fromkeys([*ours, *settings.variants, *backends]):
            arguments = _arguments(settings, defaults, location, label)
            if label == BF16:  # a checkpoint can turn "auto" into FP8
                arguments["kv_cache_dtype"] = str(config.dtype).removeprefix("torch.")
            if config.use_mla and label in (BF16, "fp8") and local.uses_gpu():
                arguments["attention_backend"] = None  # FLASH_ATTN has no MLA, so vLLM chooses
            job = partial(time_engine, label, arguments, shapes, settings.steps)
            ((_, result),) = run_in_processes({label: job}, together=False, remedy="lower --cache-memory")
            if isinstance(result, ValueError) and label == OURS:
                raise result
            yield label, EngineResult(failure=str(result)) if isinstance(result, ValueError) else result


def engine_defaults(shapes: Sequence[EngineShape], steps: int, model_length: int) -> dict[str, Any]:
    """vLLM's own settings, but for lengths and CUDA graphs that no shape needs."""
    longest = max(shapes, key=lambda shape: shape.context)
    generated = SETTLING_STEPS + steps + SPARE_STEPS
    if longest.context + generated > model_length:
        raise ValueError(
            f"{longest} and {generated} generated tokens are beyond the model's {model_length}; pass shorter --shapes"
        )
    length = _round_up(longest.context + generated + _EXTRA_TOKENS, _LENGTH_STEP)
    defaults = {"max_model_len": min(length, model_length)}
    most = max(shape.requests or 0 for shape in shapes)
    if most > _SMALL_GPU_REQUESTS:
        defaults["max_num_seqs"] = max(most, _LARGE_GPU_REQUESTS)
    if all(shape.requests for shape in shapes) and most < _LARGEST_GRAPH:
        defaults["max_cudagraph_capture_size"] = _round_up(most, _GRAPH_SIZE_STEP)
    return defaults


def _check(settings: ServeSettings) -> list[str]:
    """Refuses what it can before vLLM is imported. Returns the backends in their order."""
    users = settings.engine_arguments
    _arguments(settings, {}, "", OURS)
    if settings.cache_bytes and "kv_cache_memory_bytes" in users:
        raise ValueError("--cache-memory sets kv_cache_memory_bytes; leave it out of --engine-args")
    extra = users.get("additional_config", {})
    if settings.variants and (not isinstance(extra, Mapping) or OPTIONS_KEY in extra):
        raise ValueError(
            f"--preset and --options set {OPTIONS_KEY} in additional_config; leave it out of --engine-args"
        )
    if isinstance(extra, Mapping):
        Options.parse(extra.get(OPTIONS_KEY, {}))
    for options in settings.variants.values():
        if options.calibration_file:
            Calibration.load(options.calibration_file)
    if local.uses_gpu():
        return [label for label in BACKENDS if label in (settings.backends or DEFAULT_BACKENDS)]
    if settings.model is None:
        example = "smollm2-135m --shapes 4x256"
        raise ValueError(f"{DEFAULT_MODEL} is too large without a GPU; name a small MODEL and shapes, like {example}")
    if needing_gpu := [label for label in settings.backends or () if label not in CPU_BACKENDS]:
        raise ValueError(f"{needing_gpu[0]} needs a GPU; choose --backends from {', '.join(CPU_BACKENDS)}")
    return [label for label in CPU_BACKENDS if label in (settings.backends or CPU_BACKENDS)]


def _arguments(settings: ServeSettings, defaults: dict[str, Any], location: str, label: str) -> dict[str, Any]:
    backend = label
    if options := settings.variants.get(label):
        backend, defaults = OURS, defaults | {"additional_config": {OPTIONS_KEY: asdict(options)}}
    reserved = {"model": location, **_RESERVED, **BACKENDS[backend]}
    if backend != OURS and not local.uses_gpu():
        reserved["attention_backend"] = names.CPU_BACKEND
    return local.merge_arguments(defaults, dict(settings.engine_arguments), reserved)


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
