"""Giving each request the kernel that suits its rows, and planning each kernel's share of a step.

A KV head's rows are a request's queries times the heads of the group. The decode kernel takes a few, the wide kernel up
to hundreds, and beyond that it pays to unpack the prefix once for the prefill kernel.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fp4_backend.cache.checks import check_heads
from fp4_backend.cache.formats import KEY_SIZES
from fp4_backend.common.batch import HostLengths, PagedBatch, split_batch
from fp4_backend.common.checks import check_batch
from fp4_backend.common.device import DeviceInfo, KernelChoice, choose_kernels, device_for, is_capturing, upload
from fp4_backend.common.scoring import window_reach
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense.decode.plan import DecodePlan, DecodeSettings, DecodeShape, TaskList, decode_settings
from fp4_backend.dense.prefill.ops import make_plan
from fp4_backend.dense.prefill.plan import PrefillPlan, PrefillShape, prefill_settings, with_bits
from fp4_backend.dense.wide.plan import block_queries, most_blocks, plan_wide, wide_settings
from fp4_backend.options import MAX_SHORT_QUERIES, Kernels, PrefillBits, check_choice


@dataclass(frozen=True)
class ChunkPlans:
    """A step's prefills. Each kernel's plan takes the other's requests for padding."""

    shape: PrefillShape
    wide: DecodePlan | None
    prefill: PrefillPlan | None = None
    planned: HostLengths | None = None  # None where any lengths will do
    is_wide: np.ndarray | None = None  # of each of the batch's requests

    @property
    def bits(self) -> PrefillBits:
        return self.prefill.shape.settings.bits if self.prefill else 16

    def serves(self, shape: PrefillShape, lengths: HostLengths | None, device: torch.device) -> bool:
        """As far as the host can tell."""
        lists = [plan.splits for plan in (self.wide and self.wide.tasks, self.prefill) if plan]
        if shape != self.shape or any(each.device != device for each in lists):
            return False
        if lengths is None or self.planned is None or self.is_wide is None:
            return True
        same_queries = np.array_equal(lengths.query_lens, self.planned.query_lens)
        return same_queries and (self.prefill is None or self.prefill.covers(without(lengths, self.is_wide)))


def plan_decode(
    batch: PagedBatch,
    heads: int,
    kv_heads: int,
    head_size: int,
    *,
    window: int | None = None,
    tasks: TaskList | None = None,
    repairs: bool = False,
    kernels: Kernels = "auto",
) -> DecodePlan | None:
    """Balance a step's decodes over the GPU, once for all layers of this shape. None where no kernel needs it.

    Call it when the batch's tensors are final. Give `tasks` to plan outside a CUDA graph that attends. `repairs` says
    that the cache has residual planes.
    """
    gpu, choice = _check(batch, heads, kv_heads, head_size, kernels)
    device, reach, requests = batch.kv_lens.device, window_reach(window), len(batch.short.requests)
    if tasks is not None and (tasks.max_requests < requests or tasks.splits.device != device):
        raise ValueError(f"tasks must be allocated for at least {requests} requests on {device}")
    if not requests or choice.decode == "reference":
        return None
    return plan_short(decode_shape(batch, heads, kv_heads, head_size, gpu, choice, repairs), batch, reach, tasks)


