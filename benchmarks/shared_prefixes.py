"""Decodes that share a prefix, each alone and in a cascade, against FlashAttention in BF16. All write their cache."""

import argparse
import json
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from fp4_backend import AttentionLayer, PagedBatch, StepPlanner
from fp4_backend.bench.attention import start_race
from fp4_backend.bench.harness.machine import describe_machine, require_gpu
from fp4_backend.bench.harness.race import Entry, Race
from fp4_backend.bench.harness.timing import Method
from fp4_backend.bench.labels import BF16_WITH_WRITE, OURS
from fp4_backend.bench.ours import Copy, Step, decode_step
from fp4_backend.bench.peers import flash_attention
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names

HEADS, REQUESTS, PREFIX, OWN, GROUPS = Heads(32, 8, 128), 64, 16 << 10, 256, (1, 8, 64)
LAYERS = 32  # that share a step's plan


class Shared(Workload):
    @classmethod
    def in_groups(cls, groups: int, device: str) -> Self:
        """A group's requests stand together, and the first wrote its prefix."""
        torch.manual_seed(0)
        size, counts = REQUESTS // groups, [groups * PREFIX // PAGE_TOKENS, REQUESTS * OWN // PAGE_TOKENS]
        common, own = torch.randperm(sum(counts), dtype=torch.int32, device=device).split(counts)
        table = torch.cat([common.view(groups, -1).repeat_interleave(size, 0), own.view(REQUESTS, -1)], 1)
        lengths, cached = [PREFIX + OWN] * REQUESTS, [PREFIX + OWN - 1] * REQUESTS
        earlier = PagedBatch.from_lengths([cached[0], *[OWN - 1] * (size - 1)] * groups, cached, table)
        gaussian = partial(torch.randn, dtype=torch.bfloat16, device=device)
        pages = gaussian(sum(counts), PAGE_TOKENS, HEADS.kv, 2 * HEADS.size)
        batch, query = (
            PagedBatch.from_lengths([1] * REQUESTS, lengths, table),
            gaussian(REQUESTS, HEADS.query, HEADS.size),
        )
        return cls(HEADS, Attention(), lengths, earlier, batch, pages, query, None)

    @property
    def rows_read(self) -> int:
        """Each once, so that enough copies are made to overflow L2."""
        return self.pages.shape[:3].numel()


def add_ours(race: Race, name: str, filled: Step, share_prefixes: bool) -> None:
    work, options = race.work, {"share_prefixes": share_prefixes}
    sizes = HEADS.query, HEADS.kv, HEADS.size
    layer = AttentionLayer(*sizes, max_requests=REQUESTS, device=work.query.device, options=options)
    planner = StepPlanner([layer])
    step = planner.plan(work.batch, share_prefixes=share_prefixes)

    layer.residuals.copy_(filled.copies[0].cache.residuals)
    copies = [copy._replace(cache=replace(copy.cache, residuals=layer.residuals)) for copy in filled.copies]

    def attend(copy: Copy) -> torch.Tensor:
        return layer(work.query, *copy.rows, copy.cache, step, out=work.out)

    race.add(name, Entry({"default": attend}, copies, filled.bytes_read))
    race.add_unchecked((name, "plan"), planner.replan, [step])


def flash_attention_cascade(work: Shared, groups: int, plain: Entry) -> Entry:
    """One call for the prefixes and one for the rest. It is told the groups, where ours must find them."""
    table, offsets, size = work.batch.page_table, work.batch.query_offsets, REQUESTS // groups

    def part(queries: int, tokens: int, pages: torch.Tensor) -> dict[str, Any]:
        lengths = {"max_seqlen_q": queries, "max_seqlen_k": tokens, "seqused_k": torch.full_like(pages[:, 0], tokens)}
        return lengths | {"cu_seqlens_q": offsets[::queries].contiguous(), "block_table": pages.contiguous()}

    parts = part(size, PREFIX, table[::size]), part(1, OWN, table[:, PREFIX // PAGE_TOKENS :])
    version = flash_attention.flash_attention_version()

    def attend(splits: int, cache: torch.Tensor) -> torch.Tensor:
        call = partial(
            names.flash_attn_varlen_func, work.query, *work.heads.keys_and_values(cache), return_softmax_lse=True
        )
        prefixes, suffixes = (call(**each, fa_version=version, num_splits=splits) for each in parts)
        names.merge_attn_states(work.out, *prefixes, *suffixes)
        return work.out

    return Entry({f"{splits} splits": partial(attend, splits) for splits in (0, 32)}, plain.caches, plain.bytes_read)


def measure(groups: int) -> dict[str, Any]:
    work = Shared.in_groups(groups, "cuda")
    race, filled, bf16 = start_race(work, Method()), decode_step(work), flash_attention.enter(work, torch.bfloat16)
    add_ours(race, OURS, filled, share_prefixes=False)
    add_ours(race, f"{OURS}, cascade", filled, share_prefixes=True)
    for name, entry in (
        (BF16_WITH_WRITE, bf16),
        (f"{BF16_WITH_WRITE}, cascade", flash_attention_cascade(work, groups, bf16)),
    ):
        race.add_peer(name, partial(flash_attention.with_write, work, entry))
    found = race.run()
    for name, measurement in found.items():
        measurement["microseconds"] += race.times.get((name, "plan"), 0) / LAYERS
    return {"groups": groups, "contenders": found, "skipped": race.skipped()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    try:
        require_gpu()
    except ValueError as error:
        parser.error(str(error))
    print(json.dumps(describe_machine() | {"points": [measure(groups) for groups in GROUPS]}, indent=1))


if __name__ == "__main__":
    main()
