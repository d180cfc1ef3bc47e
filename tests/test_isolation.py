"""A NaN or an infinity shows in the queries that see it, and in no others.

Others include the same request's earlier tokens: their outputs become the next layer's keys, in pages that a prefix
hit hands to another request.
"""

from dataclasses import replace

import pytest
import torch

from fp4_backend import (
    PagedBatch,
    Sparsity,
    latent_append,
    latent_decode,
    paged_append,
    paged_attention,
    plan_ring,
    plan_sparse,
    sparse_attention,
)
from fp4_backend.native.ops import plan_native
from fp4_backend.native.plan import Recipe
from fp4_backend.options import Options
from tests.mla.steps import SCALE, LatentSequences, halves
from tests.steps import DEVICE, Sequences, assert_rows_close, moved

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The sharer has a prefix hit on the owner's first page. The heir takes over its other pages and its ring row.
PAGES = {"owner": [0, 1, 2], "sharer": [0, 3, 4], "neighbour": [5, 6, 7], "heir": [2, 1, 8]}
BROKEN_POSITIONS = (70, 73, 128, 131)  # in a chunk; as an anchor; as a draft, and in the ring
# Each step's requests, with the positions of their tokens.
STEPS = [
    {"neighbour": range(20), "owner": range(130)},
    {"owner": range(130, 133), "neighbour": range(20, 21), "sharer": range(64, 90)},
    {"sharer": range(90, 91), "owner": range(133, 134), "neighbour": range(21, 24)},
    {"sharer": range(91, 92), "neighbour": range(24, 25), "heir": range(2)},
    {"heir": range(2, 3)},
    {"heir": range(3, 68)},
    {"heir": range(68, 69), "sharer": range(92, 95)},
]


class DenseLayer:
    """Rows hold four query heads, two keys and two values."""

    def __init__(self, kind, kernels):
        self.kind, self.kernels, sizes = kind, kernels, (192, 128) if kind == "smaller values" else (64, 64)
        sections = {"sparse": kind == "sparse", "residual_planes": "both" if kind == "repair" else None}
        self.cache, self.row_shape = (
            moved(Sequences([192] * 3, head_size=sizes, **sections).cache, DEVICE),
            (8, sizes[0]),
        )

    def attend(self, rows, batch):
        query, key, value = rows.split([4, 2, 2], 1)
        value = value[..., : self.cache.value_size]
        paged_append(key, value, self.cache, batch, quarantine=True, kernels=self.kernels)
        given = {"key": key, "value": value}
        if self.kind == "sparse":
            plan = plan_sparse(batch, 4, 2, 64, Sparsity(0.5, 0, min_chunk=1), kernels=self.kernels)
            return sparse_attention(query, self.cache, plan, **given)
        if self.kind == "native":
            recipe = Recipe.from_options(Options.parse({"preset": "native"}))
            given["prefill_plan"] = plan_native(batch, 4, 2, 64, recipe, kernels=self.kernels)
        if self.kind == "captured":
            batch = replace(batch, host_lengths=None)
        return paged_attention(query, self.cache, batch, **given, kernels=self.kernels)


class LatentLayer:
    """Rows hold four query heads, and the latent. A prefill is vLLM's, and stands in as a plain masked product."""

    row_shape = (5, 576)

    def __init__(self, kind, kernels):
        self.kernels, self.cache = kernels, moved(LatentSequences([192] * 3).cache, DEVICE)

    def attend(self, rows, batch):
        latent_append(*halves(rows[:, 4]), self.cache, batch, quarantine=True, kernels=self.kernels)
        if batch.prefills.max_query_len <= self.cache.ring.depth:
            return latent_decode(*halves(rows[:, :4]), self.cache, batch, scale=SCALE, kernels=self.kernels)
        outputs = []
        for chunk in rows.float().split(batch.query_offsets.diff().tolist()):
            scores = chunk[:, :4].transpose(0, 1) @ chunk[:, 4].T * SCALE
            weights = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).softmax(-1)
            outputs.append((weights @ chunk[:, 4, :512]).transpose(0, 1))
        return torch.cat(outputs)


def run_steps(kind, kernels, damage):
    """Every token's output, and whether the token sees a broken one."""
    torch.manual_seed(0)
    layer = (LatentLayer if kind == "latent" else DenseLayer)(kind, kernels)
    outputs, exposed = [], []
    for step in STEPS:
        tokens = [(name, position) for name, positions in step.items() for position in positions]
        rows = torch.randn(len(tokens), *layer.row_shape).bfloat16()
        for row, (name, position) in zip(rows, tokens, strict=True):
            if name == "owner" and position in BROKEN_POSITIONS:
                damage(row)
        lengths = [len(positions) for positions in step.values()], [positions.stop for positions in step.values()]
        batch = PagedBatch.from_lengths(*lengths, torch.tensor([PAGES[name] for name in step], device=DEVICE))
        plan_ring(layer.cache.ring, batch, kernels=kernels)
        outputs.append(layer.attend(rows.to(DEVICE), batch).float().cpu())
        exposed += [name == "owner" and position >= BROKEN_POSITIONS[0] for name, position in tokens]
    return torch.cat(outputs), torch.tensor(exposed)


DAMAGES = {
    "all NaN": lambda row: row.fill_(torch.nan),
    "one infinite value": lambda row: row[-2:, 5].fill_(torch.inf),
}
KINDS = ["default", "latent", "native", "captured", "repair", "sparse", "smaller values"]
# The interpreter takes long, so it runs the kernels that the others build on.
CASES = [(kind, "auto") for kind in KINDS] + [(kind, "triton") for kind in KINDS[:2]]
CASES += [pytest.param(kind, "triton", marks=pytest.mark.gpu) for kind in KINDS[2:]]


@pytest.mark.parametrize(("kind", "kernels"), CASES)
def test_a_broken_token_reaches_only_the_queries_that_see_it(kind, kernels):
    expected, exposed = run_steps(kind, kernels, lambda row: None)
    for name, damage in DAMAGES.items():
        outputs, _ = run_steps(kind, kernels, damage)
        assert outputs[~exposed].isfinite().all(), name
        # All-FP4 prefill smooths and scales across a chunk's tokens, so its rounding changes.
        assert_rows_close(outputs[~exposed], expected[~exposed], 0.3 if kind == "native" else 1e-6)
        assert (~outputs[exposed].isfinite()).flatten(1).any(1).all(), name
