"""One layer's decode attention beside FlashAttention and FlashInfer, on the same keys, values and pages."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fp4_backend.bench import flash_attention, flash_infer
from fp4_backend.bench.contender import Entry
from fp4_backend.bench.decode_report import HEADER, DecodeResult, Measurement
from fp4_backend.bench.flash_attention import flash_attention_version
from fp4_backend.bench.labels import BF16, FP8, NVFP4, OURS, PEERS, XQA_FP8
from fp4_backend.bench.ours import OurStep, served_cache
from fp4_backend.bench.race import Race, Runner, refusing_too_large, too_large
from fp4_backend.bench.shapes import Shape, evened
from fp4_backend.bench.timing import Recording, time_in_turns
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.options import Options

__all__ = [
    "HEADER",
    "Attention",
    "DecodeResult",
    "Heads",
    "bench_decode",
    "bench_shape",
    "check_fits",
    "flash_attention_version",
    "served_cache",
]

_ENTER: dict[str, Callable[[Workload], Entry]] = {
    BF16: partial(flash_attention.enter, dtype=torch.bfloat16),
    FP8: partial(flash_attention.enter, dtype=torch.float8_e4m3fn),
    XQA_FP8: flash_infer.enter_xqa,
    NVFP4: flash_infer.enter_nvfp4,
}
_ATTENTION, _WITH_APPEND, _PLANS, _UNIFORM = ((OURS, part) for part in ("default", "with append", "plans", "uniform"))


def bench_decode(requests: int, context: int, heads: Heads) -> DecodeResult:
    """Equal lengths, beside the peers that need no compiling."""
    return bench_shape(Shape.uniform(requests, context), heads, Attention(), (BF16, FP8))


def bench_shape(
    shape: Shape,
    heads: Heads,
    attention: Attention,
    peers: Sequence[str] = PEERS,
    device: str = "cuda",
    options: Options | None = None,
) -> DecodeResult:
    attention.check(shape)
    with refusing_too_large(shape):
        return _bench(shape, Workload.draw(shape.lengths(), heads, attention, device), peers, options)


def check_fits(shape: Shape, heads: Heads, attention: Attention, bf16_caches: int = 2) -> None:
    """Filling our cache takes the BF16 one and a copy of it."""
    bf16_bytes = sum(map(attention.tokens_seen, shape.lengths())) * heads.kv * 4 * heads.size
    if bf16_caches * bf16_bytes > torch.cuda.mem_get_info()[0]:
        raise too_large(shape)


def measure(race: Race, name: str, times: dict[Runner, float]) -> Measurement:
    time, setting = race.fastest(name, times)
    return Measurement(time, race.entries[name].bytes_read / time / 1e6, race.errors[name, setting], setting)


def _bench(shape: Shape, work: Workload, peers: Sequence[str], options: Options | None) -> DecodeResult:
    race, ours, uniform = Race(work, Recording), OurStep(work, options), None
    race.add(OURS, Entry({_ATTENTION[1]: ours.attend}, ours.caches, ours.bytes_read))
    race.recordings[_WITH_APPEND] = Recording(ours.append_and_attend, ours.caches)
    race.recordings[_PLANS] = Recording(ours.make_plans, ours.caches[:1])
    if len(set(work.lengths)) > 1:
        uniform = OurStep(Workload.draw(evened(work.lengths), work.heads, work.attention, work.query.device), options)
        race.recordings[_UNIFORM] = Recording(uniform.attend, uniform.caches)
    for peer in peers:
        race.add_peer(peer, partial(_ENTER[peer], work))
    race.add_bf16_with_write()

    times = time_in_turns(race.recordings)
    found = {name: measure(race, name, times) for name in race.entries}
    bandwidth = found[OURS].terabytes_per_second
    return DecodeResult(
        batch=len(work.lengths),
        context=round(sum(work.lengths) / len(work.lengths)),
        attention_us=times[_ATTENTION],
        with_append_us=times[_WITH_APPEND],
        plan_us=times[_PLANS],
        terabytes_per_second=bandwidth,
        flash_bf16_us=found[BF16].microseconds if BF16 in found else None,
        flash_fp8_us=found[FP8].microseconds if FP8 in found else None,
        relative_error=found[OURS].relative_error,
        shape=str(shape),
        tokens=sum(work.lengths),
        uniform_us=times.get(_UNIFORM),
        share_of_uniform=bandwidth / (uniform.bytes_read / times[_UNIFORM] / 1e6) if uniform else None,
        contenders=found,
        skipped=race.skipped(),
    )
