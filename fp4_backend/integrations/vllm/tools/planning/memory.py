"""What a worker's memory goes to. Weights, rings and the workspace are counted; the rest is an estimate."""

import re
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import nn

from fp4_backend.integrations.vllm.built_model import is_served
from fp4_backend.integrations.vllm.tools.planning.engine import DryWorker
from fp4_backend.integrations.vllm.tools.planning.gpus import Gpu

# Fitted to the one engine that docs/planning.md names.
_RUNTIME_BYTES = 2_400 << 20  # the driver, libraries and compiled kernels
_GRAPH_BYTES = 1_000 << 20
_HIDDEN_STATES = 12  # in 16 bits, for each token of a step
_LOGIT_COPIES = 4  # in FP32, for each request


@dataclass(frozen=True)
class Memory:
    """Bytes on one GPU."""

    cache: int
    ring: int
    workspace: int
    weights: int
    activations_and_graphs: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def divide_memory(worker: DryWorker, gpu: Gpu) -> Memory:
    config, cache = worker.vllm_config, worker.vllm_config.cache_config
    ours = [layer.impl for layer in worker.attention_layers().values() if is_served(layer)]
    others = (
        sum(impl.layer.residuals.nbytes for impl in ours if not impl.shares_with),
        max((impl.workspace_bytes() for impl in ours if hasattr(impl, "workspace_bytes")), default=0),
        _weight_bytes(worker),
        _estimate_activations_and_graphs(config),
    )
    allowed = int(gpu.memory * cache.resolved_gpu_memory_utilization)
    return Memory(cache.kv_cache_memory_bytes or max(allowed - sum(others), 0), *others)


def _weight_bytes(worker: DryWorker) -> int:
    models = nn.ModuleList(model for model in (worker.get_model(), worker.get_draft_model()) if model is not None)
    held = sum(tensor.nbytes for tensor in chain(models.parameters(), models.buffers()))
    for module in models.modules():  # those that are quantised as they load still have their 16 bits
        if getattr(method := getattr(module, "quant_method", None), "uses_meta_device", False):
            bits = 4 if re.search("fp4|int4", type(method).__name__, re.IGNORECASE) else 8
            matrices = (weight for weight in module.parameters(recurse=False) if weight.itemsize == 2)
            held -= sum(weight.numel() * (16 - bits) // 8 for weight in matrices)
    return max(held - int(worker.vllm_config.offload_config.uva.cpu_offload_gb * 2**30), 0)


def _estimate_activations_and_graphs(config: Any) -> int:
    model, scheduler = config.model_config, config.scheduler_config
    hidden = _HIDDEN_STATES * 2 * scheduler.max_num_batched_tokens * model.get_hidden_size()
    logits = _LOGIT_COPIES * 4 * scheduler.max_num_seqs * model.get_vocab_size()
    return _RUNTIME_BYTES + (0 if model.enforce_eager else _GRAPH_BYTES) + hidden + logits


def check_room(memory: Memory, gpu: Gpu, cache_takes_the_rest: bool) -> None:
    if memory.cache if cache_takes_the_rest else (not gpu.memory or memory.total <= gpu.memory):
        return
    needs = f"about {memory.total / 2**30:.1f} GiB a GPU, with {memory.weights / 2**30:.1f} of weights"
    remedy = "raise --tensor-parallel-size, quantise the weights, or name a larger --gpu"
    if memory.cache:
        remedy = f"lower --kv-cache-memory-bytes, {remedy}"
    raise ValueError(
        f"the engine needs {needs}, more than it gets of the {gpu.name}'s {gpu.memory / 2**30:.1f}; {remedy}"
    )
