"""Planning a step's decodes."""

from fp4_backend.cache.checks import check_heads
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.checks import check_batch
from fp4_backend.common.device import DeviceInfo, choose_kernels, device_for
from fp4_backend.common.scoring import window_reach
from fp4_backend.dense.decode.plan import DecodePlan, DecodeShape, TaskList, decode_settings
from fp4_backend.options import Kernels


def plan_decode(
    batch: PagedBatch,
    heads: int,
    kv_heads: int,
    head_size: int,
    *,
    window: int | None = None,
    tasks: TaskList | None = None,
    kernels: Kernels = "auto",
) -> DecodePlan | None:
    """Balance a step's decodes over the GPU, once for all layers of this shape. None where no kernel needs it.

    Call it when the batch's tensors are final. Give `tasks` to plan outside a CUDA graph that attends.
    """
    device = batch.kv_lens.device
    gpu = device_for(device, kernels)
    check_batch(batch, device)
    check_heads(heads, kv_heads, head_size)
    reach, requests = window_reach(window), len(batch.short.requests)
    if tasks is not None and (tasks.max_requests < requests or tasks.splits.device != device):
        raise ValueError(f"tasks must be allocated for at least {requests} requests on {device}")
    if not requests or choose_kernels(gpu, kernels).decode != "gluon":
        return None
    from fp4_backend.dense.decode import plan_kernel

    tasks = tasks or TaskList.allocate(requests, device=device)
    plan = DecodePlan(decode_shape(batch, heads, kv_heads, head_size, gpu), tasks)
    plan_kernel.plan_decode(plan, batch, reach)
    return plan


def decode_shape(batch: PagedBatch, heads: int, kv_heads: int, head_size: int, gpu: DeviceInfo) -> DecodeShape:
    short, group = batch.short, heads // kv_heads
    settings = decode_settings(gpu, head_size, short.max_query_len * group)
    return DecodeShape(len(short.requests), short.max_query_len, kv_heads, group, settings)
