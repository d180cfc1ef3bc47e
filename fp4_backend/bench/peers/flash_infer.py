"""FlashInfer as a peer: XQA with an FP8 cache, its tensor-core decode with an NVFP4 cache, and its prefills."""

from itertools import accumulate

import torch

from fp4_backend.bench.harness.race import Call, Entry, UnsupportedError
from fp4_backend.bench.harness.timing import copies_to_overflow_l2
from fp4_backend.bench.peers import fp8
from fp4_backend.bench.workload import Workload
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names

_WORKSPACE_BYTES = 394 << 20  # vLLM's default
_LAYOUT = "NHD"
_WRITE_TOKENS = 1 << 16

_Pair = tuple[torch.Tensor, torch.Tensor]  # of keys and of values


def enter_xqa(work: Workload) -> Entry:
    batch, attention, device = work.batch, work.attention, work.query.device
    _require_gpu("XQA", majors=(9, 12))
    _require_one_size("XQA", work)
    if attention.soft_cap:
        raise UnsupportedError("XQA has no soft cap")
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    workspace, out = _workspace(device), work.out
    sinks = None if work.sinks is None else work.sinks.float()
    mask = causal_bits(batch.num_requests, attention.queries, device) if attention.queries > 1 else None

    def attend(cache: torch.Tensor) -> torch.Tensor:
        return xqa_batch_decode_with_kv_cache(
            query=work.query,
            kv_cache=work.heads.keys_and_values(cache),
            workspace_buffer=workspace,
            block_tables=batch.page_table,
            seq_lens=batch.kv_lens,
            max_seq_len=batch.max_kv_len,
            bmm1_scale=work.heads.size**-0.5,
            bmm2_scale=1.0,
            window_left=attention.window_left,
            out=out,
            sinks=sinks,
            kv_layout=_LAYOUT,
            q_len_per_req=attention.queries,
            mask=mask,
        )

    bytes_read = work.rows_read * 2 * work.heads.size
    caches = [work.pages.to(torch.float8_e4m3fn) for _ in range(copies_to_overflow_l2(bytes_read))]
    return Entry({"default": attend}, caches, bytes_read)


def causal_bits(requests: int, queries: int, device: torch.device) -> torch.Tensor:
    """XQA's mask: bit j of row i lets query i see the step's token j. A row is 32 bits, in halves."""
    rows = torch.tensor([[(2 << query) - 1] for query in range(queries)], dtype=torch.int32, device=device)
    return rows.repeat(requests, 1, 1).view(torch.uint16)


def enter_nvfp4(work: Workload) -> Entry:
    _require_gpu("this NVFP4 kernel", majors=(8, 9))
    _require_one_size("this NVFP4 kernel", work)
    if work.heads.size == 64 or work.attention.sinks:
        raise UnsupportedError("vLLM refuses an NVFP4 cache at head size 64, and with sinks")
    from flashinfer import nvfp4_quantize_append_paged_kv_cache_with_slot_mapping as write

    heads, device, num_pages = work.heads, work.query.device, len(work.pages)
    row_bytes = names.nvfp4_kv_cache_full_dim(heads.size)
    pages = torch.zeros(num_pages, 2, PAGE_TOKENS, heads.kv, row_bytes, dtype=torch.uint8, device=device)
    unit = torch.ones((), device=device)
    for slots in torch.arange(num_pages * PAGE_TOKENS, device=device).split(_WRITE_TOKENS):
        write(*work.rows_at(slots), slots, *_codes_and_scales(pages), unit, unit, kv_layout=_LAYOUT)

    workspace, bytes_read = _workspace(device), work.rows_read * 2 * row_bytes
    settings = {
        "planned for any lengths": _plan_nvfp4(work, workspace, for_graphs=True),
        "planned for these lengths": _plan_nvfp4(work, workspace, for_graphs=False),
    }
    caches = [_codes_and_scales(pages.clone()) for _ in range(copies_to_overflow_l2(bytes_read))]
    return Entry(settings, caches, bytes_read)


