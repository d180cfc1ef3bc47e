"""One engine in this process, stepped by hand and timed at each shape."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fp4_backend.bench.serve.capacity import SPARE_STEPS, Capacity
from fp4_backend.bench.serve.report import EngineResult, ShapeResult
from fp4_backend.bench.shapes import EngineShape
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools.local import explained, uses_gpu

SETTLING_STEPS = 8
_WARM_UP_REQUESTS = 3  # enough for a step that mixes decodes with a prefill


class CrowdedError(Exception):
    """The engine did not keep every request decoding."""


def time_engine(label: str, arguments: dict[str, Any], shapes: Sequence[EngineShape], steps: int) -> EngineResult:
    print(f"Starting the {label} engine.", file=sys.stderr, flush=True)
    with explained(f"the {label} engine failed"):
        from vllm import LLM

        engine = LLM(**arguments).llm_engine
        try:
            return EngineTimer(engine, steps).time_shapes(shapes)
        finally:
            with suppress(RuntimeError):  # after a fault on the GPU; the shapes before it still count
                engine.engine_core.shutdown()


class EngineTimer:
    def __init__(self, engine: Any, steps: int) -> None:
        self.engine, self.steps, self.batches, self.rng = engine, steps, 0, np.random.default_rng(0)
        config = engine.vllm_config
        cache, scheduler = config.cache_config, config.scheduler_config
        self.vocabulary = config.model_config.get_vocab_size()
        self.capacity = Capacity(
            blocks=round(cache.kv_cache_size_tokens / cache.block_size),
            block_tokens=cache.block_size,
            step_tokens=scheduler.max_num_batched_tokens,
            max_requests=scheduler.max_num_seqs,
            max_length=config.model_config.max_model_len,
        )

    def time_shapes(self, shapes: Sequence[EngineShape]) -> EngineResult:
        """A shape that fails does not cost the others."""
        result = EngineResult(cache_tokens=self.capacity.blocks * self.capacity.block_tokens)
        for shape in shapes:
            try:
                with explained("not measured"):
                    result.shapes[str(shape)] = self._time_shape(shape)
            except ValueError as error:
                result.skipped[str(shape)] = str(error)
        return result

    def _time_shape(self, shape: EngineShape) -> ShapeResult:
        decode_steps = SETTLING_STEPS + self.steps
        requests = shape.requests or max(1, self.capacity.most_requests(shape.context, decode_steps))
        if obstacle := self.capacity.obstacle(requests, shape.context, decode_steps):
            raise ValueError(obstacle.message)
        next_one = None if shape.requests else self.capacity.obstacle(requests + 1, shape.context, decode_steps)
        warming = min(requests, _WARM_UP_REQUESTS)
        with self._batch(warming, shape.context):
            self._prefill(warming)
            self.engine.step()
        while True:
            print(f"Timing {requests} requests of {shape.context} tokens.", file=sys.stderr, flush=True)
            try:
                return replace(
                    self._time_batch(requests, shape.context), limited_by=next_one.limit if next_one else None
                )
            except CrowdedError:
                if shape.requests or requests == 1:
                    raise
                requests = requests * 9 // 10  # windows and recurrent states make vLLM's capacity an estimate

    def _time_batch(self, requests: int, context: int) -> ShapeResult:
        with self._batch(requests, context):
            started = _now()
            self._prefill(requests)
            prefill_seconds = _now() - started
            for _ in range(SETTLING_STEPS):
                self.engine.step()
            started = _now()
            for _ in range(self.steps):
                if (decoded := len(self.engine.step())) != requests:
                    raise CrowdedError(f"a step decoded {decoded} of {requests} requests; pass smaller --shapes")
            step_seconds = (_now() - started) / self.steps
        return ShapeResult(
            requests=requests,
            context=context,
            decode_step_ms=step_seconds * 1e3,
            decode_tokens_per_second=requests / step_seconds,
            prefill_tokens_per_second=requests * context / prefill_seconds,
        )

    def _prefill(self, requests: int) -> None:
        answering: set[str] = set()
        while len(answering) < requests:
            for output in self.engine.step():
                if output.finished:
                    raise CrowdedError(f"a request ended before all {requests} had started; pass smaller --shapes")
                answering.add(output.request_id)

    @contextmanager
    def _batch(self, requests: int, context: int) -> Iterator[None]:
        """Random prompts that generate until they are aborted."""
        from vllm import SamplingParams

        self.batches += 1
        ids = [f"{self.batches}.{request}" for request in range(requests)]
        sampling = SamplingParams(
            temperature=0,
            max_tokens=self.capacity.max_length - context,
            ignore_eos=True,
            detokenize=False,
            output_kind=names.RequestOutputKind.DELTA,
        )
        for name in ids:
            # Special tokens lie at the ends of a vocabulary.
            prompt = self.rng.integers(self.vocabulary // 4, self.vocabulary * 3 // 4, context).tolist()
            self.engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, sampling)
        try:
            yield
        except CrowdedError:
            self._abort(ids)
            raise
        self._abort(ids)

    def _abort(self, ids: list[str]) -> None:
        self.engine.abort_request(ids)
        for _ in range(SPARE_STEPS):  # steps in flight still hold their blocks
            self.engine.step()


def _now() -> float:
    if uses_gpu():
        torch.cuda.synchronize()
    return time.perf_counter()
