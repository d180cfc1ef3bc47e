"""The replay's guards, on a scripted engine. tests/evals/test_command.py runs the real one."""

from types import SimpleNamespace

import pytest

from fp4_backend.integrations.vllm.tools.local import merge_arguments
from fp4_backend.integrations.vllm.tools.replay import Replay, answer_all

REQUESTS = [Replay(list(range(start, start + 72)), 1, [5, 71]) for start in range(0, 500, 100)]


class Engine:
    """It claims room for `claimed` tokens, and preempts when more than `fitting` requests run."""

    def __init__(self, claimed, fitting, tokens_per_step=1):
        self.vllm_config = SimpleNamespace(cache_config=SimpleNamespace(kv_cache_size_tokens=claimed))
        self.fitting, self.tokens_per_step, self.running, self.most_running = fitting, tokens_per_step, {}, 0

    def add_request(self, name, prompt, sampling):
        self.running[name] = list(sampling.trace_decode_token_ids), SimpleNamespace(num_preemptions=0)

    def step(self):
        self.most_running = max(self.most_running, len(self.running))
        for place, (name, (rest, metrics)) in enumerate(list(self.running.items())):
            metrics.num_preemptions += place >= self.fitting
            tokens = [rest.pop(0) for _ in range(self.tokens_per_step)]
            logprobs = SimpleNamespace(token_ids=tokens, logprobs=[-metrics.num_preemptions])
            if not rest:
                del self.running[name]
            output = SimpleNamespace(token_ids=tokens, logprobs=logprobs)
            yield SimpleNamespace(request_id=name, outputs=[output], finished=not rest, metrics=metrics)


@pytest.mark.parametrize(("claimed", "fitting", "most_running"), [(400, 2, 2), (10, 1, 1), (10**4, 1, 5)])
def test_no_answer_comes_from_a_preempted_request(claimed, fitting, most_running):
    engine, progress = Engine(claimed, fitting), []
    answers = answer_all(engine, REQUESTS, progress.append)
    assert [answer.tokens[:, 0].tolist() for answer in answers] == [[r.tokens[5], r.tokens[71]] for r in REQUESTS]
    assert not any(answer.logprobs.any() for answer in answers)
    assert (engine.most_running, sum(progress)) == (most_running, 5 * 71)


def test_a_request_that_never_fits_ends_the_run():
    with pytest.raises(ValueError, match="too small for one request"):
        answer_all(Engine(1000, fitting=0), REQUESTS, [].append)


def test_a_step_of_several_tokens_is_an_error():
    with pytest.raises(RuntimeError, match=r"a step gave the tokens \[1, 2\]"):
        answer_all(Engine(1000, 9, tokens_per_step=2), REQUESTS, [].append)


def test_a_token_that_a_prefill_predicts_cannot_be_scored():
    with pytest.raises(ValueError, match="without the cache"):
        Replay(list(range(20)), prefilled=10, scored=[10])


def test_the_users_engine_arguments_join_ours():
    merged = merge_arguments({"a": 1, "b": {"x": 1, "y": 1}}, {"a": 2, "b": {"y": 2}}, {"c": 3})
    assert merged == {"a": 2, "b": {"x": 1, "y": 2}, "c": 3}
