"""What the FP8 peers of a prefill do before they attend: vLLM's cast of the queries, and its write to the cache."""

from collections.abc import Mapping
from functools import partial

import torch

from fp4_backend.bench.harness.race import Call, Entry
from fp4_backend.bench.workload import Workload
from fp4_backend.integrations.vllm import names

FP8 = torch.float8_e4m3fn


def cast(rows: torch.Tensor, out: torch.Tensor, unit: torch.Tensor) -> None:
    """Of contiguous [token, head, dim] rows."""
    names.scaled_fp8_quant(rows.flatten(1), unit, output=out.flatten(1))


def quantizing(work: Workload, query: torch.Tensor, calls: Mapping[str, Call]) -> Entry:
    """For calls that read the FP8 `query`, and take FP8 pages."""
    (key, value), unit = work.rows_at(work.batch.slots), torch.ones((), device=query.device)

    def quantize_and_attend(attend: Call, cache: torch.Tensor) -> torch.Tensor:
        cast(work.query, query, unit)
        pages = work.heads.keys_and_values(cache.view(torch.uint8))
        names.reshape_and_cache_flash(key, value, *pages, work.batch.slots, "fp8", unit, unit)
        return attend(cache)

    bytes_read = work.rows_read * 2 * work.heads.size
    caches = [work.pages.to(FP8) for _ in range(work.prefill_copies(bytes_read))]
    return Entry({name: partial(quantize_and_attend, call) for name, call in calls.items()}, caches, bytes_read)
