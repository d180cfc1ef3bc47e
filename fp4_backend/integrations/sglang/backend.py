"""The attention backend that SGLang calls."""

from typing import Any

import torch

from fp4_backend.common.background import await_kernels
from fp4_backend.common.batch import PlannedBatch
from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.model import layers_of
from fp4_backend.integrations.sglang.steps import read_requests
from fp4_backend.integrations.shared.refusals import refusal


class Fp4Backend(names.AttentionBackend):
    """With `draft_step`, it serves one of the `draft_steps` that a draft model takes in a row."""

    def __init__(self, runner: Any, draft_step: int | None = None, draft_steps: int = 1) -> None:
        self.layers, self.drafting = layers_of(runner), (draft_step, draft_steps)
        self.steps = self.layers.make_steps(runner)
        self.forward_metadata: dict[bool, PlannedBatch] = {}
        # SGLang's models and workers look these up here.
        self.kv_index_translator, self.max_context_len = runner.kv_index_translator, runner.model_config.context_len
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        await_kernels()

    def init_forward_metadata(self, forward_batch: Any) -> None:
        requests = read_requests(forward_batch, *self.drafting)
        self.forward_metadata = {pool: steps.plan(requests) for pool, steps in self.steps.items()}

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for steps in self.steps.values():
            steps.allocate_for_graphs(max_bs, max_num_tokens)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Before a capture, and before each replay."""
        requests, padded_to = read_requests(forward_batch, *self.drafting), forward_batch.batch_size
        self.forward_metadata = {pool: steps.plan_for_graph(requests, padded_to) for pool, steps in self.steps.items()}

    def step_of(self, module: Any) -> tuple[Any, PlannedBatch]:
        """Our layer for a `RadixAttention`, and its plans."""
        if module not in self.layers.by_module:
            raise ValueError(refusal("attention layers that are no part of their model's modules"))
        return self.layers.by_module[module], self.forward_metadata[self.layers.in_window_pool[module]]

    def forward_extend(
        self, q: torch.Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **more: Any
    ) -> Any:
        attend, step = self.step_of(layer)
        features = {name: value for name, value in more.items() if value is not None}
        return attend(q, k, v, layer, forward_batch, step, save_kv_cache, **features)

    forward_decode = forward_extend


class Fp4DraftBackends:
    """A backend for each of a draft model's steps but the last, which only samples."""

    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = [Fp4Backend(runner, step, steps) for step in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Nothing is planned within a graph."""
