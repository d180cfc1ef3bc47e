"""`bench sparse`: one layer's sparse attention at several shares, beside our dense kernels and FlashAttention."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from fp4_backend import Sparsity
from fp4_backend.bench import ours
from fp4_backend.bench.attention import AttentionBenchmark, add_bf16_with_write, start_race
from fp4_backend.bench.decode import bf16_cache_bytes
from fp4_backend.bench.harness.race import Race
from fp4_backend.bench.harness.tables import Column, Record, header, line, ratio, table
from fp4_backend.bench.harness.timing import Method, peak_bytes
from fp4_backend.bench.labels import BF16, BF16_WITH_WRITE, DECODE, HEADINGS, OURS, PREFILL, WITH_APPEND
from fp4_backend.bench.peers import flash_attention
from fp4_backend.bench.prefill import Prefill, expected_microseconds, time_fresh_plan
from fp4_backend.bench.shapes import PrefillShape, Shape, write_share
from fp4_backend.bench.workload import Workload
from fp4_backend.options import Options
from fp4_backend.sparse.sparsity import MAX_GROUP

_MAX_WORKSPACE_MIB = 512
_MAX_FULL_SHARE_ERROR = 2e-2  # what the kernels' tests allow in BF16
_CHECKED = (
    "Every timed output is finite. With a share of 1, the output must be within "
    f"{_MAX_FULL_SHARE_ERROR} of dense attention's on the same cache. "
    "Which pages a lower share picks is not checked here."
)
_BF16_CACHES = 3  # the BF16 cache, the copy that fills ours, and ours with and without summaries
_QUERY_GAIN = 3
_PLANS = "plans"


@dataclass(frozen=True)
class Sparse(AttentionBenchmark[Shape | PrefillShape]):
    """A `Shape` is decoded."""

    shares: Sequence[float]
    preset: Options

    kind, headings, all_peers = "bench sparse", HEADINGS, (BF16,)
    legend = (
        "Microseconds, and speed-ups. A shape with an @ is a prefill. "
        "read: the share of the tokens that a query reads.\n"
        "+append: with the cache write. The plan is made once a step, for all layers. MiB: a layer's peak workspace."
    )
    columns = (
        Column("shape", "shape", width=12),
        Column("contender", "name", width=12),
        Column("read", "read", "{:.1%}", 6),
        Column("us", "microseconds", "{:.1f}", 9),
        Column("vs dense", "over_dense", "{:.2f}x"),
        Column("vs FA", "over_flash", "{:.2f}x", 7),
        Column("+append", "with_append_us", "{:.1f}", 9),
        Column("plan, GPU", "plan_gpu_us", "{:.1f}"),
        Column("plan, host", "plan_host_us", "{:.1f}"),
        Column("MiB", lambda row: ratio(row["workspace_bytes"], 2**20), "{:.0f}", 5),
    )

    def check(self, shape: Shape | PrefillShape) -> None:
        if self.heads.query // self.heads.kv > MAX_GROUP:
            raise ValueError(f"sparse attention takes up to {MAX_GROUP} query heads on a KV head; lower --heads")
        if isinstance(shape, Shape):
            self.attention.check(shape)
        else:
            Prefill(self.heads, self.attention, self.peers).check(shape)

    def bytes_needed(self, shape: Shape | PrefillShape) -> int:
        if isinstance(shape, Shape):
            return _BF16_CACHES * bf16_cache_bytes(shape, self.heads, self.attention)
        return Prefill(self.heads, self.attention, self.peers).bytes_needed(shape)

    def prepare(self, shapes: Sequence[Shape | PrefillShape]) -> tuple[str, Record]:
        (title, fields), preset = super().prepare(shapes), self.preset
        fields |= {"shares": self.shares, "preset_share": preset.sparse_share, "dense_below": preset.dense_below}
        return title, fields | {"checked": _CHECKED, "max_workspace_mib": _MAX_WORKSPACE_MIB}

    def measure(self, shape: Shape | PrefillShape) -> Record:
        decodes, query_lens = (True, None) if isinstance(shape, Shape) else (False, shape.query_lens())
        work = Workload.draw(shape.lengths(), self.heads, self.attention, self.device, query_lens)
        work = with_decisive_queries(work)
        race, dense, sparse = self._enter(work, decodes)
        found = race.run()
        costs = {name: _costs(name, found) for name in (OURS, *sparse, BF16) if name in found}
        for name, step in ({OURS: dense} | sparse).items():
            costs[name] |= {"plan_gpu_us": race.times[name, _PLANS]} if decodes else _prefill_costs(step)
        phase, error = DECODE if decodes else PREFILL, ours.full_share_error(work, next(iter(sparse.values())))
        result = {
            "phase": phase,
            "shape": str(shape),
            "dense": costs[OURS],  # on a cache without summaries
            "flash_bf16": costs.get(BF16),
            "sparse": [_row(work, step.plan.sparsity, name, costs) for name, step in sparse.items()],
            "dense_error": found[OURS]["relative_error"],
            "full_share_errors": {phase: error if math.isfinite(error) else None},
            "skipped": race.skipped(),
        }
        return result | {"failures": _failures(result)}

    def render(self, result: Record) -> str:
        dense, flash = result["dense"], result["flash_bf16"]
        rows = [(HEADINGS[BF16], 1, flash)] if flash else []
        rows += [("dense", 1, dense)]
        rows += [(_name(row), row["share_read"], row["costs"]) for row in result["sparse"]]
        text = ""
        for name, read, costs in rows:
            cells = {"shape": result["shape"], "name": name, "read": read}
            cells |= {"over_dense": _speed_up(costs, dense), "over_flash": _speed_up(costs, flash)}
            text += f"{line(self.columns, costs | cells)}\n"
        return text

    def summarize(self, results: Sequence[Record]) -> list[str]:
        columns = [Column("shape", "shape"), Column("dense from FA BF16", "dense_error", "{:.4f}")]
        columns += [Column("a share of 1 from dense", _full_share_error, "{:.4f}")]
        return [
            textwrap.fill(f"{_CHECKED} Relative errors:", len(header(self.columns))),
            table(columns, results),
            *(f"FAILED at {result['shape']}: {failure}." for result in results for failure in result["failures"]),
        ]

    def _enter(self, work: Workload, decodes: bool) -> tuple[Race, ours.Step, dict[str, ours.Step]]:
        """The race with all its contenders, our dense step, and the sparse ones by name."""
        sparsities = [Sparsity(share, self.preset.dense_below) for share in self.shares]
        if decodes:
            race, dense = start_race(work, Method()), ours.decode_step(work)
            enter = partial(flash_attention.enter, work, torch.bfloat16)
        else:
            # A sparse prefill cannot be captured, so no contender is.
            race = start_race(work, Method.for_calls_of(expected_microseconds(work), captured=False))
            dense = ours.prefill_step(work)
            enter = partial(flash_attention.enter_prefill, work, torch.bfloat16, flash_attention.PREFILL_SETTINGS)
        names = [f"sparse {share}" for share in self.shares]
        sparse = dict(zip(names, ours.sparse_steps(work, sparsities), strict=True))
        for steps in {OURS: dense}, sparse:
            for name, step in steps.items():
                race.add(name, step.entry())
                race.add(_appending(name), step.entry(append=True))
            if decodes:
                for name, step in steps.items():
                    race.add_unchecked((name, _PLANS), step.make_plans, step.copies[:1])
        race.add_peer(BF16, enter)
        add_bf16_with_write(race)
        return race, dense, sparse


def with_decisive_queries(work: Workload) -> Workload:
    """Gaussian queries score pages almost evenly. Ties go to recent pages, which all tiles would then share in L2."""
    return replace(work, query=work.query * _QUERY_GAIN)


def _appending(name: str) -> str:
    return {OURS: WITH_APPEND, BF16: BF16_WITH_WRITE}.get(name, f"{name} with its append")


def _costs(name: str, found: Mapping[str, Record]) -> Record:
    with_append = found.get(_appending(name), {}).get("microseconds")
    costs = {"microseconds": found[name]["microseconds"], "with_append_us": with_append}
    return costs | {"plan_gpu_us": None, "plan_host_us": None, "workspace_bytes": None}


def _prefill_costs(step: ours.Step) -> Record:
    host, gpu = time_fresh_plan(step.make_plan)
    workspace = peak_bytes(partial(step.attend, step.copies[0]))
    return {"plan_gpu_us": gpu, "plan_host_us": host, "workspace_bytes": workspace}


def _row(work: Workload, sparsity: Sparsity, name: str, costs: Mapping[str, Record]) -> Record:
    return {
        "share": sparsity.share,
        "share_read": ours.sparse_tokens_read(work, sparsity) / sum(work.lengths),  # short contexts are read whole
        "costs": costs[name],
        "speed_up_over_dense": _speed_up(costs[name], costs[OURS]),
        "speed_up_over_flash": _speed_up(costs[name], costs.get(BF16)),
    }


def _speed_up(costs: Record, baseline: Record | None) -> float | None:
    return baseline["microseconds"] / costs["microseconds"] if baseline else None


def _name(row: Record) -> str:
    return f"sparse {write_share(row['share'])}"


def _full_share_error(result: Record) -> float | None:
    return result["full_share_errors"][result["phase"]]


def _failures(result: Record) -> list[str]:
    error = _full_share_error(result)
    distance = "not finite" if error is None else f"{error:.3f} from dense"
    failures = (
        [f"with a share of 1, the output is {distance}"] if error is None or error > _MAX_FULL_SHARE_ERROR else []
    )
    return failures + [
        f"{_name(row)} takes {mib:.0f} MiB, and must stay under {_MAX_WORKSPACE_MIB}"
        for row in result["sparse"]
        if (mib := (row["costs"]["workspace_bytes"] or 0) / 2**20) >= _MAX_WORKSPACE_MIB
    ]
