"""Texts through the real engine, one token a step, for `fp4-backend eval`.

A prefill attends to its own chunk exactly, so scoring a prompt would never read the cache. Here
the engine decodes, and vLLM's trace replay makes it emit the text's tokens instead of its own.
"""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any
from uuid import uuid4

import numpy as np
from tqdm import tqdm

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.capacity import bytes_a_token
from fp4_backend.integrations.vllm.scales.probe import our_layers
from fp4_backend.integrations.vllm.tools.local import explained
from fp4_backend.integrations.vllm.tools.requests import Completion, Generation, Predictions, Prefix, Replay, Request
from fp4_backend.sparse.counters import PageCounters

TOP_TOKENS = 256
# What replaying needs of an engine.
ENGINE_ARGUMENTS = {
    "enable_trace_replay": True,
    "max_logprobs": TOP_TOKENS,
    "logprobs_mode": "raw_logprobs",
    "speculative_config": None,
    "disable_log_stats": False,  # or preemptions go uncounted
    "generation_config": "vllm",
}
_PREFIX = "prefix"  # the name of the request that prefills one


@dataclass(frozen=True)
class EngineRun:
    answers: list[Any]  # one for each request
    backends: list[str]
    smoothing: list[str]  # where the FP4_STREAM layers took their scales from
    pages_read: dict[str, float] = field(default_factory=dict)  # by phase: the share that sparse layers read
    token_bytes: float | None = None  # in the pages of all attention layers

    @property
    def prefix_hits(self) -> float | None:
        hits = [each.prefix_hit for each in self.answers if isinstance(each, Predictions)]
        return fmean(shares) if (shares := [hit for hit in hits if hit is not None]) else None


def run_engine(label: str, arguments: dict[str, Any], requests: Sequence[Request], line: int = 0) -> EngineRun:
    """Start an engine in this process. `line` is that of its progress bar."""
    print(f"Starting the {label} engine.", file=sys.stderr, flush=True)
    with explained(f"the {label} engine failed"):
        from vllm import LLM

        llm = LLM(**arguments)
        try:
            backends, smoothing = (
                set().union(*part) for part in zip(*llm.collective_rpc(_describe_layers), strict=True)
            )
            token_bytes = sum(llm.collective_rpc(_count_token_bytes))
            llm.collective_rpc(_start_counters)
            tokens = sum(request.steps for request in requests) + _prefix_tokens(requests)
            interval = 0.2 if sys.stderr.isatty() else 15
            with tqdm(desc=label, total=tokens, unit=" tokens", position=line, mininterval=interval) as progress:
                answers = answer_all(llm.llm_engine, requests, progress.update)
            pages_read = llm.collective_rpc(_read_counters)[0]
        finally:
            llm.llm_engine.engine_core.shutdown()
    return EngineRun(answers, sorted(backends), sorted(smoothing), pages_read, token_bytes)


def answer_all(engine: Any, requests: Sequence[Request], advance: Callable[[int], object]) -> list[Any]:
    """Admit only what the cache holds: a preempted request would come back through a prefill.

    The longest go first. Those with a prefix keep their order, and nothing is admitted while a prefix is prefilled,
    so its readers are the next to take pages.
    """
    room = engine.vllm_config.cache_config.kv_cache_size_tokens
    waiting = deque(sorted(range(len(requests)), key=lambda at: 0 if requests[at].prefix else -requests[at].steps))
    running: dict[int, list[Any]] = {}
    answers: list[Any] = [None] * len(requests)
    latest: Prefix | None = None
    prefilling = 0  # its tokens, until it is in the cache
    while waiting or running:
        while waiting and not prefilling:
            if running and _footprint([requests[index] for index in (*running, waiting[0])]) > room:
                break
            if (prefix := requests[waiting[0]].prefix) and prefix is not latest:
                latest, prefilling = prefix, len(prefix.tokens)
                _add(engine, _PREFIX, Completion(prefix.tokens, 1, []), is_shared=True)
            else:
                running[index := waiting.popleft()] = []
                _add(engine, str(index), requests[index], is_shared=bool(prefix))
        for output in engine.step():
            if output.request_id == _PREFIX:
                advance(prefilling)
                prefilling = 0
                continue
            index = int(output.request_id)
            request, steps = requests[index], running[index]
            steps.append(_keep(request, len(steps), output.outputs[0]))
            advance(1)
            if not output.finished:
                continue
            if not output.metrics.num_preemptions:
                answers[index] = _answer(request, steps, output)
                advance(request.steps - len(steps))
            elif room:
                room = room // 2 if room > _footprint([request]) else 0
                waiting.append(index)
                advance(-len(steps))
            else:
                raise ValueError("the cache is too small for one request; pass a smaller --max-length")
            del running[index]
    return answers


