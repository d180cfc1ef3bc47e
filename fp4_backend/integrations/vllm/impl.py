"""One attention layer: it owns its smoothing and ring residuals, appends, and attends."""

from typing import Any

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.ops import widen_heads
from fp4_backend.cache.tensors import PagedCache, RingIndex, allocate_residuals
from fp4_backend.common.device import choose_kernels, describe, is_capturing
from fp4_backend.dense.decode.repair.plan import repair_workspace_bytes
from fp4_backend.dense.prefill.ops import prefill_workspace_bytes
from fp4_backend.integrations.vllm import support
from fp4_backend.integrations.vllm.announce import announce_replaced_cache, describe_dense, logger
from fp4_backend.integrations.vllm.builder import LayerKind, PlannedBatch
from fp4_backend.integrations.vllm.names import AttentionImpl, get_current_vllm_config
from fp4_backend.integrations.vllm.per_engine import is_first
from fp4_backend.integrations.vllm.scales.layer import LayerSmoothing
from fp4_backend.integrations.vllm.scales.rope import find_rope
from fp4_backend.native.ops import check_support, native_workspace_bytes
from fp4_backend.native.plan import Recipe
from fp4_backend.options import BACKEND_NAME
from fp4_backend.paged import append_to_slots, paged_attention
from fp4_backend.sparse.counters import PageTally
from fp4_backend.sparse.ops import sparse_attention, sparse_workspace_bytes
from fp4_backend.sparse.sparsity import Sparsity
from fp4_backend.warm_up import warm_up


