"""Context parallelism: shards that each hold some of the tokens, against one cache that holds them all."""

import pytest
import torch

from fp4_backend import LatentAttentionLayer, PagedBatch, RingIndex, latent_decode, plan_ring
from fp4_backend.mla import reference
from fp4_backend.mla.shards import Shard, ShardReads
from tests.mla.steps import SCALE, halves
from tests.steps import DEVICE, moved

SIZE, HEADS = 256, 2
STEPS = [[1, 150, 3], [1, 1, 140], [3, 2, 0], [1, 4, 1]]


class Rank:
    def __init__(self, shard, table, mean, kernels, device):
        settings = {"latent_size": SIZE, "mean": mean.to(device), "shard": shard, "options": {"kernels": kernels}}
        self.layer = LatentAttentionLayer(HEADS, scale=SCALE, max_requests=3, device=device, **settings)
        self.cache = self.layer.allocate_cache(table.numel(), RingIndex.allocate(3, device=device))
        self.cache.pages.fill_(0xFF)
        self.reads, self.table, self.kernels = ShardReads(shard, 8, 192, device), table, kernels

    def write(self, rows, query_lens, kv_lens):
        shard, slots = self.layer.shard, []
        for pages, queries, length in zip(self.table, query_lens, kv_lens, strict=True):
            own = torch.arange(length) // shard.run % shard.ranks == shard.rank
            place = own.cumsum(0) - 1
            slots.append(torch.where(own, pages[place // 64] * 64 + place % 64, -1)[length - queries :])
        whole = PagedBatch.from_lengths(query_lens, kv_lens, self.table)
        tensors = whole.query_offsets, whole.kv_lens, self.table, torch.cat(slots)
        self.batch = moved(PagedBatch.from_offsets(whole.query_offsets, *tensors, max(kv_lens)), self.cache.device)
        plan_ring(self.cache.ring, shard.writes(self.batch), kernels=self.kernels)
        self.layer.append(*halves(moved(rows, self.cache.device)), self.cache, self.batch.slots)

    def read(self, query):
        query = query.to(self.cache.device)
        lse, batch = torch.empty(len(query), HEADS, device=query.device), self.reads.of(self.batch, len(query))
        out = latent_decode(*halves(query), self.cache, batch, scale=SCALE, lse=lse, kernels=self.kernels)
        return out.float().cpu(), lse.cpu()


@pytest.mark.parametrize(("ranks", "run"), [(2, 1), (3, 16), pytest.param(2, 128, marks=pytest.mark.gpu)])
def test_shards_merge_into_whole_attention_and_the_kernels_write_the_references_bytes(ranks, run):
    table, mean = torch.randperm(9).int().view(3, 3), torch.randn(SIZE)
    shards = [Shard(rank, ranks, run) for rank in range(ranks)]
    ours = [Rank(shard, table, mean, "auto" if DEVICE == "cuda" else "triton", DEVICE) for shard in shards]
    references = [Rank(shard, table, mean, "auto", "cpu") for shard in shards]
    rows, lengths = torch.randn(3, 192, SIZE + 64).bfloat16(), [0, 0, 0]
    for query_lens in STEPS:
        spans = [slice(length, length + queries) for length, queries in zip(lengths, query_lens, strict=True)]
        lengths = [span.stop for span in spans]
        for rank in ours + references:
            rank.write(torch.cat([own[span] for own, span in zip(rows, spans, strict=True)]), query_lens, lengths)
    for rank, expected in zip(ours, references, strict=True):
        assert torch.equal(rank.cache.pages.cpu(), expected.cache.pages)
        assert torch.equal(rank.cache.residuals.cpu(), expected.cache.residuals)

    query = torch.randn(8, HEADS, SIZE + 64).bfloat16()  # the last two are a graph's padding
    requests = zip(query[:6].float().split(STEPS[-1]), rows.float(), lengths, strict=True)
    exact = torch.cat([reference.attend(own, keys[:length], SCALE) for own, keys, length in requests])
    for group in ours, references:
        outputs, sums = map(torch.stack, zip(*(rank.read(query) for rank in group), strict=True))
        assert not outputs[:, 6:].any()
        assert (sums[:, 6:] == -torch.inf).all()
        errors = ((outputs * sums.softmax(0)[..., None]).sum(0)[:6] - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))
        assert errors.max() < 0.17
        assert errors[0] < 0.02  # all of it is in the ring


@pytest.mark.parametrize(("arguments", "message"), [((2, 2), "rank must be from 0 to 1"), ((0, 2, 48), "not 48")])
def test_bad_shards_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Shard(*arguments)
