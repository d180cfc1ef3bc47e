"""Choosing the steps whose decodes read shared prefixes together, and the CUDA graphs for those steps.

Such a step has more launches, so each full graph that could gain gets a twin, and other steps pay nothing. A twin has
its graph's size, since a draft model takes the padding for granted.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any

from fp4_backend.integrations.vllm import names, support
from fp4_backend.integrations.vllm.builder import PrefixSharing
from fp4_backend.integrations.vllm.hooks import patch

_MOST_MIXED_TOKENS = 512  # beyond, a step's prompts take most of its time


class Twin(names.BatchExecutionDescriptor):
    """It never equals the descriptor whose fields it has."""


class Cascades:
    def __init__(self, runner: Any, builders: list[PrefixSharing]) -> None:
        self.builders, self.chosen = builders, False
        for builder in builders:
            builder.watches_prefixes = True
        # Data-parallel ranks must replay the same graph, and would not all choose it.
        alone = runner.vllm_config.parallel_config.data_parallel_size == 1 and not runner.ubatch_runner
        graphs = runner.cudagraph_manager._capture_descs.get(names.CUDAGraphMode.FULL, [])
        self.twins = {graph: Twin(**asdict(graph)) for graph in graphs if alone and self._could_gain(graph)}
        graphs[:] = sorted([*graphs, *self.twins.values()], key=lambda graph: -graph.num_tokens)

    @property
    def pay(self) -> bool:
        return any(builder.planner.sharing_pays for builder in self.builders)

    def choose(self, shares: bool) -> None:
        """For the step or the graph that vLLM is about to build."""
        self.chosen = shares
        for builder in self.builders:
            builder.shares_prefixes = shares

    def _could_gain(self, graph: Any) -> bool:
        queries = graph.uniform_token_count
        if queries is None and (graph.max_query_len or graph.num_tokens > _MOST_MIXED_TOKENS):
            return False
        return any(builder.planner.can_share(graph.num_reqs, queries or 1) for builder in self.builders)


def cascades_for(runner: Any, builders: list[Any]) -> Cascades | None:
    ours = [builder for builder in builders if isinstance(builder, PrefixSharing)]
    may_share = ours and runner.cache_config.enable_prefix_caching  # without which no page is shared
    if not (may_share and support.engine_options(runner.vllm_config).share_prefixes):
        return None
    _install()
    return Cascades(runner, ours)


@cache
def _install() -> None:
    patch(names.CudaGraphManager, "capture", _capture)


def _capture(capture: Any, manager: Any, prepare: Callable[[Any], Any], *arguments: Any, **keywords: Any) -> Any:
    if (cascades := getattr(manager, "fp4_cascades", None)) is None:
        return capture(manager, prepare, *arguments, **keywords)

    def prepare_graph(graph: Any) -> Any:
        cascades.choose(isinstance(graph, Twin))
        try:
            return prepare(graph)
        finally:
            cascades.choose(False)

    return capture(manager, prepare_graph, *arguments, **keywords)
