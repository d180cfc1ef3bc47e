"""What vLLM needs of CUDA while it builds a model, without a driver. A process cannot undo this."""

import logging
import os
import re
import sys
import warnings
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

from fp4_backend.common import device
from fp4_backend.integrations.vllm import hooks, names, plugin
from fp4_backend.integrations.vllm.tools import logs
from fp4_backend.integrations.vllm.tools.planning import gpus
from fp4_backend.options import CPU_MODE_VARIABLE

_EXTENSION = re.compile(r"vllm\.(vllm_flash_attn\.)?_\w*C(_stable_libtorch)?")
_CPU = device.CPU

gpu = gpus.DEFAULT  # the one that is being planned for


def install() -> None:
    """Before vLLM is imported. It hides a real GPU too, so that a plan is the same anywhere."""
    if problem := names.version_problem():
        raise ValueError(problem)
    logs.quieten()
    warnings.simplefilter("ignore")  # of the code of models, which are not run
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it misses the CUDA runtime
    # Without an address, vLLM looks for its own by routing to a public one.
    os.environ.update({CPU_MODE_VARIABLE: "0", "CUDA_VISIBLE_DEVICES": "", "VLLM_HOST_IP": "127.0.0.1"})
    _replace_cuda()


@cache
def _replace_cuda() -> None:
    sys.meta_path.insert(0, _EmptyExtensions())
    plugin.requested_platform = f"{__package__}.platform.PlannedPlatform"
    _describe_gpu_to_torch()
    if type(import_module("vllm.platforms").current_platform).__module__ != f"{__package__}.platform":
        raise ValueError("vLLM has not taken our platform plugin; add fp4_backend_cpu to VLLM_PLUGINS, or unset it")
    for module in "vllm._custom_ops", "vllm._cpu_ops":  # first, since they describe to torch each operation they find
        import_module(module)
    torch.ops._C = _AnyOperation()  # type: ignore[attr-defined]
    sys.modules[names.GroupCoordinator.__module__].in_the_same_node_as = _share_a_node  # type: ignore[attr-defined]
    names.ReasoningConfig.initialize_token_ids = lambda config, model: None  # it needs the tokenizer
    hooks.patch(import_module("vllm.multimodal.registry"), "cached_tokenizer_from_config", _tokenizer_if_any)
    # vLLM would start a process to look at a model's class, and store what that says for real engines.
    names._LazyRegisteredModel.inspect_model_cls = lambda model: names._ModelInfo.from_model_cls(model.load_model_cls())


def plan_for(planned: gpus.Gpu) -> None:
    """Our layers are built on the CPU, and take it for this GPU. vLLM remembers its choices for the first."""
    global gpu
    gpu = planned
    described = device.DeviceInfo(gpu.name, gpu.capability, gpu.multiprocessors, shared_memory_bytes=0)
    device.CPU = _CPU if gpu is gpus.CPU_MODE else described
    device.describe.cache_clear()


def _tokenizer_if_any(load: Any, *arguments: Any, **keywords: Any) -> Any:
    """Where its files are missing, vLLM would take a multimodal model for text-only."""
    try:
        return load(*arguments, **keywords)
    except ValueError:
        return None


def _share_a_node(group: Any, source_rank: int = 0) -> list[bool]:
    return [True] * group.size()


class _EmptyExtensions(MetaPathFinder, Loader):
    """vLLM's compiled modules link to the driver."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _EXTENSION.fullmatch(name) else None

    def exec_module(self, module: ModuleType) -> None:
        pass


class _AnyOperation:
    """Layers look their kernels up as they are built, and ask some whether the GPU suits them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "allreduce" in name:  # a layer that finds one connects to its peers
            raise AttributeError(name)
        setattr(self, name, operation := MagicMock(name=name, return_value=True))
        return operation


def _describe_gpu_to_torch() -> None:
    def properties(index: object = None) -> SimpleNamespace:
        major, minor = gpu.capability
        sizes = {"total_memory": gpu.memory, "multi_processor_count": gpu.multiprocessors}
        return SimpleNamespace(name=gpu.name, major=major, minor=minor, is_integrated=False, **sizes)

    class Idle:
        def __init__(self, *arguments: object, **keywords: object) -> None:
            pass

    vars(torch.cuda).update(get_device_properties=properties, current_device=lambda: 0, Stream=Idle, Event=Idle)
    vars(torch.cuda).update(get_device_capability=lambda device=None: gpu.capability)
    vars(torch.accelerator).update(current_device_index=lambda: 0)
    vars(import_module("torch.distributed._symmetric_memory")).update(empty=torch.empty, rendezvous=MagicMock())
