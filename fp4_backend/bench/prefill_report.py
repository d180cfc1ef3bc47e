"""The results of `bench prefill`, and their tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fp4_backend.bench.labels import BF16, BF16_PREFILL_PEERS, BF16_WITH_WRITE, OURS, PREFILL_HEADINGS, WITH_APPEND
from fp4_backend.bench.layer_report import line, optional, table

_OTHERS = [name for name in PREFILL_HEADINGS if name != OURS]
_COLUMNS = {"shape": 12, "FP4": 8, "TFLOPS": 6, "vs FA": 6, "vs best": 7} | {
    PREFILL_HEADINGS[name]: max(8, len(PREFILL_HEADINGS[name])) for name in _OTHERS
}
HEADER = line(_COLUMNS, _COLUMNS)
LEGEND = (
    "Microseconds, and FP4's speed-up over FA BF16 and over the fastest BF16 peer.\n"
    "grid: FP4 without a schedule. streamed: FP4 straight from the pages. +append is set against FA+write."
)


@dataclass(frozen=True)
class Measurement:
    microseconds: float
    teraflops: float  # of the pairs of a query and a key that it sees
    relative_error: float | None  # from FlashAttention's BF16 output
    setting: str  # the fastest
    settings_us: dict[str, float]


@dataclass(frozen=True)
class PlanCost:
    """It is paid once a step, for all layers."""

    imbalance: float  # the heaviest worker's cost over the lower bound
    host_us: float  # after a wait for the GPU
    busy_host_us: float  # one plan after another
    repeat_host_us: float  # where the last plan is reused
    gpu_us: float


@dataclass
class PrefillResult:
    shape: str
    requests: int
    new_tokens: int
    cached_tokens: int
    flops: int
    calls_per_graph: int
    rounds: int
    contenders: dict[str, Measurement]
    plan: PlanCost | None  # None where no kernel needs one
    skipped: dict[str, str]  # peers, and why they did not run
    fastest_bf16_peer: str | None = field(init=False)
    speed_up: float | None = field(init=False)  # over FlashAttention on the paged BF16 cache
    speed_up_over_fastest: float | None = field(init=False)
    speed_up_with_append: float | None = field(init=False)  # over the same, after vLLM's write

    def __post_init__(self) -> None:
        ran = [name for name in BF16_PREFILL_PEERS if name in self.contenders]
        self.fastest_bf16_peer = min(ran, key=lambda name: self.contenders[name].microseconds, default=None)
        self.speed_up = self._speed_up(OURS, BF16)
        self.speed_up_over_fastest = self._speed_up(OURS, self.fastest_bf16_peer)
        self.speed_up_with_append = self._speed_up(WITH_APPEND, BF16_WITH_WRITE)

    def render(self) -> str:
        ours = self.contenders[OURS]
        ratios = [optional(ratio, ".2f", "x") for ratio in (self.speed_up, self.speed_up_over_fastest)]
        times = [f"{self.contenders[name].microseconds:.1f}" if name in self.contenders else "-" for name in _OTHERS]
        return line([self.shape, f"{ours.microseconds:.1f}", f"{ours.teraflops:.0f}", *ratios, *times], _COLUMNS)

    def _speed_up(self, ours: str, peer: str | None) -> float | None:
        if peer not in self.contenders or ours not in self.contenders:
            return None
        return self.contenders[peer].microseconds / self.contenders[ours].microseconds


def render_errors(results: Sequence[PrefillResult]) -> str:
    def cell(found: Measurement | None) -> str:
        return optional(found.relative_error if found else None, ".4f")

    shown = [name for name in PREFILL_HEADINGS if any(name in result.contenders for result in results)]
    rows = [[result.shape, *(cell(result.contenders.get(name)) for name in shown)] for result in results]
    headings = ["shape", *(PREFILL_HEADINGS[name] for name in shown)]
    return f"The relative error from FA BF16's output:\n{table(headings, rows)}"


def render_plans(results: Sequence[PrefillResult]) -> str:
    def cells(plan: PlanCost | None) -> list[str]:
        if plan is None:
            return ["-"] * 5
        times = plan.host_us, plan.busy_host_us, plan.repeat_host_us, plan.gpu_us
        return [f"{plan.imbalance:.3f}", *(f"{time:.1f}" for time in times)]

    rows = [[result.shape, *cells(result.plan)] for result in results]
    headings = ["shape", "imbalance", "host after a wait, us", "in a row, us", "reused, us", "GPU, us"]
    return f"The plan, made once a step (imbalance: the heaviest worker over the lower bound):\n{table(headings, rows)}"
