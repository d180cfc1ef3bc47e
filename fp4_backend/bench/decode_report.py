"""The results of `bench decode`, and their tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fp4_backend.bench.labels import BF16_WITH_WRITE, HEADINGS, OURS
from fp4_backend.bench.layer_report import describe_layer, line, optional, table

__all__ = [
    "HEADER",
    "LEGEND",
    "DecodeResult",
    "Measurement",
    "attention_contenders",
    "describe_layer",
    "render_bandwidths",
]

_PEER_COLUMNS = [name for name in HEADINGS if name != OURS]
_COLUMNS = {"shape": 12, "FP4, us": 7, "TB/s": 4, "even": 4, "+append": 7, "plan": 5, "error": 5} | {
    HEADINGS[name]: 13 for name in _PEER_COLUMNS
}
LEGEND = (
    "Peers: microseconds, and FP4's speed-up; +write is set against +append. "
    "even: share of a uniform batch's bandwidth."
)
HEADER = line(_COLUMNS, _COLUMNS)


@dataclass(frozen=True)
class Measurement:
    microseconds: float
    terabytes_per_second: float  # of the cache's bytes that attention must read
    relative_error: float | None  # from FlashAttention's BF16 output
    setting: str  # the fastest


def peer_cell(peer: Measurement | None, ours_us: float, decimals: int = 1) -> str:
    """Its time, and our speed-up."""
    return f"{peer.microseconds:.{decimals}f} {peer.microseconds / ours_us:4.2f}x" if peer else "-"


@dataclass(frozen=True)
class DecodeResult:
    batch: int
    context: int  # the mean, where lengths differ
    attention_us: float  # from the unrotated query to the output, every launch counted
    with_append_us: float
    plan_us: float  # once a step, for all layers
    terabytes_per_second: float
    flash_bf16_us: float | None
    flash_fp8_us: float | None  # FlashAttention-3 only
    relative_error: float | None  # from FlashAttention's BF16 output; Gaussian values give about 0.11
    shape: str = ""
    tokens: int = 0
    # Where lengths differ: ours on as many requests and tokens of one length, and the share of its bandwidth.
    uniform_us: float | None = None
    share_of_uniform: float | None = None
    contenders: dict[str, Measurement] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # peers, and why they did not run

    def speed_up_over(self, peer: str) -> float:
        return self.contenders[peer].microseconds / self._ours_beside(peer)

    def _ours_beside(self, peer: str) -> float:
        return self.with_append_us if peer == BF16_WITH_WRITE else self.attention_us

    def render(self) -> str:
        peers = [peer_cell(self.contenders.get(name), self._ours_beside(name)) for name in _PEER_COLUMNS]
        return line(
            [
                self.shape or f"{self.batch}x{self.context}",
                f"{self.attention_us:.1f}",
                f"{self.terabytes_per_second:.2f}",
                optional(self.share_of_uniform, ".0%"),
                f"{self.with_append_us:.1f}",
                f"{self.plan_us:.1f}",
                optional(self.relative_error, ".3f"),
                *peers,
            ],
            _COLUMNS,
        )


def attention_contenders(results: Sequence[DecodeResult]) -> list[str]:
    """Those that ran at any shape, without a cache write."""
    ran = {name for result in results for name in result.contenders} - {BF16_WITH_WRITE}
    return [name for name in HEADINGS if name in ran]


def render_bandwidths(results: Sequence[DecodeResult]) -> str:
    def cell(found: Measurement | None) -> str:
        return f"{found.terabytes_per_second:.2f} ({optional(found.relative_error, '.3f')})" if found else "-"

    shown = attention_contenders(results)
    rows = [[result.shape, *(cell(result.contenders.get(name)) for name in shown)] for result in results]
    headings = ["shape", *(HEADINGS[name] for name in shown)]
    return f"TB/s (and the relative error from FA BF16's output):\n{table(headings, rows)}"
