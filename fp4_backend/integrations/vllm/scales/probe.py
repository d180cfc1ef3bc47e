"""Running the probe through a worker's model, as vLLM runs its warm-up: past the scheduler, on an empty cache."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fp4_backend.integrations.shared.scales import adopt_measured, pooled_powers
from fp4_backend.integrations.vllm import names
from fp4_backend.smoothing.meter import Powers
from fp4_backend.smoothing.probe import probe_sequences

_REQUEST = "_fp4_probe_"


def our_layers(worker: Any) -> dict[str, Any]:
    """Inside a worker: the FP4_STREAM layers that write a cache, by name."""
    layers = worker.vllm_config.compilation_config.static_forward_context
    impls = {name: layer.impl for name, layer in layers.items() if hasattr(getattr(layer, "impl", None), "smoothing")}
    return {name: impl for name, impl in impls.items() if not impl.kv_sharing_target_layer_name}


def sequences_for(config: Any) -> list[list[int]]:
    model, drafting = copy.copy(config.model_config), config.speculative_config
    model.skip_tokenizer_init = False  # a trainer's engine often skips a tokenizer that the model has
    step_tokens = config.scheduler_config.max_num_batched_tokens
    most_tokens = min(
        step_tokens - (drafting.max_num_new_slots_for_drafting if drafting else 0), model.max_model_len - 1
    )
    limits = model.get_vocab_size(), getattr(model.hf_text_config, "bos_token_id", None), most_tokens
    try:
        tokenizer = names.cached_tokenizer_from_config(model)
        return probe_sequences(lambda text: tokenizer.encode(text, add_special_tokens=False), *limits)
    except Exception:  # each kind of tokenizer fails in its own way where its files are missing
        return probe_sequences(None, *limits)


def begin(worker: Any, keep_calibration: bool) -> None:
    for impl in our_layers(worker).values():
        if not keep_calibration:
            impl.smoothing.calibrated = None
        impl.smoothing.reset()


@torch.inference_mode()
def run_sequence(worker: Any, tokens: list[int]) -> None:
    """In one forward pass, so that attention is exact and data-parallel ranks stay in step."""
    runner, step, end = worker.model_runner, names.SchedulerOutput.make_empty(), names.SchedulerOutput.make_empty()
    request = names.NewRequestData.from_request(_request(runner, tokens), _blocks(runner, len(tokens)), tokens)
    step.scheduled_new_reqs, step.num_scheduled_tokens = [request], {_REQUEST: len(tokens)}
    step.total_num_scheduled_tokens = len(tokens)
    step.num_spec_tokens_to_schedule = worker.vllm_config.num_speculative_tokens
    # Requests that ended or were preempted keep their rows until the next step says so.
    step.preempted_req_ids, end.finished_req_ids = set(runner.req_states.req_id_to_index), {_REQUEST}
    with measuring(worker, len(tokens)), _without_connectors(runner):
        worker.execute_model(step)
        if not runner.is_pooling_model:
            worker.sample_tokens(None)
        worker.synchronize_device()  # the next step reuses this one's staging buffers
        worker.execute_model(end)


def finish(worker: Any) -> None:
    from fp4_backend.integrations.vllm.announce import logger  # commands import this module without vLLM too

    adopt_measured(_scales(worker), measured_powers(worker), logger)


@contextmanager
def measuring(worker: Any, sequence_tokens: int) -> Iterator[None]:
    measure(worker, sequence_tokens)
    try:
        yield
    finally:
        measure(worker, 0)


def measure(worker: Any, sequence_tokens: int) -> None:
    """From now on, each step is one whole sequence of this length. 0 ends that."""
    for impl in our_layers(worker).values():
        impl.smoothing.sequence_tokens = sequence_tokens


def measured_powers(worker: Any) -> dict[str, Powers]:
    return pooled_powers(_scales(worker), names.get_tp_group())


def _scales(worker: Any) -> dict[str, Any]:
    return {name: impl.smoothing for name, impl in our_layers(worker).items()}


def _request(runner: Any, tokens: list[int]) -> Any:
    from vllm import PoolingParams, SamplingParams

    if not runner.is_pooling_model:
        return names.Request(_REQUEST, tokens, SamplingParams(temperature=0, max_tokens=1, seed=0), None)
    pooling = PoolingParams(task=runner.model_config.get_pooling_task(runner.get_supported_tasks()))
    pooling.verify(runner.model_config)
    return names.Request(_REQUEST, tokens, None, pooling)


def _blocks(runner: Any, tokens: int) -> tuple[list[int], ...]:
    """Any but block 0, which stands for none."""
    needed, cache = names._warmup_block_counter(runner), runner.kv_cache_config
    free = itertools.cycle(range(1, runner.cache_config.num_gpu_blocks or cache.num_blocks))
    return tuple(list(itertools.islice(free, needed(tokens, group))) for group in cache.kv_cache_groups)


@contextmanager
def _without_connectors(runner: Any) -> Iterator[None]:
    runner.kv_connector.set_disabled(True)
    try:
        yield
    finally:
        runner.kv_connector.set_disabled(False)
