"""Sparse attention on a Step, and its comparison with the reference."""

from unittest import mock

import torch

from fp4_backend import plan_sparse, sparse_attention
from fp4_backend.sparse import reference
from fp4_backend.sparse.kernels import prefill, selection
from tests.steps import DEVICE, assert_rows_close, moved


def attend_sparsely(step, sparsity, kernels="auto", device="cpu", exact=True, **scoring):
    """The output and the log-sum-exp. The defaults give the reference's."""
    arguments = {"key": step.key, "value": step.value, **scoring} if exact else scoring
    query, cache, batch = (moved(x, device) for x in (step.query, step.cache, step.batch))
    out, lse = torch.full_like(query, torch.nan), torch.full(query.shape[:2], torch.nan, device=device)
    layer = query.shape[1], cache.kv_heads, cache.head_size
    plan = plan_sparse(batch, *layer, sparsity, exact_chunks=exact, kernels=kernels)
    sparse_attention(query, cache, plan, out=out, lse=lse, **{name: moved(x, device) for name, x in arguments.items()})
    return out.cpu().float(), lse.cpu()


def check_sparse(step, sparsity, kernels, **options):
    """Rounding may move a page by a rank, so the reference judges the kernels' selection and then attends to them.

    Returns how many tiles left out a page.
    """
    (out, lse), selections = _attend_and_record(step, sparsity, kernels, options)
    tiles = len(selections)

    def judged(ranks, count):
        selected = selections.pop(0)
        assert selected.shape[1] == count
        assert (selected.diff() > 0).all()
        assert (ranks.gather(1, selected - 1).amin(1) + 1 >= ranks.scatter(1, selected - 1, -1).amax(1)).all()
        return selected

    with mock.patch.object(reference, "select_pages", judged):
        expected, expected_lse = attend_sparsely(step, sparsity, **options)
    assert not selections
    assert_rows_close(out, expected, 2e-2 if step.query.dtype == torch.bfloat16 else 6e-3)
    torch.testing.assert_close(lse, expected_lse, atol=1e-2, rtol=1e-3)
    return tiles


def _attend_and_record(step, sparsity, kernels, options):
    batch, selections = step.batch, []
    queries = batch.query_offsets.diff()
    old, counts = sparsity.budget((batch.kv_lens - queries).numpy())
    select_for_decodes, select_for_slice = selection.select_for_decodes, selection.select_for_slice

    def for_decodes(*arguments):
        tables = select_for_decodes(*arguments)
        for request, table in enumerate(tables.cpu()):
            if queries[request] and counts[request] < old[request]:
                pages = table[:, 1 : 1 + counts[request], None] == batch.page_table[request]
                selections.append(pages.int().argmax(-1))
        return tables

    def for_slice(params, plan, query_slice):
        selected = select_for_slice(params, plan, query_slice)
        for request, pages in zip(query_slice.tiles[:, 0].tolist(), selected.cpu().long(), strict=True):
            assert (pages[:, counts[request] :] == -1).all()
            if counts[request] < old[request]:
                selections.append(pages[:, : counts[request]])
        return selected

    with (
        mock.patch.object(selection, "select_for_decodes", for_decodes),
        mock.patch.object(prefill, "select_for_slice", for_slice),
    ):
        return attend_sparsely(step, sparsity, kernels, DEVICE, **options), selections
