"""The results of `bench sparse`, what is checked of them, and their tables."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from fp4_backend.bench.labels import BF16, HEADINGS
from fp4_backend.bench.layer_report import line, optional, table
from fp4_backend.bench.shares import write_share

MAX_WORKSPACE_MIB = 512
MAX_FULL_SHARE_ERROR = 2e-2  # what the kernels' tests allow in BF16

_COLUMNS = {"shape": 12, "contender": 12, "pass": 14, "read": 6, "us": 9, "vs dense": 8, "vs FA": 7}
_COLUMNS |= {"+append": 9, "plan, GPU": 9, "plan, host": 10, "MiB": 5}
HEADER = line(_COLUMNS, _COLUMNS)
LEGEND = (
    "Microseconds, and speed-ups. A shape with a pass is a prefill. read: the share of the tokens that a query reads.\n"
    "+append: with the cache write. The plan is made once a step, for all layers. MiB: a layer's peak workspace."
)
CHECKED = (
    "Every timed output is finite. With a share of 1, the output must be within "
    f"{MAX_FULL_SHARE_ERROR} of dense attention's on the same cache. "
    "Which pages a lower share picks is not checked here."
)


@dataclass(frozen=True)
class Costs:
    microseconds: float  # of every launch in a layer, from the unrotated query to the output
    with_append_us: float | None
    plan_gpu_us: float | None = None  # once a step, for all layers
    plan_host_us: float | None = None  # of a prefill, after a wait for the GPU
    workspace_bytes: int | None = None  # of a prefill, at its peak

    def speed_up_over(self, other: "Costs") -> float:
        return other.microseconds / self.microseconds

    @property
    def workspace_mib(self) -> float | None:
        return None if self.workspace_bytes is None else self.workspace_bytes / 2**20


@dataclass(frozen=True)
class SparseRow:
    share: float
    share_read: float  # of the tokens; short contexts are read whole
    prefill_pass: str | None  # the one asked for
    passes_taken: list[str]  # none where dense kernels do all the work
    costs: Costs
    speed_up_over_dense: float
    speed_up_over_flash: float | None

    @property
    def is_forced(self) -> bool:
        return self.prefill_pass not in (None, "auto")

    @property
    def name(self) -> str:
        return f"sparse {write_share(self.share)}"

    def describe_pass(self) -> str:
        if self.prefill_pass is None:
            return "-"
        taken = "both" if len(self.passes_taken) > 1 else "".join(self.passes_taken) or "none"
        return f"{'forced' if self.is_forced else 'auto'} {taken}"


@dataclass
class SparseResult:
    phase: str
    shape: str
    dense: Costs  # ours, on a cache without summaries
    flash_bf16: Costs | None
    sparse: list[SparseRow]
    dense_error: float | None  # from FlashAttention's BF16 output
    full_share_errors: dict[str, float | None]  # from our dense output, for a decode or by pass; None if not finite
    skipped: dict[str, str]  # peers, and why they did not run
    failures: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.failures = [
            f"with a share of 1, the output ({way}) is {'not finite' if error is None else f'{error:.3f} from dense'}"
            for way, error in self.full_share_errors.items()
            if error is None or error > MAX_FULL_SHARE_ERROR
        ] + [
            f"{row.name} ({row.describe_pass()}) takes {mib:.0f} MiB, and must stay under {MAX_WORKSPACE_MIB}"
            for row in self.sparse
            if (mib := row.costs.workspace_mib or 0) >= MAX_WORKSPACE_MIB
        ]

    def render(self) -> str:
        baselines = {HEADINGS[BF16]: self.flash_bf16, "dense": self.dense}
        lines = [self._line(name, "-", 1, costs) for name, costs in baselines.items() if costs]
        lines += [self._line(row.name, row.describe_pass(), row.share_read, row.costs) for row in self.sparse]
        return "\n".join([*lines, ""])

    def _line(self, name: str, way: str, read: float, costs: Costs) -> str:
        ratios = [costs.speed_up_over(other) if other else None for other in (self.dense, self.flash_bf16)]
        cells = [self.shape, name, way, f"{read:.1%}", f"{costs.microseconds:.1f}"]
        cells += [optional(ratio, ".2f", "x") for ratio in ratios]
        cells += [optional(time, ".1f") for time in (costs.with_append_us, costs.plan_gpu_us, costs.plan_host_us)]
        return line([*cells, optional(costs.workspace_mib, ".0f")], _COLUMNS)


def render_checks(results: Sequence[SparseResult]) -> str:
    def cells(result: SparseResult) -> list[str]:
        return [optional(error, ".4f") for error in (result.dense_error, *map(result.full_share_errors.get, ways))]

    ways = list(dict.fromkeys(way for result in results for way in result.full_share_errors))
    rows = [[result.shape, *cells(result)] for result in results]
    headings = ["shape", "dense from FA BF16", *(f"{way} from dense" for way in ways)]
    failures = [f"FAILED at {result.shape}: {failure}." for result in results for failure in result.failures]
    return "\n".join([textwrap.fill(f"{CHECKED} Relative errors:", len(HEADER)), table(headings, rows), *failures])
