"""Setting this process up to run an engine for one of our commands."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, get_args

import torch

from fp4_backend.integrations.vllm import names, plugin
from fp4_backend.integrations.vllm.tools import logs
from fp4_backend.integrations.vllm.tools.messages import cause_of
from fp4_backend.options import CPU_MODE_VARIABLE, cpu_mode_requested

_TOKENIZER_LOGGER = "transformers.tokenization_utils_base"


@dataclass(frozen=True)
class ModelFacts:
    max_length: int
    dtype: str  # "bfloat16" or "float16"
    tokenizer: Any
    is_mla: bool = False

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def opening(self) -> list[int]:
        """The tokens that the tokenizer puts before a text."""
        start = self.tokenizer.bos_token_id
        return [start] if start is not None and self.tokenizer.encode("a")[0] == start else []


def prepare(model: str, argument: str = "--model") -> dict[str, Any]:
    """Choose the GPU or the CPU mode, before vLLM is imported. Returns the engine's memory settings."""
    if problem := names.version_problem():
        raise ValueError(problem)
    if model.startswith(("/", ".")) and not os.path.exists(model):
        raise ValueError(f"{model!r} does not exist; give {argument} a folder or a Hugging Face model id")
    # In this process, an error reaches the caller and not only the log.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    logs.quieten()
    if not uses_gpu():
        cause = f"{CPU_MODE_VARIABLE} is set" if cpu_mode_requested() else "No GPU was found"
        print(f"{cause}: using the slow CPU mode.", file=sys.stderr)
        os.environ[CPU_MODE_VARIABLE] = "1"
        plugin.prepare_cpu_mode()
        return {}
    print(f"Using {torch.cuda.get_device_name()}.", file=sys.stderr)
    free, total = torch.cuda.mem_get_info()
    return {"gpu_memory_utilization": 0.85 * free / total}  # a desktop's GPU is never empty


def uses_gpu() -> bool:
    return not cpu_mode_requested() and torch.cuda.is_available()


def model_config(model: str, engine_arguments: dict[str, Any]) -> Any:
    """What an engine would make of the model, without loading its weights."""
    with explained(f"vLLM cannot load {model!r}"):
        from vllm import EngineArgs

        return EngineArgs(model=model, **engine_arguments).create_model_config()


def describe_model(model: str, engine_arguments: dict[str, Any]) -> ModelFacts:
    config = model_config(model, engine_arguments)
    with explained(f"vLLM cannot load {model!r}"):
        tokenizer = names.cached_tokenizer_from_config(config)
        if tokenizer is None or not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("it has no tokenizer")
        logging.getLogger(_TOKENIZER_LOGGER).setLevel(logging.ERROR)  # it warns of long texts, which we cut later
        return ModelFacts(config.max_model_len, str(config.dtype).removeprefix("torch."), tokenizer, config.use_mla)


def check_backend(backend: str | None, cache_dtype: str) -> None:
    """None leaves the backend to vLLM, which in the CPU mode would take ours."""
    backends = ["auto", *type(plugin.backend_member()).__members__] if uses_gpu() else [names.CPU_BACKEND]
    given = ("backend", backend or "auto", backends), ("cache type", cache_dtype, get_args(names.CacheDType))
    for kind, name, valid in given:
        if name not in valid:
            raise ValueError(f"there is no {kind} {name!r} here; valid ones: {', '.join(valid)}")


@contextmanager
def explained(what_failed: str) -> Iterator[None]:
    """Turn whatever vLLM raises into one line, and keep its log off stdout, which is for results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        if logs.is_debugging():
            raise
        raise ValueError(f"{what_failed}: {cause_of(error)}") from None


def merge_arguments(ours: dict[str, Any], users: dict[str, Any], reserved: dict[str, Any]) -> dict[str, Any]:
    """The user's engine arguments replace our defaults, and join those that are mappings."""
    if clash := sorted(set(users) & set(reserved)):
        raise ValueError(f"this command sets {clash[0]} itself; leave it out of --engine-args")
    joined = {
        name: ours[name] | value
        for name, value in users.items()
        if isinstance(value, dict) and isinstance(ours.get(name), dict)
    }
    return ours | users | joined | reserved
