"""Whole engines, one after another: cache capacity, prefill and decode through vLLM."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fp4_backend.bench.serve.backends import DEFAULT_BACKENDS, OURS, warn_of_compilation
from fp4_backend.bench.serve.capacity import SPARE_STEPS
from fp4_backend.bench.serve.lineup import Lineup
from fp4_backend.bench.serve.models import DEFAULT_MODEL, loadable
from fp4_backend.bench.serve.report import EngineResult
from fp4_backend.bench.serve.timing import SETTLING_STEPS, time_engine
from fp4_backend.bench.shapes import EngineShape
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.integrations.vllm.tools.processes import run_in_processes

_EXTRA_TOKENS = 4096  # that a request generates while others prefill
_LENGTH_STEP = 256  # whole blocks, so that vLLM reports all of its cache
_SMALL_GPU_REQUESTS, _LARGE_GPU_REQUESTS = 256, 1024  # vLLM's defaults for max_num_seqs
_GRAPH_SIZE_STEP, _LARGEST_GRAPH = 16, 512
# What the measurement needs of an engine: every prompt computed, and one token a request in each step.
_RESERVED = {"enable_prefix_caching": False, "speculative_config": None}


def bench_serve(lineup: Lineup, shapes: Sequence[EngineShape], steps: int) -> Iterator[tuple[str, EngineResult]]:
    """Each engine's result as it ends. Ours go first, and only the failure of the plain one ends the run."""
    lineup.check(_RESERVED, "smollm2-135m --shapes 4x256")
    model, shapes = lineup.model or DEFAULT_MODEL, list(dict.fromkeys(shapes))
    memory = local.prepare(model, "MODEL")
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # greedy decoding would compile it and never call it
    with loadable(model) as (location, loading):
        config = local.model_config(location, loading | dict(lineup.engine_arguments))
        labels = lineup.labels(DEFAULT_BACKENDS, config)
        warn_of_compilation(labels)
        defaults = loading | engine_defaults(shapes, steps, config.max_model_len)
        defaults |= {"model": location, "skip_tokenizer_init": not config.is_multimodal_model, **_RESERVED}
        if lineup.cache_bytes:
            defaults |= memory | {"kv_cache_memory_bytes": lineup.cache_bytes}
        for label in labels:
            job = partial(time_engine, label, lineup.arguments(label, defaults, config), shapes, steps)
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


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
