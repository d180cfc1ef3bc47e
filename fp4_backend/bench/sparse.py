"""One layer's sparse attention at several shares, beside our dense kernels and FlashAttention on the same data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from fp4_backend.bench import decode, flash_attention, prefill
from fp4_backend.bench.contender import Entry
from fp4_backend.bench.labels import BF16, BF16_WITH_WRITE, DECODE, OURS, PREFILL, WITH_APPEND
from fp4_backend.bench.our_prefill import OurPrefill, time_fresh_plan
from fp4_backend.bench.our_sparse import OurSparse, passes_taken, with_decisive_queries
from fp4_backend.bench.ours import OurStep
from fp4_backend.bench.race import Race, Runner, refusing_too_large
from fp4_backend.bench.shapes import PrefillShape, Shape
from fp4_backend.bench.shares import preset_share, sparse_preset
from fp4_backend.bench.sparse_report import Costs, SparseResult, SparseRow
from fp4_backend.bench.timing import Pace, QueuedCalls, Recording, peak_bytes, time_in_shuffled_turns, time_in_turns
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.options import SPARSE_PASSES
from fp4_backend.sparse.plan import SparsePlan
from fp4_backend.sparse.sparsity import VOTING_ROWS, Sparsity

_PLANS = "plans"
_BF16_CACHES = 3  # the BF16 cache, the copy that fills ours, and ours with and without summaries


def bench_shape(
    shape: Shape | PrefillShape, heads: Heads, attention: Attention, shares: Sequence[float], device: str = "cuda"
) -> SparseResult:
    """A `Shape` is decoded. A prefill also has each pass forced, at the share nearest to the preset's."""
    check_shape(shape, heads, attention)
    sparsities = [Sparsity(share, sparse_preset().dense_below) for share in shares]
    bench, query_lens = (_bench_decode, None) if isinstance(shape, Shape) else (_bench_prefill, shape.query_lens())
    with refusing_too_large(shape):
        work = with_decisive_queries(Workload.draw(shape.lengths(), heads, attention, device, query_lens))
        return bench(str(shape), work, sparsities)


def check_shape(shape: Shape | PrefillShape, heads: Heads, attention: Attention) -> None:
    if attention.window:
        raise ValueError("a layer with a window is never sparse; time it with `bench decode` or `bench prefill`")
    if heads.query // heads.kv > VOTING_ROWS:
        raise ValueError(f"sparse attention takes up to {VOTING_ROWS} query heads on a KV head; lower --heads")
    if isinstance(shape, Shape):
        attention.check(shape)
    else:
        prefill.check_shape(shape)


def check_fits(shape: Shape | PrefillShape, heads: Heads, attention: Attention) -> None:
    if isinstance(shape, Shape):
        decode.check_fits(shape, heads, attention, _BF16_CACHES)
    else:
        prefill.check_fits(shape, heads, attention)


def _bench_decode(shape: str, work: Workload, sparsities: Sequence[Sparsity]) -> SparseResult:
    race, dense, sparse = Race(work, Recording), OurStep(work), OurSparse(work, sparsities)
    for name, call in (OURS, dense.attend), (WITH_APPEND, dense.append_and_attend):
        race.add(name, Entry({"default": call}, dense.caches, dense.bytes_read))
    race.recordings[OURS, _PLANS] = Recording(dense.make_plans, dense.caches[:1])
    plans = _add_sparse(race, sparse, sparsities)
    for name, plan in plans.items():
        race.recordings[name, _PLANS] = Recording(partial(sparse.make_plans, plan.sparsity), sparse.caches[:1])
    race.add_peer(BF16, partial(flash_attention.enter, work, torch.bfloat16))
    race.add_bf16_with_write()

    times = time_in_turns(race.recordings)
    costs = {name: replace(_costs(race, name, times), plan_gpu_us=times[name, _PLANS]) for name in (OURS, *plans)}
    errors = {DECODE: sparse.full_share_error(sparsities[0])}
    return _result(DECODE, shape, race, times, sparse, plans, costs, errors)


def _bench_prefill(shape: str, work: Workload, sparsities: Sequence[Sparsity]) -> SparseResult:
    """A sparse prefill cannot be captured, so no contender is."""
    pace = Pace.for_calls_of(prefill.expected_microseconds(work))
    race = Race(work, partial(QueuedCalls, calls=pace.calls))
    dense, sparse = OurPrefill(work), OurSparse(work, sparsities)
    for name, entry in dense.entries().items():
        if name in (OURS, WITH_APPEND):
            race.add(name, entry)
    nearest = min(sparsities, key=lambda sparsity: abs(sparsity.share - preset_share()))
    forced = [replace(nearest, prefill_pass=way) for way in SPARSE_PASSES]
    plans = _add_sparse(race, sparse, [*sparsities, *forced])
    race.add_peer(BF16, partial(flash_attention.enter_prefill, work, torch.bfloat16, flash_attention.PREFILL_SETTINGS))
    race.add_bf16_with_write()

    times, costs = time_in_shuffled_turns(race.recordings, pace.rounds), {}
    planners = {OURS: dense.make_plan} | {name: partial(sparse.plan, plan.sparsity) for name, plan in plans.items()}
    for name, make_plan in planners.items():
        entry, (host, gpu) = race.entries[name], time_fresh_plan(make_plan)
        workspace = peak_bytes(partial(entry.settings["default"], entry.caches[0]))
        costs[name] = replace(_costs(race, name, times), plan_gpu_us=gpu, plan_host_us=host, workspace_bytes=workspace)
    errors = {str(sparsity.prefill_pass): sparse.full_share_error(sparsity) for sparsity in forced}
    return _result(PREFILL, shape, race, times, sparse, plans, costs, errors)


def _add_sparse(race: Race, sparse: OurSparse, sparsities: Sequence[Sparsity]) -> dict[str, SparsePlan]:
    """Returns each contender's plan."""
    plans = {f"sparse {each.share} ({each.prefill_pass})": sparse.plan(each) for each in sparsities}
    for name, plan in plans.items():
        race.add(name, sparse.entry(plan, append=False))
        race.add(_appending(name), sparse.entry(plan, append=True))
    return plans


def _appending(name: str) -> str:
    return {OURS: WITH_APPEND, BF16: BF16_WITH_WRITE}.get(name, f"{name} with its append")


def _costs(race: Race, name: str, times: Mapping[Runner, float]) -> Costs:
    appending = _appending(name)
    return Costs(race.fastest(name, times)[0], race.fastest(appending, times)[0] if appending in race.entries else None)


def _result(
    phase: str,
    shape: str,
    race: Race,
    times: Mapping[Runner, float],
    sparse: OurSparse,
    plans: Mapping[str, SparsePlan],
    costs: Mapping[str, Costs],
    errors: Mapping[str, float],
) -> SparseResult:
    dense, flash = costs[OURS], _costs(race, BF16, times) if BF16 in race.entries else None
    rows = [
        SparseRow(
            share=plan.sparsity.share,
            share_read=sparse.tokens_read(plan.sparsity) / sum(sparse.work.lengths),
            prefill_pass=plan.sparsity.prefill_pass if phase == PREFILL else None,
            passes_taken=passes_taken(plan),
            costs=costs[name],
            speed_up_over_dense=costs[name].speed_up_over(dense),
            speed_up_over_flash=costs[name].speed_up_over(flash) if flash else None,
        )
        for name, plan in plans.items()
    ]
    finite = {way: error if math.isfinite(error) else None for way, error in errors.items()}
    return SparseResult(phase, shape, dense, flash, rows, race.errors[OURS, "default"], finite, race.skipped())