def plan_prefill(
    batch: PagedBatch,
    heads: int,
    kv_heads: int,
    head_size: int,
    *,
    window: int | None = None,
    exact_chunks: bool = True,
    balance: bool = True,
    bits: PrefillBits = 16,
    kernels: Kernels = "auto",
) -> ChunkPlans | None:
    """Balance a step's prefills over the GPU, once for all layers of this shape. None where no kernel needs it.

    The plan serves any batch with the same numbers of queries and no longer `kv_lens`. `exact_chunks`
    says whether attention will be given `key` and `value`. Without `balance`, each task of the prefill
    kernel gets a program of its own, as in a plain grid. With 8 `bits`, distant keys take the 8-bit tensor
    cores where the option `prefill_bits` would give them those; the chunks must then be appended before attention.
    """
    check_choice("prefill_bits", bits)
    gpu, choice = _check(batch, heads, kv_heads, head_size, kernels)
    reach, span = window_reach(window), split_batch(batch)[1]
    if not span.tokens or choice.prefill == "reference":
        return None
    if span.max_query_len > MAX_SHORT_QUERIES:
        if batch.host_lengths is None:
            raise ValueError("plan_prefill needs the lengths on the host; pass host_kv_lens to PagedBatch.from_offsets")
        if is_capturing(batch.kv_lens.device):
            raise ValueError("plan_prefill cannot be captured in a CUDA graph; call it before, and keep the plan")
    settings = prefill_settings(gpu, head_size, choice.tuned_prefill, reach)
    shape = PrefillShape(span, kv_heads, heads // kv_heads, head_size, reach, exact_chunks, settings)
    if span.max_query_len <= MAX_SHORT_QUERIES:
        return plan_all_wide(shape, batch, chunk_settings(shape, gpu, choice))
    return plan_chunks(shape, batch, chunk_settings(shape, gpu, choice), balance, with_bits(shape, gpu, bits))


def decode_shape(
    batch: PagedBatch, heads: int, kv_heads: int, head_size: int, gpu: DeviceInfo, choice: KernelChoice, repairs: bool
) -> DecodeShape:
    short, group = batch.short, heads // kv_heads
    settings = short_settings(gpu, head_size, short.max_query_len * group, choice, repairs)
    return DecodeShape(len(short.requests), short.max_query_len, kv_heads, group, settings)


def short_settings(gpu: DeviceInfo, head_size: int, rows: int, choice: KernelChoice, repairs: bool) -> DecodeSettings:
    """Only the decode kernel weighs tiles for a repair, so it then takes any number of rows."""
    settings, tuned = decode_settings(gpu, head_size, rows), choice.decode == "gluon"
    if not tuned or settings is None or (rows > settings.rows and not repairs):
        return wide_settings(gpu, head_size, rows, tuned)
    return settings


def plan_short(
    shape: DecodeShape, batch: PagedBatch, window: int, tasks: TaskList | None, requests: int | None = None
) -> DecodePlan:
    """Only so many leading `requests` get tasks. Those after them must stay padding."""
    from fp4_backend.dense.decode import plan_kernel

    if shape.settings.wide:
        return plan_wide(shape, batch, range(requests or shape.requests), window, False, tasks=tasks)
    plan = DecodePlan(shape, tasks or TaskList.for_shape(shape, batch.kv_lens.device))
    plan_kernel.plan_decode(plan, batch, window, requests)
    return plan


def chunk_settings(shape: PrefillShape, gpu: DeviceInfo, choice: KernelChoice) -> DecodeSettings:
    return wide_settings(gpu, shape.head_size, shape.span.max_query_len * shape.group, choice.decode == "gluon")


def chunk_blocks(shape: PrefillShape, settings: DecodeSettings, blocks: int | None = None) -> DecodeShape:
    """By default, as many as the span could have."""
    queries, span = block_queries(settings, shape.group), shape.span
    blocks = blocks or len(span.tokens) // queries + len(span.requests)
    return DecodeShape(blocks, queries, shape.kv_heads, shape.group, settings)


def choose_wide(shape: PrefillShape, settings: DecodeSettings, lengths: HostLengths) -> tuple[np.ndarray, int]:
    """Which of the batch's requests take the wide kernel, and their blocks."""
    (query_lens, kv_lens), table = lengths, tuning_table()["wide"]
    seen = np.minimum(kv_lens - query_lens, shape.window)
    is_short = query_lens * shape.group <= table["most_unpackings"] * settings.rows
    pays = is_short & (seen >= table["least_prefix"] * query_lens)
    is_wide = (pays | (query_lens <= MAX_SHORT_QUERIES)) & (query_lens > 0)
    is_wide[: shape.span.requests.start] = False
    if not is_wide.any():
        return is_wide, 0
    blocks = -(-query_lens // block_queries(settings, shape.group)) * is_wide
    is_wide &= blocks.cumsum() <= most_blocks(settings, shape.kv_heads, shape.group, shape.head_size)
    return is_wide, int(blocks.dot(is_wide))


def without(lengths: HostLengths, requests: np.ndarray) -> HostLengths:
    return HostLengths(*(np.where(requests, 0, each) for each in lengths))


def plan_all_wide(
    shape: PrefillShape, batch: PagedBatch, settings: DecodeSettings, chosen: torch.Tensor | None = None
) -> ChunkPlans:
    """It needs no lengths on the host, and a CUDA graph can capture it."""
    blocks = chunk_blocks(shape, settings)
    return ChunkPlans(shape, plan_wide(blocks, batch, shape.span.requests, shape.window, shape.exact_chunks, chosen))


def plan_chunks(
    shape: PrefillShape, batch: PagedBatch, settings: DecodeSettings, balance: bool, wanted: PrefillShape
) -> ChunkPlans:
    """`wanted` is the same shape, or its form in 8 bits."""
    lengths, requests, device = batch.host_lengths, shape.span.requests, batch.kv_lens.device
    assert lengths is not None
    (is_wide, blocks), wide, rest = choose_wide(shape, settings, lengths), None, lengths
    if blocks:
        chosen, rest = upload(is_wide[requests.start :], device), without(lengths, is_wide)
        wide = plan_wide(
            chunk_blocks(shape, settings, blocks), batch, requests, shape.window, shape.exact_chunks, chosen
        )
    prefill = None
    if rest.query_lens[requests.start :].any():
        least_keys = wanted.settings.eight_bit_keys
        pays = least_keys is not None and rest.kv_lens[requests.start :].max() >= least_keys
        prefill = make_plan(wanted if pays else shape, rest, device, balance)  # the 16-bit kernel starts a task sooner
    return ChunkPlans(shape, wide, prefill, lengths, is_wide)


def _check(
    batch: PagedBatch, heads: int, kv_heads: int, head_size: int, kernels: Kernels
) -> tuple[DeviceInfo, KernelChoice]:
    gpu = device_for(batch.kv_lens.device, kernels)
    check_batch(batch, batch.kv_lens.device)
    check_heads(heads, kv_heads, head_size, KEY_SIZES)
    return gpu, choose_kernels(gpu, kernels)
