"""One evaluation, from its settings to its results. Inputs are checked before any engine starts."""

import hashlib
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fp4_backend.evals import gsm8k, samples
from fp4_backend.evals.advice import Advice, advise, is_sparse
from fp4_backend.evals.caches import Cache, baseline_caches, further_presets, our_caches, peer_caches, run_engines
from fp4_backend.evals.figures import Task, TaskResult, summarize_apart
from fp4_backend.evals.settings import Settings
from fp4_backend.evals.tasks import make_tasks, read_problems
from fp4_backend.integrations.vllm.tools import local, replay
from fp4_backend.integrations.vllm.tools.doctor import describe_installation
from fp4_backend.integrations.vllm.tools.redaction import Redactor
from fp4_backend.integrations.vllm.tools.requests import Request
from fp4_backend.smoothing.calibration import Calibration

NOT_FINISHED = "the run ended before this engine did"
_PARALLEL_MEMORY = {"kv_cache_memory_bytes": 4 << 30, "gpu_memory_utilization": 0.05}
# A chunk reads itself exactly, so the cache has a part only in a prefill of several. This is a server's on small GPUs.
_CHUNK_TOKENS = 2048


@dataclass(frozen=True)
class Evaluation:
    model: str
    setup: dict[str, Any]
    caches: dict[str, dict[str, Any]]  # by label, the reference first
    tasks: dict[str, TaskResult]
    skipped: dict[str, str]  # why, by task
    unfinished: dict[str, str] = field(default_factory=dict)  # why, by the label of a cache that has no row
    left_out: dict[str, str] = field(default_factory=dict)  # the same for optional caches, which fail no run
    verdict: Advice | None = None

    @property
    def ours(self) -> list[str]:
        return [label for label, cache in self.caches.items() if cache["options"]]

    @property
    def sparse(self) -> list[str]:
        return [label for label in self.ours if is_sparse(self.caches[label])]


@dataclass(frozen=True)
class Plan:
    """An evaluation whose inputs are read and checked."""

    settings: Settings
    blank: Evaluation  # with no rows yet
    caches: dict[str, Cache]
    arguments: dict[str, dict[str, Any]]  # of each cache's engine
    tasks: dict[str, Task]

    def run(self) -> Generator[Evaluation, None, None]:
        """All that is known, after each engine."""
        requests = [request for task in self.tasks.values() for request in task.requests]
        redactor, runs = Redactor(self.settings.engine_arguments, self.settings.model), {}
        unfinished, left_out = dict.fromkeys(self.caches, NOT_FINISHED), dict(self.blank.left_out)
        with closing(run_engines(self.arguments, requests, parallel=self.settings.parallel)) as outcomes:
            for label, outcome in outcomes:
                if not isinstance(outcome, ValueError):
                    runs[label] = outcome
                    del unfinished[label]
                elif self.caches[label].is_optional:
                    left_out[label] = redactor.hide(str(outcome))
                    del unfinished[label]
                else:
                    unfinished[label] = redactor.hide(str(outcome))
                found = self._summarize({label: runs[label] for label in self.caches if label in runs})
                yield replace(found, unfinished=dict(unfinished), left_out=dict(left_out))

    def _summarize(self, runs: dict[str, replay.EngineRun]) -> Evaluation:
        results, first, has_reference = {}, 0, next(iter(self.caches)) in runs
        for name, task in self.tasks.items() if runs else ():
            own = slice(first, first := first + len(task.requests))
            answers = {label: run.answers[own] for label, run in runs.items()}
            results[name] = task.summarize(answers) if has_reference else summarize_apart(task, answers)
        described = {label: _describe(self.caches[label], run) for label, run in runs.items()}
        return replace(
            self.blank, caches=described, tasks=results, verdict=advise(self.blank.model, described, results)
        )


def make_plan(settings: Settings) -> Plan:
    ours, peers = our_caches(settings.variants), peer_caches(settings.peers)
    for cache in ours.values():
        if cache.options and cache.options.calibration_file:
            Calibration.load(cache.options.calibration_file)
    text = samples.Text(settings.text)
    problems, skipped = read_problems(settings)
    users = dict(settings.engine_arguments)
    _engine_arguments(settings, Cache(None), {})  # refuses those that are ours to set

    memory = local.prepare(settings.model, "MODEL")
    model = local.describe_model(settings.model, users)
    for cache in peers.values():
        if not cache.is_optional:
            local.check_backend(cache.backend, cache.dtype)
    if model.is_mla and not local.uses_gpu():
        raise ValueError("the CPU mode has no 16-bit or FP8 cache for MLA models to compare with; use a GPU")
    tasks, prose = make_tasks(settings, model, text, problems, skipped)
    requests = [request for task in tasks.values() for request in task.requests]

    defaults = {
        **(_PARALLEL_MEMORY if settings.parallel and memory else memory),
        "max_model_len": max(request.length for request in requests),
        "max_num_seqs": min(len(requests), 128),
        "hf_overrides": {"head_dtype": "float32"},  # 16-bit logits would add noise that is not the cache's
    }
    if users.get("enable_chunked_prefill") is not False:
        defaults["max_num_batched_tokens"] = _CHUNK_TOKENS
    caches = baseline_caches(model.dtype, model.is_mla) | peers | ours
    caches |= further_presets() if settings.compares_presets else {}
    left_out = {label: cause for label, cache in caches.items() if (cause := _why_left_out(cache, requests))}
    caches = {label: cache for label, cache in caches.items() if label not in left_out}
    arguments = {label: _engine_arguments(settings, cache, defaults) for label, cache in caches.items()}
    (versions, device), redactor = describe_installation(), Redactor(users, settings.model)
    setup = {
        "device": device.name,
        "versions": versions,
        "dtype": model.dtype,
        "text": {
            "source": settings.text or "Python's reference",
            "sha256": hashlib.sha256(model.tokenizer.decode(prose).encode()).hexdigest(),
            "notes": text.notes,
        },
        "problems": settings.problems_file or gsm8k.HUB_SOURCE if "gsm8k" in tasks else None,
        "seed": settings.seed,
        "top_tokens": replay.TOP_TOKENS,
        "engine_arguments": redactor.arguments,
    }
    blank = Evaluation(redactor.hide(settings.model), setup, {}, {}, skipped, left_out=left_out)
    return Plan(settings, blank, caches, arguments, tasks)


def _why_left_out(cache: Cache, requests: Sequence[Request]) -> str | None:
    """An optional cache whose engine is not worth starting."""
    if not cache.is_optional:
        return None
    if not (options := cache.options):
        return None if local.uses_gpu() else "it needs a GPU"
    if options.sparse_share != "off" and max(request.length for request in requests) <= options.dense_below:
        return f"it is dense up to {options.dense_below} tokens, and this run has no longer context"
    return None


def _describe(cache: Cache, run: replay.EngineRun) -> dict[str, Any]:
    observed = {"backend": "+".join(run.backends), "smoothing": run.smoothing, "pages_read": run.pages_read}
    return asdict(cache) | observed | {"token_bytes": run.token_bytes, "prefix_hits": run.prefix_hits}


def _engine_arguments(settings: Settings, cache: Cache, defaults: dict[str, Any]) -> dict[str, Any]:
    reserved = {"model": settings.model, **replay.ENGINE_ARGUMENTS, **cache.engine_arguments()}
    return local.merge_arguments(defaults, dict(settings.engine_arguments), reserved)
