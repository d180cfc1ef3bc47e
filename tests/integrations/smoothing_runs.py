"""Loads a model in the real engine, and reports its smoothing to test_smoothing.py."""

from fp4_backend.integrations.vllm.local import our_layers
from tests.integrations.features.scenarios import generate, running


def read_smoothing(model, **settings):
    try:
        with running(model, enforce_eager=True, **settings) as llm:
            (output,) = generate(llm, [[1, 2, 3]], max_tokens=2)
            return {"ranks": llm.collective_rpc(_of_rank), "logprob": output.outputs[0].cumulative_logprob}
    except ValueError as refusal:
        return {"refusal": str(refusal)}


def _of_rank(worker):
    smoothing = [impl.smoothing for impl in our_layers(worker).values()]
    return {"sources": [layer.source for layer in smoothing], "scales": smoothing[0].scales.tolist()}
