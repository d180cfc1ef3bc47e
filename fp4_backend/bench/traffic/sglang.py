"""`bench traffic` on SGLang's servers. They take a cache's size in tokens, so that is worked out for each."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, ClassVar

from fp4_backend.bench.serve.backends import BF16, OURS
from fp4_backend.bench.serve.lineup import Lineup
from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS
from fp4_backend.bench.traffic import sglang_load, sizing
from fp4_backend.bench.traffic.run import Timing, Traffic
from fp4_backend.bench.traffic.server import Send, Server, as_flags, serving
from fp4_backend.bench.traffic.workloads import Workload
from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.planning import token_bytes
from fp4_backend.integrations.sglang.settings import NAME, OPTIONS_VARIABLE
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.options import CPU_MODE_VARIABLE, Options

# The kind of cache, and SGLang's arguments. Without a backend, it takes its default for the model and the GPU.
BACKENDS: dict[str, tuple[str, dict[str, str]]] = {
    OURS: ("fp4", {"attention_backend": NAME}),
    BF16: ("bf16", {}),
    "fp8": ("fp8", {"kv_cache_dtype": "fp8_e4m3"}),
    "flashinfer-fp8": ("fp8", {"attention_backend": "flashinfer", "kv_cache_dtype": "fp8_e4m3"}),
}
# Given the tokens, SGLang only checks that they fit.
_SHARED = {"mem_fraction_static": 0.99, "enable_metrics": True, "incremental_streaming_output": True}
_RESERVED = ("model_path", "attention_backend", "kv_cache_dtype", "max_total_tokens", "enable_metrics")


class SglangServer(Server):
    COMMAND = (sys.executable, "-m", "sglang.launch_server", "--model-path")
    COUNTERS: ClassVar = {
        "prompt_tokens_cached": "sglang:cached_tokens",
        "num_preemptions": "sglang:num_retracted_requests",
    }

    def cache_tokens(self) -> int | None:
        with self.open("server_info") as response:
            return json.load(response)["max_total_num_tokens"]


class SglangTraffic(Traffic):
    def __init__(self, lineup: Lineup, workloads: Mapping[str, Workload], timing: Timing) -> None:
        self.lineup, self.timing, self.labels = lineup, timing, _labels(lineup)
        for arguments in lineup.engine_arguments, *(workload.engine_args for workload in workloads.values()):
            _check_arguments(arguments)
        if problem := names.version_problem():
            raise ValueError(problem)
        os.environ[CPU_MODE_VARIABLE] = str(int(not local.uses_gpu()))
        self.environment = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", **os.environ}
        self.location, self.defaults = lineup.model or DEFAULT_MODEL, dict[str, Any](_SHARED)
        if shape := MODELS.get(self.location.lower()):
            self._folder = TemporaryDirectory()
            Path(self._folder.name, "config.json").write_text(json.dumps(shape))
            self.location = self._folder.name
            self.defaults |= {"load_format": "dummy", "skip_tokenizer_init": True}
        with local.explained(f"SGLang cannot load {self.location!r}"):
            self.config = names.model_config_of(names.ServerArgs(model_path=self.location, **lineup.engine_arguments))
        sizes = SimpleNamespace(
            hf_text_config=self.config.hf_text_config,
            get_total_num_kv_heads=self.config.get_total_num_kv_heads,
            get_head_size=lambda: self.config.head_dim,
        )
        self.cache_bytes = sizing.cache_bytes(lineup.cache_bytes, sizes, len(self.labels), bool(shape))
        self.lay_out(workloads, self.config.context_len, self.config.vocab_size, self._tokens("bf16", Options()))

    def start(self, label: str, extra: dict[str, Any], log: Path) -> AbstractContextManager[Server]:
        cache, own = BACKENDS[OURS if self.lineup.is_ours(label) else label]
        options = self.lineup.variants.get(label, Options())
        arguments = {**self.defaults, **extra, **self.lineup.engine_arguments, **own}
        arguments["max_total_tokens"] = self._tokens(cache, options)
        if not local.uses_gpu():
            arguments.setdefault("attention_backend", "torch_native")
        flags = as_flags({name: value for name, value in arguments.items() if value is not False})
        environment = self.environment | {OPTIONS_VARIABLE: json.dumps(asdict(options))}
        return serving(self.location, flags, log, environment, SglangServer)

    def sender(self) -> Send:
        return sglang_load.send

    def _tokens(self, cache: str, options: Options) -> int:
        ranks = self.lineup.engine_arguments.get("tp_size", 1)
        return self.cache_bytes // (self.config.num_attention_layers * token_bytes(self.config, cache, options, ranks))


def _labels(lineup: Lineup) -> list[str]:
    """Ours first."""
    if not local.uses_gpu() and lineup.model is None:
        raise ValueError(f"{DEFAULT_MODEL} is too large without a GPU; name a small MODEL, like smollm2-135m")
    known = list(BACKENDS) if local.uses_gpu() else [OURS, BF16]
    if unknown := [label for label in lineup.backends or () if label not in known]:
        raise ValueError(f"SGLang has no {unknown[0]} here; choose --backends from {', '.join(known)}")
    chosen = [label for label in known if label in (lineup.backends or (OURS, BF16, "fp8"))]
    return list(dict.fromkeys([*(label for label in chosen if label == OURS), *lineup.variants, *chosen]))


def _check_arguments(arguments: Mapping[str, Any]) -> None:
    if taken := [name for name in _RESERVED if name in arguments]:
        raise ValueError(f"this command sets {taken[0]} itself; leave it out of the engine's arguments")
    if "speculative_config" in arguments:
        raise ValueError("speculative_config is vLLM's; choose other --workloads, or give SGLang's own arguments")