def _plan_nvfp4(work: Workload, workspace: torch.Tensor, *, for_graphs: bool) -> Call:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    heads, attention, device = work.heads, work.attention, work.query.device
    starts, pages, last_page_tokens = _page_lists(work)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(
        workspace,
        _LAYOUT,
        use_cuda_graph=for_graphs,
        use_tensor_cores=True,
        paged_kv_indptr_buffer=starts.to(device),
        paged_kv_indices_buffer=pages.clone(),
        paged_kv_last_page_len_buffer=last_page_tokens.to(device),
    )
    wrapper.plan(
        indptr=starts,
        indices=pages,
        last_page_len=last_page_tokens,
        num_qo_heads=heads.query,
        num_kv_heads=heads.kv,
        head_dim=heads.size,
        page_size=PAGE_TOKENS,
        window_left=attention.window_left,
        logits_soft_cap=attention.soft_cap,
        q_data_type=work.query.dtype,
        kv_data_type=torch.uint8,
        o_data_type=work.query.dtype,
        sm_scale=heads.size**-0.5,
        non_blocking=False,
        q_len_per_req=attention.queries,
    )
    return lambda cache: wrapper.run(work.query, cache[0], out=work.out, kv_cache_sf=cache[1])


def enter_prefill(work: Workload) -> Entry:
    bytes_read = work.rows_read * 2 * work.heads.size * work.pages.itemsize
    calls = _plan_prefill(work, work.query)
    caches = [work.pages.clone() if copy else work.pages for copy in range(work.prefill_copies(bytes_read))]
    return Entry(calls, caches, bytes_read)


def enter_fp8_prefill(work: Workload) -> Entry:
    if torch.cuda.get_device_capability()[0] != 9:
        raise UnsupportedError("FlashInfer's paged prefill multiplies in FP8 on Hopper only")
    query = work.query.to(fp8.FP8)
    return fp8.quantizing(work, query, _plan_prefill(work, query))


def _plan_prefill(work: Workload, query: torch.Tensor) -> dict[str, Call]:
    heads, attention = work.heads, work.attention
    if attention.sinks:
        raise UnsupportedError("FlashInfer's paged prefill has no sinks")
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    backend = "fa3" if torch.cuda.get_device_capability()[0] == 9 else "fa2"
    wrapper = BatchPrefillWithPagedKVCacheWrapper(_workspace(work.query.device), _LAYOUT, backend=backend)
    wrapper.plan(
        work.batch.query_offsets,
        *_page_lists(work),
        num_qo_heads=heads.query,
        num_kv_heads=heads.kv,
        head_dim_qk=heads.size,
        page_size=PAGE_TOKENS,
        causal=True,
        window_left=attention.window_left,
        logits_soft_cap=attention.soft_cap,
        q_data_type=query.dtype,
        o_data_type=work.query.dtype,
        sm_scale=heads.size**-0.5,
        non_blocking=False,
    )
    return {backend: lambda cache: wrapper.run(query, heads.keys_and_values(cache), out=work.out)}


def _page_lists(work: Workload) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Where each request's pages start in one list, that list, and the tokens in each request's last page."""
    counts = [-(-length // PAGE_TOKENS) for length in work.lengths]
    starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
    pages = torch.cat([row[:count] for row, count in zip(work.batch.page_table, counts, strict=True)])
    last_page_tokens = torch.tensor([(length - 1) % PAGE_TOKENS + 1 for length in work.lengths], dtype=torch.int32)
    return starts, pages, last_page_tokens


def _codes_and_scales(pages: torch.Tensor) -> tuple[_Pair, _Pair]:
    key_codes, key_scales = names.nvfp4_split_data_scale(pages[:, 0])
    value_codes, value_scales = names.nvfp4_split_data_scale(pages[:, 1])
    return (key_codes, value_codes), (key_scales, value_scales)


def _workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)  # XQA's counters must start at 0


def _require_gpu(kernel: str, majors: tuple[int, ...]) -> None:
    major, minor = torch.cuda.get_device_capability()
    if major not in majors:
        raise UnsupportedError(f"vLLM does not decode with {kernel} on sm_{major}{minor}")


def _require_one_size(kernel: str, work: Workload) -> None:
    if work.heads.value_size != work.heads.size:
        raise UnsupportedError(f"{kernel} takes keys and values of one size")
