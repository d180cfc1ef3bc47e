"""Texts through the real engine, one token a step, for `fp4-backend eval`.

A prefill attends to its own chunk exactly, so scoring a prompt would never read the cache. Here
the engine decodes, and vLLM's trace replay makes it emit the text's tokens instead of its own.
"""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.scales.probe import our_layers
from fp4_backend.integrations.vllm.tools.local import explained
from fp4_backend.sparse.counters import PageCounters

TOP_TOKENS = 256
# What replaying needs of an engine.
ENGINE_ARGUMENTS = {
    "enable_trace_replay": True,
    "max_logprobs": TOP_TOKENS,
    "logprobs_mode": "raw_logprobs",
    "enable_prefix_caching": False,
    "speculative_config": None,
    "disable_log_stats": False,  # or preemptions go uncounted
    "generation_config": "vllm",
}


@dataclass(frozen=True)
class Replay:
    tokens: list[int]
    prefilled: int  # the tokens after these are decoded
    scored: Sequence[int]  # the positions of the tokens whose predictions are kept, in order

    def __post_init__(self) -> None:
        # A prefill predicts one more token, and only a prefill of one token reads the cache to do so.
        if self.scored[0] < self.prefilled + (self.prefilled > 1):
            raise ValueError(f"token {self.scored[0]} would be predicted without the cache")

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def steps(self) -> int:
        return len(self.tokens) - self.prefilled

    @cached_property
    def scored_steps(self) -> frozenset[int]:
        return frozenset(position - self.prefilled for position in self.scored)


@dataclass(frozen=True)
class Completion:
    """A greedy answer."""

    prompt: list[int]
    steps: int  # at most
    stop: list[str]

    @property
    def length(self) -> int:
        return len(self.prompt) + self.steps


@dataclass(frozen=True)
class Predictions:
    """A row for each scored token: that token first, then the likeliest ones in order."""

    tokens: np.ndarray
    logprobs: np.ndarray


Request = Replay | Completion


@dataclass(frozen=True)
class EngineRun:
    answers: list[Any]  # Predictions for a Replay, and text for a Completion
    backends: list[str]
    smoothing: list[str]  # where the FP4_STREAM layers took their scales from
    pages_read: dict[str, float] = field(default_factory=dict)  # by phase: the share that sparse layers read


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
            llm.collective_rpc(_start_counters)
            steps, interval = sum(request.steps for request in requests), 0.2 if sys.stderr.isatty() else 15
            with tqdm(desc=label, total=steps, unit=" tokens", position=line, mininterval=interval) as progress:
                answers = answer_all(llm.llm_engine, requests, progress.update)
            pages_read = llm.collective_rpc(_read_counters)[0]
        finally:
            llm.llm_engine.engine_core.shutdown()
    return EngineRun(answers, sorted(backends), sorted(smoothing), pages_read)


def answer_all(engine: Any, requests: Sequence[Request], advance: Callable[[int], object]) -> list[Any]:
    """Admit only what the cache holds: a preempted request would come back through a prefill."""
    room = engine.vllm_config.cache_config.kv_cache_size_tokens
    waiting = deque(sorted(range(len(requests)), key=lambda index: -requests[index].steps))
    running: dict[int, list[Any]] = {}
    answers: list[Any] = [None] * len(requests)
    in_use = 0
    while waiting or running:
        while waiting and (not running or in_use + _footprint(requests[waiting[0]]) <= room):
            index = waiting.popleft()
            running[index], in_use = [], in_use + _footprint(requests[index])
            _add(engine, str(index), requests[index])
        for output in engine.step():
            index = int(output.request_id)
            request, steps = requests[index], running[index]
            steps.append(_keep(request, len(steps), output.outputs[0]))
            advance(1)
            if not output.finished:
                continue
            if not output.metrics.num_preemptions:
                answers[index] = "".join(steps) if isinstance(request, Completion) else _stack(request, steps)
                advance(request.steps - len(steps))
            elif room:
                room = room // 2 if room > _footprint(request) else 0
                waiting.append(index)
                advance(-len(steps))
            else:
                raise ValueError("the cache is too small for one request; pass a smaller --max-length")
            in_use -= _footprint(request)
            del running[index]
    return answers


def _footprint(request: Request) -> int:
    return request.length + 2 * PAGE_TOKENS


def _add(engine: Any, name: str, request: Request) -> None:
    from vllm import SamplingParams

    settings: dict[str, Any]
    if isinstance(request, Completion):
        prompt, settings = request.prompt, {"stop": request.stop}
    else:
        prompt, forced = request.tokens[: request.prefilled], request.tokens[request.prefilled :]
        settings = {
            "trace_decode_token_ids": forced,
            "logprobs": TOP_TOKENS,
            "flat_logprobs": True,
            "detokenize": False,
        }
    each_step = names.RequestOutputKind.DELTA
    sampling = SamplingParams(temperature=0, max_tokens=request.steps, output_kind=each_step, **settings)
    engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, sampling)


def _keep(request: Request, step: int, output: Any) -> Any:
    if isinstance(request, Completion):
        return output.text
    if list(output.token_ids) != [request.tokens[request.prefilled + step]]:
        raise RuntimeError(f"a step gave the tokens {output.token_ids}, and not the text's next one")
    if step not in request.scored_steps:
        return None
    return np.array(output.logprobs.token_ids[:], np.int32), np.array(output.logprobs.logprobs[:], np.float32)


def _stack(request: Replay, steps: list[Any]) -> Predictions:
    if len(steps) != request.steps:
        raise RuntimeError(f"a text of {request.steps} tokens ended after {len(steps)}")
    return Predictions(*map(np.stack, zip(*filter(None, steps), strict=True)))


def _describe_layers(worker: Any) -> tuple[list[str], list[str]]:
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    backends = [layer.attn_backend.get_name() for layer in layers if hasattr(layer, "attn_backend")]
    impls = [getattr(layer, "impl", None) for layer in layers]
    return backends, [impl.smoothing.source for impl in impls if impl and hasattr(impl, "smoothing")]


def _start_counters(worker: Any) -> None:
    counters = PageCounters()
    for impl in our_layers(worker).values():
        impl.layer.counters = counters


def _read_counters(worker: Any) -> dict[str, float]:
    return next((impl.layer.counters.shares() for impl in our_layers(worker).values()), {})