class Fp4StreamImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **other_features: Any,
    ) -> None:
        if attn_type != "decoder":
            raise ValueError(support.refusal(f"{attn_type} attention"))
        if requested := [name for name, setting in other_features.items() if setting is not None]:
            raise ValueError(support.refusal(f"the attention feature {requested[0]}"))
        config = self.config = get_current_vllm_config()

        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.window, self.soft_cap = float(scale), sliding_window, logits_soft_cap or None
        self.stored_size = formats.stored_head_size(head_size)
        self.padding = self.stored_size - head_size
        self.kind = LayerKind(
            num_heads, self.num_kv_heads, self.stored_size, sliding_window, kv_sharing_target_layer_name is None
        )
        self.sinks, self.kv_cache_dtype = sinks, kv_cache_dtype
        self.options = support.engine_options(config)
        # A window reads few pages as it is. Its pages have room for summaries all the same, so that all are one size.
        self.has_summary_room = self.options.sparse_share != "off"
        self.sparsity = Sparsity.from_options(self.options) if sliding_window is None else None
        support.refuse(support.head_refusals(self.options, num_heads // self.num_kv_heads, alibi_slopes is not None))
        self.summary_channels: torch.Tensor | None = None
        self.tally: PageTally | None = None  # an evaluation may set one
        self.max_requests = config.scheduler_config.max_num_seqs
        self.device = torch.device(config.device_config.device)
        self.choice = choose_kernels(describe(self.device), self.options.kernels)
        self.slopes: torch.Tensor | None = None
        if alibi_slopes is not None:
            self.slopes = torch.tensor(alibi_slopes, dtype=torch.float32, device=self.device)
        self.native = Recipe.from_options(self.options)
        if self.native is not None:
            remedy = "use the default preset, or set native_prefill to false"
            check_support(self.stored_size, describe(self.device), remedy)
            if self.device.type != "cpu" and not describe(self.device).multiplies_fp4:
                logger.warning_once(
                    "%s emulates all-FP4 prefill on this GPU, which is slow; it needs Blackwell.", BACKEND_NAME
                )

        step_tokens, longest = config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len
        self.most_cached = min(longest, (sliding_window or longest) + step_tokens)
        self.step_tokens, self.most_tiles = step_tokens, -(-longest // formats.TILE_TOKENS)

        self.layers = config.compilation_config.static_forward_context
        target = self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.shares_with: Fp4StreamImpl | None = None if target is None else self.layers[target].impl
        self.smoothing: LayerSmoothing = (
            self.shares_with.smoothing
            if self.shares_with
            else LayerSmoothing(self.options, self.num_kv_heads, head_size, self.stored_size, self.device)
        )
        self.is_set_up = False
        self.residuals: torch.Tensor | None = None
        # Both are set by the builder, which knows the layers that share a page table.
        self.ring: RingIndex | None = None
        self.ring_group: frozenset[str] = frozenset()
        self.description = describe_dense(head_size, self.options, describe(self.device))
        announce_replaced_cache(kv_cache_dtype)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Runs before vLLM profiles memory, so the ring is counted. It runs again when weights are reloaded."""
        from fp4_backend.integrations.vllm.backend import with_pages

        if self.is_set_up:
            return
        self.is_set_up = True
        name, layer = next(entry for entry in self.layers.items() if getattr(entry[1], "impl", None) is self)
        pages = self.has_summary_room, self.options.stored_planes, _unit_head_size(self.config)
        layer.attn_backend = with_pages(layer.attn_backend, *pages)
        if self.shares_with is None:
            self.smoothing.rope = find_rope(layer, self.config.model_config.hf_text_config, self.head_size)
            if self.options.calibration_file:
                self.smoothing.calibrate(self.config, self.options.calibration_file, name)
        if self.sparsity is not None:
            if not self.smoothing.rope.speeds.any():
                raise ValueError(support.sparse_refusal("models without rotary position embeddings"))
            self.summary_channels = self.smoothing.rope.slow_channels(self.padding).to(self.device)
        if self.device.type != "cpu":
            self._warm_up(act_dtype)
        if self.shares_with is None:
            self.residuals = allocate_residuals(
                self.max_requests, self.options.ring_tokens, self.num_kv_heads, self.stored_size, self.device
            )

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        # The cache is empty while vLLM profiles. Padded heads are appended in `forward`, which pads them once.
        if kv_cache.numel() and not self.padding:
            self._append(key, value, self.paged_cache(kv_cache), slot_mapping)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: PlannedBatch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError(support.refusal("fused output quantisation", "turn off the fuse_attn_quant pass"))
        # A sharing layer's own keys are not the ones in the cache.
        chunk = None if self.shares_with or key is None or value is None else (key, value)
        out = output
        if self.smoothing.sequence_tokens:
            keys, values = chunk or (None, None)
            self.smoothing.observe(queries=query, keys=keys, values=values)
        if self.padding:
            query, chunk = widen_heads(query, chunk, kernels=self.options.kernels)
            out = query.new_empty(query.shape)
        if attn_metadata is None:
            if not is_capturing(query.device):  # vLLM may be profiling, and sees only what is allocated meanwhile
                query.new_empty(self.workspace_bytes(), dtype=torch.uint8)
            return output.zero_()
        cache = self.paged_cache(kv_cache)
        if self.padding and chunk:
            self._append(*chunk, cache, attn_metadata.slots)
        self._attend(query, chunk, cache, attn_metadata, out)
        return output.copy_(out[..., : self.head_size]) if self.padding else output

    def _append(self, key: torch.Tensor, value: torch.Tensor, cache: PagedCache, slots: torch.Tensor) -> None:
        append_to_slots(key, value, cache, slots[: key.shape[0]], quarantine=True, kernels=self.options.kernels)

    def _attend(
        self,
        query: torch.Tensor,
        chunk: tuple[torch.Tensor, torch.Tensor] | None,
        cache: PagedCache,
        batch: PlannedBatch,
        out: torch.Tensor,
    ) -> None:
        key, value = chunk or (None, None)
        layer: dict[str, Any] = {"key": key, "value": value, "out": out}
        layer |= {"scale": self.scale, "soft_cap": self.soft_cap, "sinks": self.sinks}
        # A looped model calls a layer again with queries alone. That call plans for itself, and reads every page.
        as_planned = self.kind.exact_chunks == (chunk is not None)
        if self.sparsity is not None and as_planned:
            sparse_attention(query, cache, batch.sparse_plans[self.kind], **layer)
            return
        paged_attention(
            query,
            cache,
            batch,
            **layer,
            window=self.window,
            alibi_slopes=self.slopes,
            plan=batch.plans.get(self.kind),
            # A graph's replays have other lengths.
            prefill_plan=batch.prefill_plans.get(self.kind) if as_planned and not is_capturing(query.device) else None,
            repair=None if self.options.repair_share == "off" else self.options.repair_share,
            kernels=self.options.kernels,
        )

    def workspace_bytes(self) -> int:
        """Each kind of work frees its workspace before the next starts."""
        if self.choice.prefill == "reference":
            return 0
        needs = [prefill_workspace_bytes(self.stored_size, self.most_cached, self.device, kernels=self.options.kernels)]
        heads = self.num_heads, self.num_kv_heads
        if self.sparsity is not None:
            needs.append(sparse_workspace_bytes())
        if self.options.stored_planes:
            needs.append(repair_workspace_bytes(*heads, self.most_tiles, self.max_requests))
        if self.native is not None:
            step = self.step_tokens, self.max_requests, self.most_cached
            needs.append(native_workspace_bytes(*heads, self.stored_size, self.native, *step, describe(self.device)))
        return max(needs)

    def paged_cache(self, kv_cache: torch.Tensor) -> PagedCache:
        """vLLM's [blocks, heads, tokens, bytes a token], seen as pages."""
        owner = self.shares_with or self
        if owner.residuals is None or owner.ring is None:
            raise RuntimeError(f"{BACKEND_NAME} was handed a cache before vLLM had set the layer up")
        pages, planes = kv_cache.view(*kv_cache.shape[:2], -1), self.options.stored_planes
        summaries, channels, size = None, owner.summary_channels, formats.page_bytes(self.stored_size, planes)
        if channels is not None:
            summaries = pages[..., size : size + formats.summary_bytes(self.stored_size)]
        if pages.shape[2] > size:
            pages = pages[..., :size]
        recipe = self.smoothing.key_scales, self.options.refit_keys, summaries, channels, planes
        return PagedCache(pages, owner.residuals, owner.ring, self.stored_size, *recipe, self.smoothing.value_scales)

    def _warm_up(self, dtype: torch.dtype) -> None:
        """Layers that agree on what their kernels are compiled for do it once."""
        sinks = None if self.sinks is None else self.sinks.dtype
        traits = self.kind._replace(window=None), dtype, self.soft_cap, sinks, self.slopes is None, self.sparsity
        if is_first(self.config, traits):
            warm_up(
                self.num_heads,
                self.num_kv_heads,
                self.stored_size,
                dtype,
                RingIndex.allocate(self.max_requests, ring_tokens=self.options.ring_tokens, device=self.device),
                exact_chunks=self.shares_with is None,
                soft_cap=self.soft_cap,
                sinks=self.sinks,
                alibi_slopes=self.slopes,
                kernels=self.options.kernels,
                smoothing=self.smoothing.key_scales,
                value_smoothing=self.smoothing.value_scales,
                refit_keys=self.options.refit_keys,
                summary_channels=self.summary_channels,
                residual_planes=self.options.stored_planes,
                native=self.native,
            )


def _unit_head_size(config: Any) -> int | None:
    """A hybrid's pages must divide each other, or vLLM pads all to their least common multiple.

    Ours are not in proportion to the head size, so beside a draft model's smaller or larger heads they are made so.
    """
    drafting = config.speculative_config
    if drafting is None or drafting.draft_model_config is None or not drafting.target_model_config.is_hybrid:
        return None
    sizes = [model.get_head_size() for model in (drafting.target_model_config, drafting.draft_model_config)]
    return formats.stored_head_size(min(sizes))
