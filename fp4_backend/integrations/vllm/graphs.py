"""Full CUDA graphs for steps that carry a prompt, beside vLLM's own graphs.

vLLM runs attention in such steps from Python, and short ones then wait for the host. Its own full mode does not serve:
it sends every step through one kind of graph, decodes too, and a step with long prefixes must be free to leave ours.
"""

from typing import Any

import numpy as np

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.builder import Fp4StreamBuilder

# A step is padded to the next size. Beyond the last, the GPU takes longer than the host.
_SIZES = (*range(32, 512, 32), *range(512, 1024, 64), *range(1024, 2049, 128))
_MOST_REQUESTS = 256  # every replay launches programs for them all
_REACH = 4  # times vLLM's largest graph, and a share of its largest step, whose activations graphs keep for good


def graph_sizes(largest_piecewise: int, max_step_tokens: int) -> list[int]:
    return [size for size in _SIZES if size <= min(largest_piecewise * _REACH, max_step_tokens // _REACH)]


class MixedGraphs:
    def __init__(self, runner: Any, builders: list[Fp4StreamBuilder]) -> None:
        modes, to_capture = names.CUDAGraphMode, runner.cudagraph_manager._capture_descs
        largest = max((graph.num_tokens for graph in to_capture.get(modes.PIECEWISE, ())), default=0)
        self.graphs = [
            names.BatchExecutionDescriptor(modes.FULL, size, min(size, runner.max_num_reqs, _MOST_REQUESTS))
            for size in graph_sizes(largest, runner.max_num_tokens)
        ]
        if self.graphs:  # largest first, so that the others fit its memory
            every = [*self.graphs, *to_capture.get(modes.FULL, ())]
            to_capture[modes.FULL] = sorted(every, key=lambda graph: -graph.num_tokens)
        self.builders, self.chosen = builders, None
        modules = runner.compilation_config.static_forward_context
        self.smoothings = [modules[builder.layer_names[0]].impl.smoothing for builder in builders]
        for builder in builders:
            builder.has_mixed_graphs = True

    def choose(self, runner: Any, state: Any) -> None:
        """For the step that vLLM is about to dispatch and build. A dummy step has no `state`."""
        self.chosen = None if state is None else self._graph_for(runner, state)
        for builder in self.builders:
            builder.in_mixed_graph = self.chosen is not None

    def _graph_for(self, runner: Any, state: Any) -> Any:
        query_lens: np.ndarray = state.num_scheduled_tokens
        probing = any(smoothing.sequence_tokens for smoothing in self.smoothings)  # which measures from Python
        if state.num_tokens == len(query_lens) or probing:
            return None
        large = (
            each for each in self.graphs if each.num_tokens >= state.num_tokens and each.num_reqs >= len(query_lens)
        )
        if (graph := next(large, None)) not in runner.cudagraph_manager.graphs:
            return None
        kv_lens = runner.req_states.num_computed_tokens_np[state.idx_mapping_np] + query_lens
        return graph if all(builder.planner.fits_graph(query_lens, kv_lens) for builder in self.builders) else None


def mixed_graphs_for(runner: Any, builders: list[Any]) -> MixedGraphs | None:
    ours = [each for each in builders if isinstance(each, Fp4StreamBuilder) and each.mixes_in_graphs]
    if ours and len(ours) == len(builders) and _has_plain_steps(runner):  # a stock layer may not replay such a step
        return MixedGraphs(runner, ours)
    return None


def _has_plain_steps(runner: Any) -> bool:
    """Each of these does work of its own around a prompt's layers, or has a say in which graph runs."""
    config = runner.vllm_config
    return (
        runner.cudagraph_manager.cudagraph_mode == names.CUDAGraphMode.FULL_AND_PIECEWISE
        and type(runner.model_state) is names.DefaultModelState
        and not (config.speculative_config or config.lora_config or config.kv_transfer_config)
        and not (config.model_config.supports_multimodal_inputs or config.model_config.enable_prompt_embeds)
        and not (config.cache_config.kv_sharing_fast_prefill or runner.ubatch_runner or runner.pcp_manager)
        and config.parallel_config.data_parallel_size == config.parallel_config.pipeline_parallel_size == 1
    )
