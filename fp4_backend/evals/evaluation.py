"""One evaluation, from its settings to its results. Inputs are checked before any engine starts."""

import hashlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fp4_backend.evals import gsm8k, haystack, inputs, lookup, samples
from fp4_backend.evals.caches import Cache, baseline_caches, our_caches, peer_caches, run_engines
from fp4_backend.evals.figures import Task, TaskResult, summarize_apart
from fp4_backend.evals.perplexity import Perplexity
from fp4_backend.evals.settings import CPU_SIZES, GPU_SIZES, TASKS, Sizes
from fp4_backend.integrations.vllm.tools import local, replay
from fp4_backend.integrations.vllm.tools.doctor import describe_installation
from fp4_backend.integrations.vllm.tools.local import ModelFacts
from fp4_backend.integrations.vllm.tools.redaction import Redactor
from fp4_backend.smoothing.calibration import Calibration

NOT_FINISHED = "the run ended before this engine did"
_PARALLEL_MEMORY = {"kv_cache_memory_bytes": 4 << 30, "gpu_memory_utilization": 0.05}


@dataclass(frozen=True)
class Settings:
    model: str
    tasks: Sequence[str] | None = None  # None: all, and GSM8K only if it can be had
    text: str | None = None
    problems_file: str | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)  # fields of Sizes that replace the device's defaults
    seed: int = 0
    prefill: bool = True
    variants: Sequence[Mapping[str, Any]] = ()  # of FP4_STREAM's options
    peers: Sequence[str] = ()
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)
    parallel: bool = False
    look_alikes: bool = True


@dataclass(frozen=True)
class Evaluation:
    model: str
    setup: dict[str, Any]
    caches: dict[str, dict[str, Any]]  # by label, the reference first
    tasks: dict[str, TaskResult]
    skipped: dict[str, str]  # why, by task
    unfinished: dict[str, str] = field(default_factory=dict)  # why, by the label of a cache that has no row

    @property
    def ours(self) -> list[str]:
        return [label for label, cache in self.caches.items() if cache["options"]]

    @property
    def sparse(self) -> list[str]:
        return [label for label in self.ours if self.caches[label]["options"].get("sparse_share", "off") != "off"]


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
        unfinished = dict.fromkeys(self.caches, NOT_FINISHED)
        with closing(run_engines(self.arguments, requests, parallel=self.settings.parallel)) as outcomes:
            for label, outcome in outcomes:
                if isinstance(outcome, ValueError):
                    unfinished[label] = redactor.hide(str(outcome))
                else:
                    runs[label] = outcome
                    del unfinished[label]
                yield self._summarize({label: runs[label] for label in self.caches if label in runs}, unfinished)

    def _summarize(self, runs: dict[str, replay.EngineRun], unfinished: dict[str, str]) -> Evaluation:
        results, first, has_reference = {}, 0, next(iter(self.caches)) in runs
        for name, task in self.tasks.items() if runs else ():
            own = slice(first, first := first + len(task.requests))
            answers = {label: run.answers[own] for label, run in runs.items()}
            results[name] = task.summarize(answers) if has_reference else summarize_apart(task, answers)
        described = {label: _describe(self.caches[label], run) for label, run in runs.items()}
        return replace(self.blank, caches=described, tasks=results, unfinished=dict(unfinished))


def make_plan(settings: Settings) -> Plan:
    ours, peers = our_caches(settings.variants), peer_caches(settings.peers)
    for cache in ours.values():
        if cache.options and cache.options.calibration_file:
            Calibration.load(cache.options.calibration_file)
    text = samples.Text(settings.text)
    problems, skipped = _read_problems(settings)
    users = dict(settings.engine_arguments)
    _engine_arguments(settings, Cache(None), {})  # refuses those that are ours to set

    memory = local.prepare(settings.model, "MODEL")
    model = local.describe_model(settings.model, users)
    for cache in peers.values():
        local.check_backend(cache.backend, cache.dtype)
    if model.is_mla and not local.uses_gpu():
        raise ValueError("the CPU mode has no 16-bit or FP8 cache for MLA models to compare with; use a GPU")
    sizes = (GPU_SIZES if local.uses_gpu() else CPU_SIZES).fitted(settings.sizes, model.max_length)
    wanted = [name for name in TASKS if name in (settings.tasks or TASKS) and name not in skipped]
    needs = {"perplexity": sizes.samples * sizes.length, "lookup": sizes.lookup_samples * max(sizes.lookup_lengths)}
    needs = {name: needs.get(name, 0) for name in wanted}
    prose = text.take(model, most) if (most := max(needs.values())) else []
    tasks = {name: _make_task(name, settings, sizes, model, prose[: needs[name]], problems) for name in wanted}
    requests = [request for task in tasks.values() for request in task.requests]

    defaults = {
        **(_PARALLEL_MEMORY if settings.parallel and memory else memory),
        "max_model_len": max(request.length for request in requests),
        "max_num_seqs": min(len(requests), 128),
        "hf_overrides": {"head_dtype": "float32"},  # 16-bit logits would add noise that is not the cache's
    }
    caches = baseline_caches(model.dtype, model.is_mla) | peers | ours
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
    return Plan(settings, Evaluation(redactor.hide(settings.model), setup, {}, {}, skipped), caches, arguments, tasks)


def _describe(cache: Cache, run: replay.EngineRun) -> dict[str, Any]:
    observed = {"backend": "+".join(run.backends), "smoothing": run.smoothing, "pages_read": run.pages_read}
    return asdict(cache) | observed


def _engine_arguments(settings: Settings, cache: Cache, defaults: dict[str, Any]) -> dict[str, Any]:
    reserved = {"model": settings.model, **replay.ENGINE_ARGUMENTS, **cache.engine_arguments()}
    return local.merge_arguments(defaults, dict(settings.engine_arguments), reserved)


def _read_problems(settings: Settings) -> tuple[list[gsm8k.Problem], dict[str, str]]:
    if "gsm8k" not in (settings.tasks or TASKS):
        return [], {}
    try:
        return gsm8k.read_problems(settings.problems_file or gsm8k.HUB_SOURCE), {}
    except inputs.HubUnreachableError as error:
        if settings.tasks or settings.problems_file:
            raise
        return [], {"gsm8k": f"{error} with --gsm8k"}


def _make_task(
    name: str, settings: Settings, sizes: Sizes, model: ModelFacts, prose: list[int], problems: list[gsm8k.Problem]
) -> Task:
    if name == "gsm8k":
        return gsm8k.Gsm8k(model, problems, sizes.problems, sizes.shots, sizes.max_tokens, sizes.max_length)
    if name == "perplexity":
        return Perplexity(samples.cut_samples(model, prose, sizes.samples, sizes.length))
    lengths = sizes.lookup_lengths
    if min(lengths) < haystack.MIN_LENGTH:
        raise ValueError(f"a look-up needs at least {haystack.MIN_LENGTH} tokens; raise the length, or change --tasks")
    opening = model.opening()
    return lookup.Lookup(
        model,
        [token for token in prose if token not in opening],  # a document has one BOS, at its start
        lengths,
        sizes.lookup_samples,
        settings.seed,
        prefill=settings.prefill,
        most_keys=sizes.lookup_keys,
        look_alikes=settings.look_alikes,
    )