def _footprint(requests: Sequence[Request]) -> int:
    own = (len(request.tokens) if isinstance(request, Replay) else request.length for request in requests)
    return _prefix_tokens(requests) + sum(own) + 2 * PAGE_TOKENS * len(requests)


def _prefix_tokens(requests: Sequence[Request]) -> int:
    return sum(len(prefix.tokens) for prefix in {request.prefix for request in requests} if prefix)


def _add(engine: Any, name: str, request: Request, *, is_shared: bool) -> None:
    from vllm import SamplingParams

    settings: dict[str, Any]
    if isinstance(request, Completion):
        settings = {"stop": request.stop}
    else:
        settings = {
            "trace_decode_token_ids": request.tokens[request.prefilled :],
            "logprobs": TOP_TOKENS,
            "flat_logprobs": True,
            "detokenize": False,
        }
    each_step = names.RequestOutputKind.DELTA
    sampling = SamplingParams(temperature=0, max_tokens=request.steps, output_kind=each_step, **settings)
    # Without a salt, what a request reads from the cache would depend on those before it.
    salt = {} if is_shared else {"cache_salt": uuid4().hex}
    engine.add_request(name, {"type": "token", "prompt_token_ids": request.prompt, **salt}, sampling)


def _keep(request: Request, step: int, output: Any) -> Any:
    if isinstance(request, Completion):
        return output.text
    if list(output.token_ids) != [request.tokens[request.prefilled + step]]:
        raise RuntimeError(f"a step gave the tokens {output.token_ids}, and not the text's next one")
    if step not in request.scored_steps:
        return None
    return np.array(output.logprobs.token_ids[:], np.int32), np.array(output.logprobs.logprobs[:], np.float32)


def _answer(request: Request, steps: list[Any], last: Any) -> Predictions | Generation:
    if isinstance(request, Completion):
        return Generation("".join(steps), len(steps), last.outputs[0].finish_reason == "length")
    if len(steps) != request.steps:
        raise RuntimeError(f"a text of {request.steps} tokens ended after {len(steps)}")
    tokens, logprobs = map(np.stack, zip(*filter(None, steps), strict=True))
    hit = min(1, last.num_cached_tokens / len(request.prefix.tokens)) if request.prefix else None
    return Predictions(tokens, logprobs, hit)


def _describe_layers(worker: Any) -> tuple[list[str], list[str]]:
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    backends = [layer.attn_backend.get_name() for layer in layers if hasattr(layer, "attn_backend")]
    impls = [getattr(layer, "impl", None) for layer in layers]
    return backends, [impl.smoothing.source for impl in impls if impl and hasattr(impl, "smoothing")]


def _count_token_bytes(worker: Any) -> float:
    """A worker's groups also list the layers that read another's pages."""
    layers = worker.vllm_config.compilation_config.static_forward_context
    return bytes_a_token(
        spec
        for group in worker.model_runner.kv_cache_config.kv_cache_groups
        for name, spec in group.kv_cache_specs.items()
        if not getattr(layers[name], "kv_sharing_target_layer_name", None)
    )


def _start_counters(worker: Any) -> None:
    counters = PageCounters()
    for impl in our_layers(worker).values():
        impl.layer.counters = counters


def _read_counters(worker: Any) -> dict[str, float]:
    return next((impl.layer.counters.shares() for impl in our_layers(worker).values()), {})
