"""SGLang's KV pools, holding our pages. Its allocators and radix cache only count slots, and stay as they are."""

from typing import Any, NoReturn

import torch

from fp4_backend.cache.formats import PageFormat
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.settings import given_options
from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.mla.formats import LatentFormat


class _Pages:
    kv_buffer: list[torch.Tensor]  # a layer's pages. SGLang gives the first to no request

    def _create_buffers(self: Any) -> None:
        self.dtype = self.store_dtype = torch.uint8  # a model's RoPE kernel writes into a pool that says BF16
        shape = self.size // PAGE_TOKENS + 1, *self.page_shape()
        with self.memory_saver_adapter.region(names.GPU_MEMORY_TYPE_KV_CACHE):
            self.kv_buffer = [torch.zeros(shape, dtype=self.dtype, device=self.device) for _ in range(self.layer_num)]

    def get_kv_size_bytes(self) -> int:
        return sum(pages.nbytes for pages in self.kv_buffer)

    def _init_kv_copy_and_warmup(self) -> None:
        """Only trees of drafts copy tokens."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(refusal("code that reads or writes SGLang's cache itself"))

    get_key_buffer = get_value_buffer = get_mla_kv_buffer = set_kv_buffer = set_mla_kv_buffer = _refuse
    move_kv_cache = get_cpu_copy = load_cpu_copy = _refuse


class DensePool(_Pages, names.MHATokenToKVPool):
    def page_shape(self) -> tuple[int, ...]:
        pages = PageFormat.for_heads(self.head_dim, given_options(), self.v_head_dim)
        return self.head_num, pages.page_bytes + pages.summary_bytes


class LatentPool(_Pages, names.MLATokenToKVPool):
    def page_shape(self) -> tuple[int, ...]:
        return (LatentFormat(self.kv_lora_rank).page_bytes,)


POOLS = {"mha": DensePool, "mla": LatentPool}


def pages_of(pool: Any, layer_id: int) -> tuple[torch.Tensor, bool]:
    """A layer's pages, and whether they lie in the smaller pool that SGLang keeps for some models' windows."""
    if not isinstance(pool, names.SWAKVPool):
        part, index, is_window = pool, layer_id - pool.start_layer, False
    else:
        index, is_window = pool.layers_mapping[layer_id]
        part = pool.swa_kv_pool if is_window else pool.full_kv_pool
    if not isinstance(part, _Pages):
        raise ValueError(refusal(f"models that keep their cache in a {type(part).__name__}"))
    return part.kv_buffer[index], is_window
