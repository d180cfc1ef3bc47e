"""The caches that an evaluation compares, and running an engine for each."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from fp4_backend.evals.settings import FP8, OURS
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools.local import uses_gpu
from fp4_backend.integrations.vllm.tools.messages import printable
from fp4_backend.integrations.vllm.tools.peers import LOW_BIT_CACHES, spelled_out
from fp4_backend.integrations.vllm.tools.processes import run_in_processes
from fp4_backend.integrations.vllm.tools.replay import EngineRun, run_engine
from fp4_backend.integrations.vllm.tools.requests import Request
from fp4_backend.options import BACKEND_NAME, OPTIONS_KEY, Options

_COMPARED_PRESETS = ("accurate", "sparse")  # native is slow where it is emulated


@dataclass(frozen=True)
class Cache:
    backend: str | None  # None leaves the choice to vLLM
    dtype: str = "auto"
    options: Options | None = None  # FP4_STREAM's
    given_options: Mapping[str, Any] = field(default_factory=dict)  # as the user would write them
    is_optional: bool = False  # not every model or GPU can run it, so its failure is not the command's

    def engine_arguments(self) -> dict[str, Any]:
        extra = {OPTIONS_KEY: asdict(self.options)} if self.options else {}
        return {"attention_backend": self.backend, "kv_cache_dtype": self.dtype, "additional_config": extra}


def our_caches(variants: Sequence[Mapping[str, Any]]) -> dict[str, Cache]:
    """One for each set of options, labelled by them."""
    caches = {}
    for given in variants or [{}]:
        options = Options.parse(given)
        label = " ".join([OURS, *(f"{name}={value}" for name, value in given.items())])
        caches[printable(label)] = Cache(BACKEND_NAME, options=options, given_options=dict(given))
    return caches


def further_presets() -> dict[str, Cache]:
    rows = our_caches([{"preset": name} for name in _COMPARED_PRESETS])
    return {label: replace(cache, is_optional=True) for label, cache in rows.items()}


def peer_caches(peers: Sequence[str]) -> dict[str, Cache]:
    """From the names of low-bit caches, BACKEND, or BACKEND:CACHE_DTYPE."""
    caches = {}
    for peer in spelled_out(peer.strip().lower() for peer in peers):
        backend, _, dtype = peer.partition(":")
        if backend.upper() == BACKEND_NAME:
            raise ValueError(f"{BACKEND_NAME} is no peer; add a row for it with --options or --preset")
        if peer in LOW_BIT_CACHES:
            caches[peer] = Cache(*LOW_BIT_CACHES[peer], is_optional=True)
        else:
            caches[printable(peer)] = Cache(None if backend == "auto" else backend.upper(), dtype or "auto")
    return caches


def baseline_caches(model_dtype: str, is_mla: bool = False) -> dict[str, Cache]:
    """The reference names its type, since a checkpoint can turn "auto" into FP8."""
    backend = fp8_backend = None if uses_gpu() else names.CPU_BACKEND
    if uses_gpu() and model_dtype == "float16" and not is_mla:
        fp8_backend = "TRITON_ATTN"  # from an FP8 cache, FlashAttention-3 writes only BF16
    return {
        "bf16" if model_dtype == "bfloat16" else "fp16": Cache(backend, model_dtype),
        FP8: Cache(fp8_backend, "fp8"),
    }


def run_engines(
    arguments: Mapping[str, dict[str, Any]], requests: Sequence[Request], *, parallel: bool
) -> Generator[tuple[str, EngineRun | ValueError], None, None]:
    """Each as it ends. The first of `arguments` is the reference.

    One of ours goes first, so that a model that FP4_STREAM refuses is refused before the others have run. The
    reference follows, so that every later row can be compared at once. Only their failures end the others.
    """
    reference, *others = arguments
    ours = [label for label in others if arguments[label]["attention_backend"] == BACKEND_NAME]
    jobs = {
        label: partial(run_engine, label, arguments[label], requests, line if parallel else 0)
        for line, label in enumerate(dict.fromkeys([ours[0], reference, *ours, *others]))
    }
    with closing(run_in_processes(jobs, together=parallel, remedy="lower --max-length")) as outcomes:
        for label, outcome in outcomes:
            yield label, outcome
            if isinstance(outcome, ValueError) and label in (ours[0], reference):
                return
