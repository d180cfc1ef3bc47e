"""Which steps get a graph of ours. tests/integrations/test_engine.py runs them on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import fp4_backend as fp4
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.graphs import MixedGraphs, graph_sizes
from tests.steps import DEVICE


@pytest.fixture
def engine():
    modes, graph = names.CUDAGraphMode, names.BatchExecutionDescriptor
    to_capture = {modes.PIECEWISE: [graph(modes.PIECEWISE, 512, None)], modes.FULL: [graph(modes.FULL, 40, 40, 1)]}
    layer = fp4.AttentionLayer(32, 8, 128, max_requests=1, device=DEVICE, options={"kernels": "triton"})
    builder = SimpleNamespace(planner=fp4.StepPlanner([layer]), layer_names=["layer"])
    modules = {"layer": SimpleNamespace(impl=SimpleNamespace(smoothing=SimpleNamespace(sequence_tokens=0)))}
    runner = SimpleNamespace(
        cudagraph_manager=SimpleNamespace(_capture_descs=to_capture),
        compilation_config=SimpleNamespace(static_forward_context=modules),
        max_num_reqs=1024,
        max_num_tokens=8192,
    )
    graphs = MixedGraphs(runner, [builder])
    runner.cudagraph_manager.graphs = dict.fromkeys(to_capture[modes.FULL])
    return runner, graphs


def chosen(engine, query_lens, cached):
    runner, graphs = engine
    runner.req_states = SimpleNamespace(num_computed_tokens_np=np.array(cached))
    lengths, order = np.array(query_lens), np.arange(len(cached))
    graphs.choose(runner, SimpleNamespace(num_scheduled_tokens=lengths, num_tokens=lengths.sum(), idx_mapping_np=order))
    assert graphs.builders[0].in_mixed_graph == (graphs.chosen is not None)
    return graphs.chosen and (graphs.chosen.num_tokens, graphs.chosen.num_reqs)


@pytest.mark.parametrize(
    ("query_lens", "cached", "expected"),
    [
        ([2], [0], (32, 32)),
        ([1] * 40 + [400], [100_000] * 40 + [64], (448, 256)),
        ([2048], [32_768], (2048, 256)),
        ([1] * 40, [500] * 40, None),
        ([2049], [0], None),
        ([1] * 256 + [9], [500] * 257, None),
        ([16, 16], [20_000] * 2, (32, 32)),  # the wide kernel needs no workspace
        ([300, 300], [40_000] * 2, None),
    ],
)
def test_a_step_takes_the_smallest_graph_that_holds_it(engine, query_lens, cached, expected):
    assert chosen(engine, query_lens, cached) == expected


def test_the_probe_dummy_steps_and_those_before_the_capture_take_none(engine):
    runner, graphs = engine
    assert chosen(engine, [99], [0])
    graphs.choose(runner, None)
    assert not graphs.builders[0].in_mixed_graph
    graphs.smoothings[0].sequence_tokens = 99
    assert not chosen(engine, [99], [0])
    graphs.smoothings[0].sequence_tokens = 0
    runner.cudagraph_manager.graphs.clear()
    assert not chosen(engine, [99], [0])


def test_graphs_are_captured_largest_first_and_follow_vllms_limits(engine):
    sizes = [graph.num_tokens for graph in engine[0].cudagraph_manager.graphs]
    assert sizes == sorted(sizes, reverse=True)
    assert 40 in sizes
    assert [graph_sizes(*limits)[-1:] for limits in ((512, 2048), (64, 8192), (0, 8192))] == [[512], [256], []]
