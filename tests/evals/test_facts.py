"""The look-ups' documents, each solved from its text alone."""

import random
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend.evals.facts import KINDS
from fp4_backend.evals.haystack import MIN_LENGTH, make_haystack
from fp4_backend.evals.lookup import Lookup
from tests.models import filler

CODE = r"The code of the (\w+) (\w+) is (\d{5})\."


def stated(context, stem):
    (answer,) = re.findall(rf"{re.escape(stem)} ([\w-]+)\.", context)
    return answer


def missing_value(context, stem):
    codes = re.findall(rf"One code of the {re.search(r'of the (.*) are', stem)[1]} is (\d+)\.", context)
    (answer,) = set(codes) - set(re.findall(r"\d+", stem))
    assert len(codes) == 4
    return answer


def chain(context, stem):
    """It reads on only, so a copy that came before its source would be missed."""
    names = [stated(context, stem)]
    for source, target in re.findall(r"Variable (\w+) is copied to (\w+)\.", context.partition(stem)[2]):
        names += [target] * (source == names[-1])
    assert len(names) == 4
    return "".join(names)


def majority(context, stem):
    votes = Counter(re.findall(rf"Once,{stem.partition(',')[2]} (\w+)\.", context))
    assert sorted(votes.values()) == [2, 2, 5]
    return votes.most_common()[0][0]


SOLVERS = dict.fromkeys(KINDS, stated) | {"values": missing_value, "variables": chain, "aggregation": majority}


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=8)
@given(length=st.integers(MIN_LENGTH, 3000), seed=st.integers(0, 99))
def test_each_question_has_one_answer_which_lies_far_back(model, name, length, seed):
    haystack = make_haystack(model.tokenizer, [1], model.encode(filler(20)), length, random.Random(seed), KINDS[name])
    assert (len(haystack.tokens), haystack.tokens[0], bool(haystack.questions)) == (length, 1, True)
    decode = model.tokenizer.decode
    for question in haystack.questions:
        answer = SOLVERS[name](decode(haystack.context[:-64]), decode(question.tokens[: question.stem]))
        assert decode([question.tokens[at] for at in question.answer]).replace(" ", "") == answer.replace("-", "")
        assert question.stem <= question.answer[0]
        assert 0 <= question.depth < 1


@pytest.mark.parametrize(("name", "facts"), [("lookup", 60), ("keys", 400), ("uuids", 75)])
def test_8k_hold_30_questions_among_prose_or_nothing_but_facts(model, name, facts):
    prose = model.encode(filler(20))
    haystack = make_haystack(model.tokenizer, [], prose, 8192, random.Random(0), KINDS[name], most_keys=30)
    text = model.tokenizer.decode(haystack.context)
    keys = re.findall(r"\nThe (?:code|value) of (.*?) is ", text)
    assert (len(haystack.questions), "baker" in text) == (30, name == "lookup")
    assert len(set(keys)) == len(keys) >= facts
    assert {int(4 * question.depth) for question in haystack.questions} == {0, 1, 2, 3}


@pytest.mark.parametrize("look_alikes", [True, False])
def test_a_code_has_a_look_alike_and_lies_at_its_depth(model, look_alikes):
    prose, decode = model.encode(filler(20)), model.tokenizer.decode
    haystack = make_haystack(model.tokenizer, [], prose, 1024, random.Random(0), most_keys=5, look_alikes=look_alikes)
    facts, asked = (
        re.findall(CODE, decode(part)) for part in (haystack.context, haystack.tokens[len(haystack.context) :])
    )
    assert (len(asked), len(facts)) == (5, 10 if look_alikes else 5)
    for question, (adjective, noun, _) in zip(haystack.questions, asked, strict=True):
        assert any(other[1] == noun and other not in asked for other in facts) == look_alikes
        start = round(question.depth * (len(haystack.context) - 64))
        assert decode(haystack.context[start : start + 16]).startswith(f"\nThe code of the {adjective} {noun} is")


def test_prefix_hits_and_decoding_score_the_same_tokens_of_the_same_documents(model):
    hits, decoded = (Lookup(model, model.encode(filler(20)), {512: 2}, 0, prefill=mode) for mode in (True, False))
    assert (len(hits.requests), len({request.prefix for request in hits.requests}), len(decoded.requests)) == (12, 2, 2)
    for whole, own in zip(decoded.requests, (hits.requests[:6], hits.requests[6:]), strict=True):
        assert whole.tokens == own[0].prefix.tokens + [token for request in own for token in request.tokens]
        assert [whole.tokens[at] for at in whole.scored] == [each.tokens[at] for each in own for at in each.scored]
