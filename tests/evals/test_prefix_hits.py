"""How requests that share a document are admitted, on a scripted engine with a prefix cache."""

from types import SimpleNamespace

import pytest

from fp4_backend.integrations.vllm.tools.replay import EngineRun, answer_all
from fp4_backend.integrations.vllm.tools.requests import Completion, Generation, Prefix, Replay

DOCUMENTS = [Prefix([number] * 1000) for number in range(3)]
QUESTIONS = [Replay([7, 8, number, 9], 2, [2, 3], document) for document in DOCUMENTS for number in range(4)]
OTHERS = [Completion([0] * 1000, 5, []), Replay([0] * 1010, 1000, [1005])]


class Engine:
    """It caches the last prompt that ended without a salt, and preempts the `unlucky`th request."""

    def __init__(self, room, unlucky=None):
        self.vllm_config = SimpleNamespace(cache_config=SimpleNamespace(kv_cache_size_tokens=room))
        self.running, self.cached, self.hits, self.most_running, self.unlucky = {}, None, [], 0, unlucky

    def add_request(self, name, prompt, sampling):
        document = "cache_salt" not in prompt and prompt["prompt_token_ids"][:1000]
        self.hits.append(hit := 960 * (document == self.cached))
        rest = list(sampling.trace_decode_token_ids or [0] * sampling.max_tokens)
        self.running[name] = document, rest, hit, SimpleNamespace(num_preemptions=len(self.hits) == self.unlucky)

    def step(self):
        self.most_running = max(self.most_running, len(self.running))
        for name, (document, rest, hit, metrics) in list(self.running.items()):
            tokens = [rest.pop(0)]
            logprobs = SimpleNamespace(token_ids=tokens, logprobs=[-metrics.num_preemptions])
            output = SimpleNamespace(token_ids=tokens, logprobs=logprobs, text="a", finish_reason="length")
            if not rest:
                del self.running[name]
                self.cached = document if document and not hit else self.cached
            yield SimpleNamespace(
                request_id=name, outputs=[output], finished=not rest, metrics=metrics, num_cached_tokens=hit
            )


@pytest.mark.parametrize(("room", "most_running"), [(10**5, 2 + 4 + 4 + 1), (1300, 2), (10, 1)])
def test_a_document_is_prefilled_once_and_counts_once_against_the_cache(room, most_running):
    engine, progress = Engine(room), []
    *answers, generated, alone = answer_all(engine, QUESTIONS + OTHERS, progress.append)
    assert [answer.tokens[:, 0].tolist() for answer in answers] == [question.tokens[2:] for question in QUESTIONS]
    assert engine.hits == [0, 0, *[0, 960, 960, 960, 960] * 3]
    assert (generated, alone.prefix_hit) == (Generation("aaaaa", 5, is_cut_off=True), None)
    assert EngineRun([*answers, generated, alone], [], []).prefix_hits == pytest.approx(0.96)
    assert (engine.most_running, sum(progress)) == (most_running, 3 * 1000 + 12 * 2 + 5 + 10)


def test_a_preempted_question_is_asked_again_through_a_hit():
    answers = answer_all(Engine(10**5, unlucky=2), QUESTIONS, [].append)
    assert {(answer.prefix_hit, answer.logprobs.any()) for answer in answers} == {(0.96, False)}
