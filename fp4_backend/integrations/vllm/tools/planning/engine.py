"""An engine that stops once it knows the size of its cache. vLLM's core asks its workers as ever."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from vllm.platforms import current_platform

from fp4_backend.integrations.vllm import impl, names, start_up
from fp4_backend.integrations.vllm.built_model import is_served, keeps_keys
from fp4_backend.integrations.vllm.runner import patch_runner
from fp4_backend.integrations.vllm.tools.planning import gpus, stand_ins
from fp4_backend.integrations.vllm.tools.planning.ranks import as_rank
from fp4_backend.integrations.vllm.tools.planning.shapes import ShapesOnly

# They would allocate the cache, and run the model.
_SKIPPED = ("initialize_from_config", "compile_or_warm_up_model", patch_runner)


class DryWorker(names.WorkerBase):
    """The first of a pipeline stage. The others hold shards of the same size."""

    def __init__(self, config: Any, stage: int) -> None:
        self.vllm_config = config = copy.deepcopy(config)
        config.device_config.device = device = torch.device("cpu")
        config.load_config.load_format = "dummy"  # other loaders may open the checkpoint as they are made
        config.parallel_config.enable_elastic_ep = False  # it would connect to the other engines
        parallel, self.cache_bytes, self.speculator = config.parallel_config, 0, None
        self.dcp_size = parallel.decode_context_parallel_size
        self.rank = stage * parallel.world_size // parallel.pipeline_parallel_size
        with (
            self.running(),
            patch.object(names.BaseModelLoader, "load_model", _build),
            patch.object(impl, "warm_up"),
            patch.object(impl.LayerSmoothing, "calibrate"),  # it compares a calibration file with the weights
        ):
            names.init_workspace_manager(device)
            self.model = _build(None, config, config.model_config)
            if config.speculative_config and stage == parallel.pipeline_parallel_size - 1:
                self._build_drafter(device)
            current_platform.update_block_size_for_backend(config)

    @contextmanager
    def running(self) -> Iterator[None]:
        config = self.vllm_config
        with names.set_current_vllm_config(config), as_rank(self.rank, config.parallel_config), ShapesOnly():
            yield

    def _build_drafter(self, device: torch.device) -> None:
        drafting = self.vllm_config.speculative_config
        if drafting.draft_model_config and drafting.draft_model_config is not drafting.target_model_config:
            self.speculator = names.init_speculator(self.vllm_config, device, None)
            self.speculator.load_model(self.model)

    def get_model(self) -> nn.Module:
        return self.model

    def get_draft_model(self) -> nn.Module | None:
        return getattr(self.speculator, "model", None)

    def attention_layers(self) -> dict[str, Any]:
        layers = self.vllm_config.compilation_config.static_forward_context
        return {name: layer for name, layer in layers.items() if keeps_keys(layer)}

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        # On a CPU, some hybrids' layers keep one state fewer.
        with patch.object(current_platform, "is_cpu", lambda: stand_ins.gpu is gpus.CPU_MODE):
            return names.GPUModelRunner.get_kv_cache_layer_configs(self)

    def determine_available_memory(self) -> int:
        return self.cache_bytes

    def update_max_model_len(self, length: int) -> None:
        pass


def _build(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
    """In place of loading. Our layers then choose their pages and make their rings, as they do once weights are in."""
    with names.set_default_torch_dtype(model_config.dtype):
        model = names.BaseModelLoader.create_model(loader, vllm_config, model_config, prefix)
        layer: Any
        for layer in model.modules():
            if keeps_keys(layer) and is_served(layer):
                layer.impl.process_weights_after_loading(model_config.dtype)
    return model


class DryExecutor(names.Executor):
    def _init_executor(self) -> None:
        stages = range(self.parallel_config.pipeline_parallel_size)
        self.workers = [DryWorker(self.vllm_config, stage) for stage in stages]

    def collective_rpc(
        self, method: str | Callable[..., Any], timeout: object = None, args: tuple[Any, ...] = ()
    ) -> list[Any]:
        answers = []
        for worker in self.workers if method not in _SKIPPED else ():
            with worker.running():
                answers.append(method(worker, *args) if callable(method) else getattr(worker, method)(*args))
        return answers

    def check_health(self) -> None:
        pass

    def size_cache(self, cache_bytes: list[int]) -> tuple[Any, Any]:
        """The engine's configuration and its cache's, once each stage has so much memory for the cache."""
        for worker, available in zip(self.workers, cache_bytes, strict=True):
            worker.cache_bytes = available
        config = copy.deepcopy(self.vllm_config)
        config.cache_config.enable_extensible_kv_cache = False  # it would measure the memory again
        core = SimpleNamespace(model_executor=self, collective_rpc=self.collective_rpc)
        with patch.object(start_up, "ScaleKeeper"):  # the probe needs weights
            return config, names.EngineCore._initialize_kv_caches(core, config)
