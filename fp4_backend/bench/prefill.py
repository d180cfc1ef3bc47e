"""`bench prefill`: one layer's causal prefill attention beside FlashAttention and FlashInfer, on the same pages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch

from fp4_backend.bench import labels
from fp4_backend.bench.attention import AttentionBenchmark, add_bf16_with_write, start_race
from fp4_backend.bench.harness.race import Entry, Race
from fp4_backend.bench.harness.tables import Column, Record, of, ratio, table, that_ran
from fp4_backend.bench.harness.timing import Method, device_microseconds, head_start_for, host_microseconds
from fp4_backend.bench.labels import BF16, EIGHT_BIT, MAIN_PREFILL_HEADINGS, OURS, PREFILL_HEADINGS, WITH_APPEND
from fp4_backend.bench.ours import Step, prefill_step, streamed
from fp4_backend.bench.peers import cudnn, flash_attention, flash_infer
from fp4_backend.bench.peers.flash_attention import PREFILL_SETTINGS
from fp4_backend.bench.shapes import PrefillShape
from fp4_backend.bench.workload import Workload
from fp4_backend.cache.tensors import MAX_RING_ROWS
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.dense.prefill.ops import forget_prefill_plans
from fp4_backend.options import MAX_SHORT_QUERIES

# Roughly a Hopper's. They only set the pace, which is then the same for every contender and in every run.
_FLOPS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 600e6, 2e6
_LONG_CALL_MICROSECONDS = 5e3  # a schedule saves FlashAttention a few, which is then lost in the noise
_MAX_STREAMED_TOKENS = 2048  # every tile of queries unpacks the prefix again, so more would take long
# All contenders are in memory at once, with their own forms of the inputs and their graphs' workspaces.
_QUERY_COPIES, _KV_COPIES = 6, 12

_EIGHT_BIT_COLUMNS = (
    Column("shape", "shape"),
    Column("TFLOPS", of(EIGHT_BIT, "teraflops"), "{:.0f}"),
    Column("vs FA", "eight_bit_speed_up", "{:.2f}x"),
    Column("with writes", "eight_bit_speed_up_with_append", "{:.2f}x"),
    *(Column(heading, of(name), "{:.1f}") for name, heading in labels.EIGHT_BIT_HEADINGS.items()),
)
_PLAN_COLUMNS = (
    Column("shape", "shape"),
    Column("imbalance", "imbalance", "{:.3f}"),
    Column("host after a wait, us", "host_us", "{:.1f}"),
    Column("in a row, us", "busy_host_us", "{:.1f}"),
    Column("reused, us", "repeat_host_us", "{:.1f}"),
    Column("GPU, us", "gpu_us", "{:.1f}"),
)


class Prefill(AttentionBenchmark[PrefillShape]):
    kind, headings, all_peers = "bench prefill", PREFILL_HEADINGS, labels.PREFILL_PEERS
    legend = (
        "Microseconds, and FP4's speed-up over FA BF16 and over the fastest BF16 peer.\n"
        "grid: FP4 without a schedule. streamed: FP4's wide kernel alone. +append is set against FA+write."
    )
    columns: ClassVar[Sequence[Column]] = (
        Column("shape", "shape", width=12),
        Column("FP4", of(OURS), "{:.1f}", 8),
        Column("TFLOPS", of(OURS, "teraflops"), "{:.0f}"),
        Column("vs FA", "speed_up", "{:.2f}x", 6),
        Column("vs best", "speed_up_over_fastest", "{:.2f}x"),
        *(Column(heading, of(name), "{:.1f}", 8) for name, heading in MAIN_PREFILL_HEADINGS.items() if name != OURS),
    )

    def check(self, shape: PrefillShape) -> None:
        if shape.new.requests > MAX_RING_ROWS:
            raise ValueError(f"{shape} has more than {MAX_RING_ROWS} requests; pass smaller --shapes")
        if any(group.shortest <= MAX_SHORT_QUERIES for group in shape.new.groups):
            raise ValueError(
                f"{shape} has requests of at most {MAX_SHORT_QUERIES} new tokens, which the decode kernel serves; "
                "time them with `fp4-backend bench decode --queries N`"
            )
        if max(shape.lengths()) > NO_WINDOW:
            raise ValueError(f"{shape} has a request of more than {NO_WINDOW} tokens; pass smaller --shapes")

    def bytes_needed(self, shape: PrefillShape) -> int:
        heads, lengths, query_lens = self.heads, shape.lengths(), shape.query_lens()
        # A request's tokens may start and end within a page.
        held = sum(map(self.attention.tokens_seen, lengths, query_lens)) + len(lengths) * PAGE_TOKENS
        query_bytes, kv_bytes = sum(query_lens) * heads.query * 2 * heads.size, held * heads.kv * 4 * heads.size
        table_bytes = len(lengths) * max(lengths) // PAGE_TOKENS * 4
        return _QUERY_COPIES * query_bytes + _KV_COPIES * (kv_bytes + table_bytes)

    def prepare(self, shapes: Sequence[PrefillShape]) -> tuple[str, Record]:
        title, fields = super().prepare(shapes)
        del fields["attention"]["queries"]  # of a decode
        return title, fields

    def our_entries(self, work: Workload, step: Step) -> dict[str, Entry]:
        entries = {OURS: step.entry()}
        if step.plan is None or step.plan.prefill:
            entries[labels.PLAIN_GRID] = replace(step, plan=step.make_plan(balance=False)).entry()
        entries[WITH_APPEND] = step.entry(append=True)
        if work.has_prefix and work.batch.num_tokens <= _MAX_STREAMED_TOKENS:
            entries[labels.STREAMED] = streamed(work, step).entry()
        if not work.attention.soft_cap and (plan := step.make_plan(bits=8)) and plan.bits == 8:
            entries[EIGHT_BIT] = replace(step, plan=plan).entry()
            entries[labels.EIGHT_BIT_WITH_APPEND] = replace(step, plan=plan).entry(append=True)
        return entries

    def measure(self, shape: PrefillShape) -> Record:
        work = Workload.draw(shape.lengths(), self.heads, self.attention, self.device, shape.query_lens())
        race, step = start_race(work, Method.for_calls_of(expected_microseconds(work))), prefill_step(work)
        for name, entry in self.our_entries(work, step).items():
            race.add(name, entry)
        self._add_peers(race, work)

        contenders = race.run(work.flops)
        times = {name: found["microseconds"] for name, found in contenders.items()}
        fastest = min(filter(times.__contains__, labels.BF16_PREFILL_PEERS), key=times.__getitem__, default=None)
        return {
            "shape": str(shape),
            "requests": len(work.lengths),
            "new_tokens": sum(work.query_lens),
            "cached_tokens": sum(work.lengths) - sum(work.query_lens),
            "flops": work.flops,
            "calls_per_graph": race.method.calls,
            "rounds": race.method.rounds,
            "contenders": contenders,
            "plan": None if step.plan is None else _plan_cost(step),
            "skipped": race.skipped(),
            "fastest_bf16_peer": fastest,
            "speed_up": ratio(times.get(BF16), times[OURS]),
            "speed_up_over_fastest": times[fastest] / times[OURS] if fastest else None,
            "speed_up_with_append": ratio(times.get(labels.BF16_WITH_WRITE), times.get(WITH_APPEND)),
            "eight_bit_speed_up": ratio(times.get(BF16), times.get(EIGHT_BIT)),
            "eight_bit_speed_up_with_append": ratio(
                times.get(labels.BF16_WITH_WRITE), times.get(labels.EIGHT_BIT_WITH_APPEND)
            ),
        }

    def summarize(self, results: Sequence[Record]) -> list[str]:
        unplanned = {str(column.value): None for column in _PLAN_COLUMNS}
        eight_bit = [
            "\nIn 8 bits, with all quantisation counted: ours where prefill_bits=8 applies, and the FP8 peers:",
            table(_EIGHT_BIT_COLUMNS, results),
            "\nTheir relative error:",
            table([Column("shape", "shape"), *_errors(labels.EIGHT_BIT_HEADINGS, results)], results),
        ]
        return [
            "\nThe relative error from FA BF16's output:",
            table([Column("shape", "shape"), *_errors(MAIN_PREFILL_HEADINGS, results)], results),
            *(eight_bit if that_ran(labels.EIGHT_BIT_HEADINGS, results) else ()),
            "\nThe plan, made once a step (imbalance: the heaviest worker over the lower bound):",
            table(_PLAN_COLUMNS, [(result["plan"] or unplanned) | {"shape": result["shape"]} for result in results]),
        ]

    def _add_peers(self, race: Race, work: Workload) -> None:
        """On long calls, only the baseline tries FlashAttention's schedules."""
        long = expected_microseconds(work) > _LONG_CALL_MICROSECONDS
        settings = {name: setting for name, setting in PREFILL_SETTINGS.items() if not (long and setting.scheduled)}
        enter = {
            BF16: partial(flash_attention.enter_prefill, work, torch.bfloat16, PREFILL_SETTINGS),
            labels.UNPAGED: partial(flash_attention.enter_unpaged, work, settings),
            labels.FP8: partial(flash_attention.enter_prefill, work, torch.float8_e4m3fn, settings),
            labels.FLASHINFER: partial(flash_infer.enter_prefill, work),
            labels.FP8_WITH_WRITE: partial(flash_attention.enter_quantizing, work, settings),
            labels.FLASHINFER_FP8: partial(flash_infer.enter_fp8_prefill, work),
            labels.CUDNN_FP8: partial(cudnn.enter_prefill, work),
        }
        for peer in self.peers:
            race.add_peer(peer, enter[peer])
        if WITH_APPEND in race.entries:
            add_bf16_with_write(race, settings)


def _errors(headings: dict[str, str], results: Sequence[Record]) -> list[Column]:
    return [Column(headings[name], of(name, "relative_error"), "{:.4f}") for name in that_ran(headings, results)]


def expected_microseconds(work: Workload) -> float:
    moved = 2 * work.query.nbytes + work.rows_read * 4 * work.heads.size
    return max(work.flops / _FLOPS_PER_MICROSECOND, moved / _BYTES_PER_MICROSECOND)


def time_fresh_plan(make_plan: Callable[[], object]) -> tuple[float, float]:
    """Microseconds on the host, after a wait for the GPU, and on the GPU."""
    host = host_microseconds(make_plan, forget_prefill_plans)
    return host, device_microseconds(make_plan, forget_prefill_plans, head_start_for(host))


def _plan_cost(step: Step) -> Record:
    host, gpu = time_fresh_plan(step.make_plan)
    return {
        "imbalance": step.plan.prefill and step.plan.prefill.imbalance(),
        "host_us": host,
        "busy_host_us": host_microseconds(step.make_plan, forget_prefill_plans, wait=False),
        "repeat_host_us": host_microseconds(step.make_plan, step.make_plan),
        "gpu_us": gpu,
    }
