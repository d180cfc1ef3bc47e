"""One layer's causal prefill attention beside FlashAttention and FlashInfer, on the same keys, values and pages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from fp4_backend.bench import flash_attention, flash_infer
from fp4_backend.bench.contender import Entry
from fp4_backend.bench.flash_attention import PREFILL_SETTINGS, Setting
from fp4_backend.bench.labels import BF16, BF16_WITH_WRITE, FLASHINFER, FP8, PREFILL_PEERS, UNPAGED, WITH_APPEND
from fp4_backend.bench.our_prefill import OurPrefill
from fp4_backend.bench.prefill_report import Measurement, PrefillResult
from fp4_backend.bench.race import Race, Runner, refusing_too_large, too_large
from fp4_backend.bench.shapes import PrefillShape
from fp4_backend.bench.timing import Pace, Recording, time_in_shuffled_turns
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.cache.tensors import MAX_RING_ROWS
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.options import MAX_SHORT_QUERIES

# Roughly a Hopper's. They only set the pace, which is then the same for every contender and in every run.
_FLOPS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 600e6, 2e6
_LONG_CALL_MICROSECONDS = 5e3  # a schedule saves FlashAttention a few, which is then lost in the noise
# All contenders are in memory at once, with their own forms of the inputs and their graphs' workspaces.
_QUERY_COPIES, _KV_COPIES = 4, 8

OurEntries = Callable[[OurPrefill], Mapping[str, Entry]]


def bench_shape(
    shape: PrefillShape,
    heads: Heads,
    attention: Attention,
    peers: Sequence[str] = PREFILL_PEERS,
    device: str = "cuda",
    our_entries: OurEntries = OurPrefill.entries,
) -> PrefillResult:
    check_shape(shape)
    with refusing_too_large(shape):
        work = Workload.draw(shape.lengths(), heads, attention, device, shape.query_lens())
        return _bench(shape, work, peers, our_entries)


def check_shape(shape: PrefillShape) -> None:
    if shape.new.requests > MAX_RING_ROWS:
        raise ValueError(f"{shape} has more than {MAX_RING_ROWS} requests; pass smaller --shapes")
    if any(group.shortest <= MAX_SHORT_QUERIES for group in shape.new.groups):
        raise ValueError(
            f"{shape} has requests of at most {MAX_SHORT_QUERIES} new tokens, which the decode kernel serves; "
            "time them with `fp4-backend bench decode --queries N`"
        )
    if max(shape.lengths()) > NO_WINDOW:
        raise ValueError(f"{shape} has a request of more than {NO_WINDOW} tokens; pass smaller --shapes")


def check_fits(shape: PrefillShape, heads: Heads, attention: Attention) -> None:
    lengths, query_lens = shape.lengths(), shape.query_lens()
    # A request's tokens may start and end within a page.
    held = sum(map(attention.tokens_seen, lengths, query_lens)) + len(lengths) * PAGE_TOKENS
    query_bytes, kv_bytes = sum(query_lens) * heads.query * 2 * heads.size, held * heads.kv * 4 * heads.size
    table_bytes = len(lengths) * max(lengths) // PAGE_TOKENS * 4
    if _QUERY_COPIES * query_bytes + _KV_COPIES * (kv_bytes + table_bytes) > torch.cuda.mem_get_info()[0]:
        raise too_large(shape)


def _bench(shape: PrefillShape, work: Workload, peers: Sequence[str], our_entries: OurEntries) -> PrefillResult:
    expected = expected_microseconds(work)
    pace = Pace.for_calls_of(expected)
    race, ours = Race(work, partial(Recording, calls=pace.calls)), OurPrefill(work)
    for name, entry in our_entries(ours).items():
        race.add(name, entry)
    unscheduled = {name: setting for name, setting in PREFILL_SETTINGS.items() if not setting.scheduled}
    _add_peers(race, work, peers, unscheduled if expected > _LONG_CALL_MICROSECONDS else PREFILL_SETTINGS)

    times = time_in_shuffled_turns(race.recordings, pace.rounds)
    return PrefillResult(
        shape=str(shape),
        requests=len(work.lengths),
        new_tokens=sum(work.query_lens),
        cached_tokens=sum(work.lengths) - sum(work.query_lens),
        flops=work.flops,
        calls_per_graph=pace.calls,
        rounds=pace.rounds,
        contenders={name: _measurement(race, name, times, work.flops) for name in race.entries},
        plan=ours.plan_cost(),
        skipped=race.skipped(),
    )


def expected_microseconds(work: Workload) -> float:
    moved = 2 * work.query.nbytes + work.rows_read * 4 * work.heads.size
    return max(work.flops / _FLOPS_PER_MICROSECOND, moved / _BYTES_PER_MICROSECOND)


def _add_peers(race: Race, work: Workload, peers: Sequence[str], settings: Mapping[str, Setting]) -> None:
    """The baseline tries every setting, and FlashAttention's other entries these."""
    enter = {
        BF16: partial(flash_attention.enter_prefill, work, torch.bfloat16, PREFILL_SETTINGS),
        UNPAGED: partial(flash_attention.enter_unpaged, work, settings),
        FP8: partial(flash_attention.enter_prefill, work, torch.float8_e4m3fn, settings),
        FLASHINFER: partial(flash_infer.enter_prefill, work),
    }
    for peer in peers:
        race.add_peer(peer, enter[peer])
    if (bf16 := race.entries.get(BF16)) and WITH_APPEND in race.entries:
        calls = {name: call for name, call in bf16.settings.items() if name in settings}
        race.add_peer(BF16_WITH_WRITE, partial(flash_attention.with_write, work, replace(bf16, settings=calls)))


def _measurement(race: Race, name: str, times: Mapping[Runner, float], flops: int) -> Measurement:
    time, setting = race.fastest(name, times)
    return Measurement(time, flops / time / 1e6, race.errors[name, setting], setting, race.times_of(name, times))
