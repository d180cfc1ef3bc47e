"""The patches by which mixed steps and cascades add CUDA graphs to vLLM's runner, and choose one for a step."""

from functools import cache
from typing import Any

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.graphs import mixed_graphs_for
from fp4_backend.integrations.vllm.hooks import patch


def patch_runner(worker: Any) -> None:
    """Inside a worker, before it has a cache."""
    _install()


@cache
def _install() -> None:
    patch(names.GPUModelRunner, "initialize_kv_cache", _initialize_kv_cache)
    patch(names.GPUModelRunner, "gather_batch_req_state", _gather_batch_req_state)
    patch(names.ModelCudaGraphManager, "dispatch", _dispatch)


def _initialize_kv_cache(initialize: Any, runner: Any, *arguments: Any, **keywords: Any) -> Any:
    from fp4_backend.integrations.vllm.cascades import cascades_for  # it imports much of a worker

    result = initialize(runner, *arguments, **keywords)
    builders = [builder for groups in runner.attn_groups for group in groups for builder in group.metadata_builders]
    if graphs := mixed_graphs_for(runner, builders):
        runner.cudagraph_manager.fp4_graphs = graphs
    if cascades := cascades_for(runner, builders):  # second, so that the graphs of mixed steps get twins too
        runner.cudagraph_manager.fp4_cascades = cascades
    return result


def _gather_batch_req_state(gather: Any, runner: Any, *arguments: Any, **keywords: Any) -> Any:
    gathered = gather(runner, *arguments, **keywords)
    if graphs := getattr(runner.cudagraph_manager, "fp4_graphs", None):
        graphs.choose(runner, gathered[0])
    if cascades := getattr(runner.cudagraph_manager, "fp4_cascades", None):
        cascades.choose(gathered[0] is not None and cascades.pay)  # a dummy step has no state
    return gathered


def _dispatch(dispatch: Any, manager: Any, *arguments: Any, **keywords: Any) -> Any:
    graphs, cascades = getattr(manager, "fp4_graphs", None), getattr(manager, "fp4_cascades", None)
    graph = (graphs and graphs.chosen) or dispatch(manager, *arguments, **keywords)
    twin = cascades.twins.get(graph) if cascades and cascades.chosen else None
    return twin if twin is not None and twin in manager.graphs else graph
