"""One launch command with each of three caches."""

import logging
import re
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any
from unittest.mock import patch

import torch

from fp4_backend.integrations.vllm import announce, launch, names
from fp4_backend.integrations.vllm.tools import logs
from fp4_backend.integrations.vllm.tools.messages import cause_of
from fp4_backend.integrations.vllm.tools.planning import gpus, stand_ins
from fp4_backend.integrations.vllm.tools.planning.command import ServeCommand
from fp4_backend.integrations.vllm.tools.planning.engine import DryExecutor
from fp4_backend.integrations.vllm.tools.planning.gpus import Gpu
from fp4_backend.integrations.vllm.tools.planning.memory import check_room, divide_memory
from fp4_backend.integrations.vllm.tools.planning.report import CACHES, Plan
from fp4_backend.options import BACKEND_NAME

_AMPLE = 1 << 20  # times the memory, in which any request fits
_PYDANTIC_OPENING = re.compile(r"^1 validation error for \w+ (Value error, )?")
_REFUSAL = f"{BACKEND_NAME} does not"


def make_plan(words: Sequence[str], gpu: Gpu | None) -> Plan:
    """`words` follow `vllm serve`. Call `stand_ins.install` before this module is imported."""
    plan, command = Plan(), ServeCommand(words)
    with _listing_faults(plan.problems), _listing_log(plan.start_up):
        command.select_backend()
        arguments, plan.command = command.parse(), command.for_a_shell()
        plan.estimated = not (arguments.kv_cache_memory_bytes or arguments.num_gpu_blocks_override)
        if gpu is gpus.CPU_MODE and plan.estimated:  # only a GPU has a memory to divide
            gpu = None
        stand_ins.plan_for(gpu or (gpus.DEFAULT if plan.estimated else gpus.UNNAMED))
        plan.gpu = stand_ins.gpu.name if stand_ins.gpu.memory else None
        config = _configure(arguments, plan.problems)
        plan.notes += _assumptions(config, gpu, plan)
        _try_cache(plan, "fp4", config, plan.problems)
        in_16_bits = "float16" if config.model_config.dtype == torch.float16 else "bfloat16"
        for cache, dtype in ("fp8", "fp8"), ("bf16", in_16_bits):
            faults: list[str] = []
            with _listing_faults(faults):
                _try_cache(plan, cache, _configure(_with_stock_cache(command.parse(), dtype), faults), faults)
            plan.notes += [f"With {CACHES[cache]}, vLLM would stop: {it}" for it in faults if it not in plan.problems]
    plan.supported = not plan.problems
    for lines in plan.problems, plan.start_up, plan.notes:
        lines[:] = command.redactor.hide(list(dict.fromkeys(lines)))
    return plan


def _configure(arguments: Namespace, problems: list[str]) -> Any:
    """Our refusals go to `problems`, and the configuration is still returned, so that the layers can show theirs."""
    engine, made = names.AsyncEngineArgs.from_cli_args(arguments), []

    def create() -> Any:
        made.append(engine.create_engine_config.__wrapped__(engine, names.UsageContext.OPENAI_API_SERVER))
        return made[0]

    try:
        launch.create_config(engine, create)
    except ValueError as refusals:
        if not made:
            raise
        problems += str(refusals).splitlines()
    (config,) = made
    if config.parallel_config.data_parallel_size > 1 and not config.model_config.is_moe:
        config.parallel_config.reconfigure_for_independent_dp_rank()
    return config


def _with_stock_cache(arguments: Namespace, dtype: str) -> Namespace:
    """vLLM then chooses every backend."""
    arguments.attention_backend = arguments.attention_config.backend = None
    arguments.attention_config.backend_per_kind = {}
    arguments.kv_cache_dtype, arguments.kv_cache_dtype_skip_layers = dtype, []
    (arguments.speculative_config or {}).pop("attention_backend", None)
    return arguments


