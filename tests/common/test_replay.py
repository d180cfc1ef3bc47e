"""A replay must launch what the call itself would. tests/test_layer.py checks the results on a GPU."""

import re
import weakref
from pathlib import Path

import pytest
import torch

import fp4_backend as fp4
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.replay import APPENDS, Replays
from fp4_backend.mla.sparse import SparseLatentLayer
from tests.mock_gpu import Arena, mock_gpu

QUERY_LENS, KV_LENS = [1, 1, 3, 100, 300], [9000, 70, 500, 100, 1300]
OPTIONS = {
    "default": {},
    "portable": {"kernels": "triton"},
    "accurate": {"preset": "accurate"},
    "sparse": {"preset": "sparse"},
}


@pytest.fixture
def launches():
    with mock_gpu() as made:
        yield made
    APPENDS.recordings.clear()


def mixed_batch(query_lens=QUERY_LENS, kv_lens=KV_LENS):
    return fp4.PagedBatch.from_lengths(query_lens, kv_lens, torch.arange(len(kv_lens) * 150).view(-1, 150))


def dense_calls(options, settings=({}, {})):
    def scales():
        return {"smoothing": torch.ones(2, 128), "value_smoothing": torch.ones(2, 128), "sinks": torch.zeros(8)}

    layers = [fp4.AttentionLayer(8, 2, 128, max_requests=8, options=options, **scales(), **own) for own in settings]
    planner = fp4.StepPlanner(layers)
    step = planner.plan(mixed_batch())

    def call_of(layer):
        cache, (*given, out) = layer.allocate_cache(750, planner.ring), rows(8, 2, 2, 8)
        return lambda: layer(*given, cache, step, out=out)

    return step, [call_of(layer) for layer in layers]


def rows(*heads, tokens=None, size=128):
    return torch.zeros(tokens or sum(QUERY_LENS), sum(heads), size).bfloat16().split(heads, 1)


def assert_replayed_like_called(launches, replays, first, second):
    arena, found = Arena(), []
    for forget, call in (True, second), (True, first), (False, second):
        if forget:
            replays.recordings.clear()
        launches.clear()
        with arena.afresh():
            call()
        found.append(list(launches))
    called, other, replayed = found
    assert [recording.is_whole for recording in replays.recordings.values()] == [True]
    assert replayed == called != other


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_mixed_step(launches, options):
    step, calls = dense_calls(options)
    assert_replayed_like_called(launches, step.replays, *calls)


@pytest.mark.parametrize("options", [{"preset": "native"}, {"preset": "sparse", "dense_below": 0}])
def test_a_prefill_that_sums_a_block_csr_in_torch_runs_in_full(launches, options):
    step, calls = dense_calls(options)
    calls[0]()
    assert [recording.is_whole for recording in step.replays.recordings.values()] == [False]


def test_a_latent_step_and_appends_by_themselves(launches):
    layers = [fp4.LatentAttentionLayer(16, scale=0.1, max_requests=8, smoothing=torch.ones(512)) for _ in "ab"]
    planner = fp4.StepPlanner(layers)
    step = planner.plan(mixed_batch([1, 4], [900, 70]))

    def calls_of(layer):
        cache, (query, written) = layer.allocate_cache(300, planner.ring), rows(16, 1, tokens=5, size=576)
        query, written = query.tensor_split([512], 2), written[:, 0].tensor_split([512], 1)
        out, slots = torch.zeros(5, 16, 512).bfloat16(), step.slots.clone()
        return lambda: layer(query, *written, cache, step, out=out), lambda: layer.append(*written, cache, slots)

    attends, appends = zip(*map(calls_of, layers), strict=True)
    assert_replayed_like_called(launches, step.replays, *attends)
    assert_replayed_like_called(launches, APPENDS, *appends)


@pytest.mark.parametrize("difference", [{"window": 99}, {"scale": 0.5}, {"soft_cap": 9.0}])
def test_layers_that_differ_record_their_own(launches, difference):
    step, calls = dense_calls({}, ({}, difference))
    for call in calls:
        call()
    assert len(step.replays.recordings) == 2


def kernel():
    """Stands for any."""


@pytest.mark.parametrize(
    ("prepare", "replayed"),
    [
        (lambda given: given.view(-1), True),
        (lambda given: given.new_empty(64)[16:], True),
        (lambda given: given[1:], False),
        (lambda given: given.clone(), False),
        (lambda given: given.new_zeros(8), False),
        (lambda given: given.zero_(), False),
        (lambda given: given.T.reshape(-1), False),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_only_allocations_and_launches_are_replayed(launches, prepare, replayed, inference):
    replays, calls = Replays(), []
    with torch.inference_mode(inference):
        for given in [torch.ones(4, 16) for _ in "ab"]:

            def call(given=given):
                calls.append(given)
                Relauncher(kernel)((1,), given.device, prepare(given))

            replays.run(call, (), [given])
    assert (len(launches), len(calls)) == (2, 1 if replayed else 2)


def test_unaligned_or_repeated_tensors_are_not_replayed(launches):
    replays, calls, memory = Replays(), [], torch.zeros(64)
    for given in [memory[:8], memory[8:16]], [memory[:8], memory[9:17]], [memory[:8], memory[:8]]:
        replays.run(lambda: calls.append(1), (), given)
    assert len(calls) == 3


def test_a_recording_keeps_no_memory_alive(launches):
    replays, given, scratch = Replays(), [torch.ones(16)], []

    def call():
        scratch.append(given[0].new_empty(16))
        Relauncher(kernel)((1,), given[0].device, (given[0], 3), scratch[0])

    replays.run(call, (), given)
    alive = [weakref.ref(tensors.pop()) for tensors in (given, scratch)]
    assert len(replays.recordings) == 1
    assert [reference() for reference in alive] == [None, None]


def test_no_kernel_is_launched_past_a_relauncher():
    sources = Path(fp4.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if re.search(r"\w_kernel\[", path.read_text())]


def test_sparse_mla_keeps_the_residuals_that_its_lists_point_to(launches):
    layer = SparseLatentLayer(16, scale=1, max_requests=1)
    planner = fp4.StepPlanner([layer])
    step, cache = planner.plan(mixed_batch([200], [200])), layer.allocate_cache(150, planner.ring)
    query, latent = tuple(rows(16, tokens=200, size=size)[0] for size in (512, 64)), torch.zeros(200, 512).bfloat16()
    layer.attend(query, torch.zeros(200, 64, dtype=torch.int32), cache, step, latent)
    arguments = {name: given for name, _, given in launches}
    _, lists, *_ = arguments["sparse_latent_kernel"]
    assert arguments["latent_residuals_kernel"][6] in lists
