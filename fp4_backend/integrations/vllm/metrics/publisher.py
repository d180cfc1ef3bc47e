"""In the front end: our metrics in Prometheus' registry, labelled as vLLM's are."""

from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client import Counter, Gauge

from fp4_backend.cache import formats
from fp4_backend.integrations.vllm import support
from fp4_backend.mla import formats as mla_formats

_COUNTERS = {
    "non_finite_rows": "Rows of values with a NaN or an infinity: one for each token, layer and KV head.",
    "pages_cached": "Full pages that sparse attention's queries had behind them.",
    "pages_read": "Full pages that sparse attention's queries read.",
    "tiles_repairable": "Tiles that decodes could have repaired.",
    "tiles_repaired": "Tiles that decodes repaired.",
}
_SHARES = {"pages_read": "pages_cached", "tiles_repaired": "tiles_repairable"}
_LABELS = ["model_name", "engine"]


class Publisher:
    def __init__(self, config: Any, engines: Sequence[int]) -> None:
        model = config.model_config
        self.model_name = model.served_model_name
        self.counters = {name: Counter(f"vllm:fp4_{name}", meaning, _LABELS) for name, meaning in _COUNTERS.items()}
        self.shares = {
            part: _gauge(f"{part}_share", f"fp4_{part}_total over fp4_{whole}_total.")
            for part, whole in _SHARES.items()
        }
        self.token_bytes = _gauge("bytes_per_token", "Of the cache, in all layers, on one tensor-parallel rank.")
        info = _gauge("info", "FP4_STREAM's preset, and the version of its cache format.", "preset", "format")
        version = f"latent-{mla_formats.FORMAT_VERSION}" if model.use_mla else formats.FORMAT_VERSION
        for engine in engines:
            info.labels(self.model_name, engine, support.engine_options(config).preset, version).set(1)
            for counter in self.counters.values():
                counter.labels(self.model_name, engine)  # so that it shows 0

    def publish(self, engine: int, news: Mapping[str, Any]) -> None:
        labels, totals = (self.model_name, engine), news["totals"]
        self.token_bytes.labels(*labels).set(news["bytes_per_token"])
        for name, increment in news["increments"].items():
            self.counters[name].labels(*labels).inc(increment)
        for part, whole in _SHARES.items():
            if totals[whole]:
                self.shares[part].labels(*labels).set(totals[part] / totals[whole])


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"vllm:fp4_{name}", meaning, [*_LABELS, *labels], multiprocess_mode="mostrecent")