def _try_cache(plan: Plan, cache: str, config: Any, faults: list[str]) -> None:
    executor, found = None, list[str]()
    with _listing_faults(found, "vLLM cannot build this model from its configuration alone: "):
        executor = DryExecutor(config)
    # Another fault may only follow from what has been refused.
    faults += [line for line in found if not faults or line.startswith(_REFUSAL)]
    if executor is None:
        return
    stages = [divide_memory(worker, stand_ins.gpu) for worker in executor.workers]
    fullest = max(stages, key=lambda stage: stage.total - stage.cache)
    if cache == "fp4":
        plan.memory = asdict(fullest)
        for worker in executor.workers:
            for name, layer in worker.attention_layers().items():
                plan.layers.setdefault(layer.get_attn_backend().get_name(), []).append(name)
    with _listing_faults(faults):
        check_room(fullest, stand_ins.gpu, plan.estimated)
    if fullest.cache or not plan.estimated:
        with _listing_faults(faults):
            _count(plan, cache, executor, [stage.cache for stage in stages])


def _count(plan: Plan, cache: str, executor: DryExecutor, cache_bytes: list[int]) -> None:
    """Raises if the engine would not start, but first counts what fits."""
    try:
        times, (config, blocks) = 1, executor.size_cache(cache_bytes)
    except ValueError:  # any cause but the memory is raised again
        times, (config, blocks) = _AMPLE, executor.size_cache([size * _AMPLE for size in cache_bytes])
    length = config.model_config.max_model_len
    if tokens := config.cache_config.kv_cache_size_tokens:
        plan.tokens[cache], plan.max_model_len[cache] = tokens // times, length
        plan.requests[cache] = round(config.cache_config.kv_cache_max_concurrency / times, 2)
    if times == _AMPLE:
        raise ValueError(
            f"the cache cannot hold one request of {length:,} tokens; lower --max-model-len or set it to auto, "
            "or give the cache more memory"
        )
    if plan.gpu:  # a hybrid's graphs need a block for each of --max-num-seqs, whose default depends on the GPU
        limits = {"kv_cache_config": blocks, "max_num_reqs": config.scheduler_config.max_num_seqs}
        support = names.AttentionCGSupport.UNIFORM_BATCH, BACKEND_NAME, 1 + config.num_speculative_tokens
        config.compilation_config.resolve_cudagraph_mode_and_sizes(*support, **limits)


def _assumptions(config: Any, gpu: Gpu | None, plan: Plan) -> Iterator[str]:
    parallel, scheduler, planned = config.parallel_config, config.scheduler_config, stand_ins.gpu
    share = config.cache_config.resolved_gpu_memory_utilization
    memory = f" at {share:.0%} of {planned.memory / 2**30:.1f} GiB" if plan.estimated else ""
    limits = f"{scheduler.max_num_seqs:,} requests and {scheduler.max_num_batched_tokens:,} tokens"
    yield f"This is for one engine on {parallel.world_size} x {planned.name}{memory}, with steps of up to {limits}."
    if gpu in (None, gpus.CPU_MODE):
        yield "No GPU was found. Name yours with --gpu, since vLLM's defaults depend on it."
    if plan.estimated:
        yield "The cache gets what is left, so its tokens are estimates too. --kv-cache-memory-bytes makes them exact."
    if "${SECRET_1" in (plan.command or ""):
        yield "Where you gave a secret, the command has a SECRET variable. Set it first."


@contextmanager
def _listing_faults(faults: list[str], if_unexpected: str = "") -> Iterator[None]:
    """Our refusals keep their lines. vLLM raises all kinds for a bad command."""
    try:
        yield
    except Exception as error:
        if logs.is_debugging():
            traceback.print_exc()
        lines, cause = str(error).splitlines(), _PYDANTIC_OPENING.sub("", cause_of(error))
        if set(lines) & set(faults) or str(error).startswith(_REFUSAL):
            faults += lines
        elif isinstance(error, ValueError | NotImplementedError) or not if_unexpected:
            faults.append(cause)
        else:
            faults.append(f"{if_unexpected}{cause}; check config.json and the flags, or try vllm serve itself")


def _listing_log(lines: list[str]) -> AbstractContextManager[object]:
    """Not by a handler, which vLLM removes as it configures its logging."""
    return patch.multiple(
        announce.logger,
        isEnabledFor=lambda level: level >= logging.INFO,
        handle=lambda record: lines.append(record.getMessage()),
    )
