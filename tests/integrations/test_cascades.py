"""Which of vLLM's graphs get a twin for shared prefixes, and which steps replay it."""

from types import SimpleNamespace

import pytest

import fp4_backend as fp4
from fp4_backend.integrations.vllm import cascades, names
from fp4_backend.integrations.vllm.runner import _dispatch, _gather_batch_req_state
from tests.mock_gpu import mock_gpu

FULL, Graph = names.CUDAGraphMode.FULL, names.BatchExecutionDescriptor
DECODES, DRAFTS, MIXED = Graph(FULL, 64, 64, 1), Graph(FULL, 128, 32, 4), Graph(FULL, 256, 256)
OTHERS = [Graph(FULL, 2, 2, 1), Graph(FULL, 1024, 256), Graph(FULL, 96, 96, max_query_len=4)]


def start(data_parallel_size=1):
    with mock_gpu():
        planner = fp4.StepPlanner([fp4.AttentionLayer(32, 8, 128, max_requests=256)])
    builder = SimpleNamespace(planner=planner, shares_prefixes=False)
    manager = SimpleNamespace(_capture_descs={FULL: [DECODES, DRAFTS, MIXED, *OTHERS]}, graphs={})
    config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_size=data_parallel_size))
    runner = SimpleNamespace(cudagraph_manager=manager, vllm_config=config, ubatch_runner=None)
    manager.fp4_cascades = cascades.Cascades(runner, [builder])
    return runner, manager, builder


def capture(manager, prepare):
    manager.graphs = {graph: prepare(graph) for graph in manager._capture_descs[FULL]}


def test_only_twins_are_captured_sharing_and_all_largest_first():
    _, manager, builder = start()
    cascades._capture(capture, manager, lambda graph: builder.shares_prefixes)
    sizes = [graph.num_tokens for graph in manager.graphs]
    assert sizes == [1024, 256, 256, 128, 128, 96, 64, 64, 2]
    assert [graph for graph, shares in manager.graphs.items() if not shares] == sorted(
        [DECODES, DRAFTS, MIXED, *OTHERS], key=lambda graph: -graph.num_tokens
    )
    assert not builder.shares_prefixes


@pytest.mark.parametrize(("pays", "is_real"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_twin_is_replayed_only_with_a_plan_for_it(pays, is_real, ranks):
    runner, manager, builder = start(ranks)
    cascades._capture(capture, manager, lambda graph: builder.shares_prefixes)
    builder.planner = SimpleNamespace(sharing_pays=pays)
    _gather_batch_req_state(lambda runner: (object() if is_real else None, 1), runner)
    assert builder.shares_prefixes == (pays and is_real)
    for graph in DECODES, DRAFTS, MIXED, *OTHERS:
        chosen = _dispatch(lambda manager, graph: graph, manager, graph)
        assert vars(chosen) == vars(graph)
        assert manager.graphs[chosen] == (pays and is_real and ranks == 1 and graph not in OTHERS)


@pytest.mark.parametrize("shares", [False, True])
def test_the_graph_of_a_mixed_step_gives_way_to_its_twin(shares):
    _, manager, builder = start()
    cascades._capture(capture, manager, lambda graph: builder.shares_prefixes)
    manager.fp4_graphs = SimpleNamespace(chosen=MIXED)
    manager.fp4_cascades.choose(shares)
    assert _dispatch(lambda manager: DECODES, manager) == (cascades.Twin(**vars(MIXED)) if shares else MIXED)
