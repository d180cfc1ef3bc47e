"""Which engines `bench serve` and `bench traffic` start, and what sets each apart."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from typing import Any

from fp4_backend.bench.serve.backends import BACKENDS, BF16, CPU_BACKENDS, HPC, OURS
from fp4_backend.bench.serve.models import DEFAULT_MODEL
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.options import OPTIONS_KEY, Options
from fp4_backend.smoothing.calibration import Calibration


@dataclass(frozen=True)
class Lineup:
    model: str | None = None  # a built-in shape, a model id or a folder
    backends: Sequence[str] | None = None
    cache_bytes: int | None = None
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)
    variants: Mapping[str, Options] = field(default_factory=dict)  # further engines of ours, by label

    def is_ours(self, label: str) -> bool:
        return label == OURS or label in self.variants

    def check(self, reserved: Mapping[str, Any], small_example: str) -> None:
        """Refuses what it can before vLLM is imported. `reserved` are the arguments that the command sets itself."""
        users = dict(self.engine_arguments)
        local.merge_arguments({}, users, {"model": "", "kv_cache_dtype": "auto", **reserved, **BACKENDS[OURS]})
        if self.cache_bytes and "kv_cache_memory_bytes" in users:
            raise ValueError("--cache-memory sets kv_cache_memory_bytes; leave it out of --engine-args")
        extra = users.get("additional_config", {})
        if self.variants and (not isinstance(extra, Mapping) or OPTIONS_KEY in extra):
            raise ValueError(
                f"--preset and --options set {OPTIONS_KEY} in additional_config; leave it out of --engine-args"
            )
        if isinstance(extra, Mapping):
            Options.parse(extra.get(OPTIONS_KEY, {}))
        for options in self.variants.values():
            if options.calibration_file:
                Calibration.load(options.calibration_file)
        if local.uses_gpu():
            if HPC in (self.backends or ()) and not find_spec("hpc"):
                raise ValueError(f"{HPC} needs the hpc package; build it from https://github.com/Tencent/hpc-ops")
            return
        if self.model is None:
            raise ValueError(f"{DEFAULT_MODEL} is too large without a GPU; name a small MODEL, like {small_example}")
        if needing_gpu := [label for label in self.backends or () if label not in CPU_BACKENDS]:
            raise ValueError(f"{needing_gpu[0]} needs a GPU; choose --backends from {', '.join(CPU_BACKENDS)}")

    def labels(self, gpu_defaults: Sequence[str], config: Any) -> list[str]:
        """Ours first. `config` is vLLM's of the model."""
        if local.uses_gpu():
            defaults = CPU_BACKENDS if config.use_mla else gpu_defaults
        else:
            defaults = [OURS] if config.use_mla else CPU_BACKENDS
        backends = [label for label in BACKENDS if label in (self.backends or defaults)]
        return list(dict.fromkeys([*(label for label in backends if label == OURS), *self.variants, *backends]))

    def arguments(self, label: str, defaults: dict[str, Any], config: Any) -> dict[str, Any]:
        """The defaults, under the user's arguments, under the engine's backend and cache type."""
        own: dict[str, Any] = {"kv_cache_dtype": "auto", **BACKENDS[OURS if self.is_ours(label) else label]}
        if options := self.variants.get(label):
            defaults = defaults | {"additional_config": {OPTIONS_KEY: asdict(options)}}
        if label in (BF16, HPC):  # a checkpoint can turn "auto" into FP8
            own["kv_cache_dtype"] = str(config.dtype).removeprefix("torch.")
        if not self.is_ours(label) and not local.uses_gpu():
            own["attention_backend"] = names.CPU_BACKEND
        elif config.use_mla and label in (BF16, "fp8"):
            own["attention_backend"] = None  # FLASH_ATTN has no MLA, so vLLM chooses
        return local.merge_arguments(defaults, dict(self.engine_arguments), own)
