"""cuDNN's FP8 attention as a peer, on fresh prompts of one length. It writes no cache, and vLLM has no such backend."""

from typing import Any

import torch

from fp4_backend.bench.harness.race import Entry, UnsupportedError
from fp4_backend.bench.peers.fp8 import FP8, cast
from fp4_backend.bench.workload import Attention, Workload

_WEIGHT_SCALE = 256.0  # into E4M3's range


def enter_prefill(work: Workload) -> Entry:
    """The casts of the queries, keys and values count, and so does that of the output, which Hopper writes in FP8."""
    if work.has_prefix or len(set(work.lengths)) > 1 or work.attention != Attention():
        raise UnsupportedError("cuDNN is given only fresh prompts of one length, with no window, sinks or soft cap")
    import cudnn

    device, types, handle = work.query.device, cudnn.data_type, cudnn.create_handle()
    given = work.query, *work.rows_at(work.batch.slots)
    *inputs, out = (torch.empty_like(rows, dtype=FP8) for rows in (*given, work.query))
    graph = cudnn.pygraph(
        io_data_type=types.FP8_E4M3, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=handle
    )
    bound: dict[Any, torch.Tensor] = {}

    def by_head(rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(0, (len(work.lengths), -1)).transpose(1, 2)

    def number(value: float) -> torch.Tensor:
        return torch.full((1, 1, 1, 1), value, device=device)

    def as_input(tensor: torch.Tensor, kind: Any) -> Any:
        node = graph.tensor(dim=list(tensor.shape), stride=list(tensor.stride()), data_type=kind)
        bound[node] = tensor
        return node

    def as_output(node: Any, tensor: torch.Tensor, kind: Any) -> None:
        node.set_output(True).set_dim(list(tensor.shape)).set_stride(list(tensor.stride())).set_data_type(kind)
        bound[node] = tensor

    scales = 1.0, 1.0, 1.0, 1 / _WEIGHT_SCALE, _WEIGHT_SCALE, 1.0
    output, _, *maxima = graph.sdpa_fp8(
        *(as_input(by_head(rows), types.FP8_E4M3) for rows in inputs),
        *(as_input(number(scale), types.FLOAT) for scale in scales),
        attn_scale=work.heads.size**-0.5,
        use_causal_mask=True,
        generate_stats=False,
    )
    as_output(output, by_head(out), types.FP8_E4M3)
    for maximum in maxima:
        as_output(maximum, number(0.0), types.FLOAT)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device=device)
    unit = torch.ones((), device=device)

    def attend(_: None) -> torch.Tensor:
        for rows, target in zip(given, inputs, strict=True):
            cast(rows, target, unit)
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(bound, workspace, handle=handle)
        return work.out.copy_(out)

    return Entry({"default": attend}, [None], work.rows_read * 2 * work.heads.size)
