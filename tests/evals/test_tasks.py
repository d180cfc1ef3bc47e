"""The tasks, the report and the gates, on answers whose figures are known."""

import itertools
import json
import math
import random
from dataclasses import replace

import pytest
import torch

from fp4_backend.cli.arguments import write_plot
from fp4_backend.evals import gates, plot, report, samples
from fp4_backend.evals.caches import our_caches
from fp4_backend.evals.evaluation import Evaluation
from fp4_backend.evals.gsm8k import Gsm8k, Problem
from fp4_backend.evals.haystack import make_haystack
from fp4_backend.evals.lookup import Lookup
from fp4_backend.evals.perplexity import Perplexity
from fp4_backend.evals.settings import CPU_SIZES, GPU_SIZES
from fp4_backend.integrations.vllm.tools.requests import Generation
from tests.evals.predictions import predict
from tests.models import filler

PROBLEMS = [Problem(f"What is {number} + 1?", f"#### {number + 1}", number + 1) for number in range(12)]
OURS = "fp4 preset=$\\odd$.toml"


def test_sizes_fit_the_model():
    with pytest.raises(ValueError, match="at most 64 keys"):
        GPU_SIZES.fitted({"lookup_keys": 65}, 1024)
    sizes = GPU_SIZES.fitted({}, 1024)
    assert (sizes.length, sizes.lookup_lengths) == (1024, [512, 1024])
    assert GPU_SIZES.fitted({}, 131072).documents == {16384: 8, 32768: 4, 65536: 2, 131072: 2}
    assert GPU_SIZES.fitted({"lookup_samples": 1}, 1024).documents == {512: 1, 1024: 1}
    assert [GPU_SIZES.fitted({}, limit, in_chat=True).max_tokens for limit in (4096, 65536)] == [2048, 4096]
    assert CPU_SIZES.fitted({}, 8192).lookup_lengths == [256]
    assert CPU_SIZES.fitted({"max_length": 1024}, 8192).lookup_lengths == [512, 1024]
    for sizes in {"length": 2048}, {"max_length": 2048}, {"lookup_lengths": [256, 2048]}:
        with pytest.raises(ValueError, match="2048 is beyond the"):
            GPU_SIZES.fitted(sizes, 1024)


def test_a_short_text_gives_what_it_has_and_says_so(model, capsys):
    assert samples.cut_samples(model, list(range(250)), 4, 100) == [list(range(100)), list(range(100, 200))]
    assert "gives 2 x 100 tokens, not 4 x 100" in capsys.readouterr().err


def arithmetic(model, in_chat=False, **given):
    return Gsm8k(model, PROBLEMS, GPU_SIZES.fitted({"max_tokens": 10, **given}, 1000, in_chat=in_chat), in_chat=in_chat)


def test_examples_are_never_asked_and_give_way_to_the_length(model):
    task = arithmetic(model)
    assert len(task.requests) == 8
    assert model.tokenizer.decode(task.requests[0].prompt).endswith("#### 12\n\nQuestion: What is 0 + 1?\nAnswer:")
    assert arithmetic(model, max_length=100, max_tokens=60).size["shots"] == 1
    with pytest.raises(ValueError, match="lower --max-tokens"):
        arithmetic(model, max_length=100, max_tokens=100)


def test_a_chat_asks_in_one_turn_and_reasoning_that_never_ends_is_wrong(model):
    task = arithmetic(model, in_chat=True, problems=3)
    prompt = model.tokenizer.decode(task.requests[0].prompt)
    assert "<|im_start|>user\nWhat is 0 + 1?" in prompt
    assert (prompt.endswith("<|im_start|>assistant\n"), task.requests[0].stop) == (True, [])
    with_example = model.tokenizer.decode(arithmetic(model, in_chat=True, shots=1).requests[0].prompt)
    assert ("\\boxed{12}\n\nWhat is 0 + 1?" in with_example, with_example.count("<|im_start|>")) == (True, 3)
    answers = [Generation("\\boxed{1}", 2), Generation("\\boxed{2}", 10, is_cut_off=True), Generation("Nine, 9", 3)]
    figures = {name: found.value for name, found in task.summarize({"bf16": answers}).reference.items()}
    assert figures == pytest.approx({"score": 1 / 3, "answer_tokens": 5, "cut_off": 1 / 3})


def confident(request, margin, wrong=()):
    """A model that gives each right token `margin`, and prefers token 0 at the `wrong` positions."""
    targets = torch.tensor([request.tokens[position] for position in request.scored])
    logits = torch.linspace(0, -1e-3, 300).repeat(len(targets), 1).scatter(1, targets[:, None], margin)
    logits[[position in wrong for position in request.scored], 0] = 2 * margin
    return predict(logits, targets)


@pytest.fixture(scope="module")
def evaluation(model):
    margins = {"bf16": 5.0, "fp8": 4.0, OURS: 4.5}
    prose = Perplexity([3 * list(range(start, start + 190)) for start in (1, 101)], 570)
    lookup = Lookup(model, model.encode(filler(20)), {1280: 2, 2560: 2}, seed=0, prefill=False)
    haystacks = [
        make_haystack(model.tokenizer, [], model.encode(filler(20)), length, random.Random(f"0 {length} {sample}"))
        for length in (1280, 2560)
        for sample in range(2)
    ]
    shallow = [  # the last digit of each such code
        set(itertools.compress(request.scored[4::5], (question.depth < 0.25 for question in haystack.questions)))
        for request, haystack in zip(lookup.requests, haystacks, strict=True)
    ]
    texts = {"bf16": ["1", *"0" * 7], "fp8": ["1"] * 8, OURS: [""] * 8}
    found = {
        label: [
            confident(request, margin, wrong if label == OURS else ())
            for request, wrong in zip(lookup.requests, shallow, strict=True)
        ]
        for label, margin in margins.items()
    }
    tasks = {
        "perplexity": prose.summarize({k: [confident(r, m) for r in prose.requests] for k, m in margins.items()}),
        "lookup": lookup.summarize(found),
        "gsm8k": arithmetic(model).summarize({k: [Generation(text, 1) for text in own] for k, own in texts.items()}),
    }
    row = {"backend": "B", "smoothing": [], "options": None, "pages_read": {}, "token_bytes": 99, "prefix_hits": None}
    caches = {label: dict(row) for label in margins}
    caches[OURS]["options"] = {"sparse_share": "off"}
    return Evaluation("a\nmodel", {"dtype": "bfloat16", "device": "CPU"}, caches, tasks, {})


def test_perplexity_figures(evaluation):
    figures = evaluation.tasks["perplexity"].figures
    p, q = (math.exp(margin) / (math.exp(margin) + 299) for margin in (5, 4.5))
    assert figures["bf16"]["perplexity"].value == pytest.approx(1 / p, rel=1e-3)
    assert figures[OURS]["perplexity_change"].value == pytest.approx(p / q - 1, rel=1e-3)
    kl = p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))
    assert figures[OURS]["kl"].value == pytest.approx(kl, rel=1e-2)
    assert figures[OURS]["kl_ratio"].value == pytest.approx(kl / figures["fp8"]["kl"].value, rel=1e-2)


def test_one_wrong_token_loses_a_question_in_its_own_depth(evaluation):
    lookup = evaluation.tasks["lookup"]
    assert [figures[OURS]["score"].value for figures in lookup.breakdowns["depth"].values()] == [0, 1, 1, 1]
    assert lookup.figures[OURS]["score_change"].value == lookup.figures[OURS]["score"].value - 1 < -0.15
    assert (lookup.within_reference_interval("fp8"), lookup.within_reference_interval(OURS)) == (True, False)


def test_gates_judge_our_rows_on_the_tasks_that_are_evidence(evaluation):
    limits = {"--max-kl": 1, "--max-kl-ratio": 0.5, "--min-top-token": 0.99, "--max-score-drop": 0.1}
    verdicts = [(verdict.gate, verdict.task, verdict.passed) for verdict in gates.judge(limits, evaluation)]
    assert verdicts == [
        ("--max-kl", "perplexity", True),
        ("--max-kl-ratio", "perplexity", True),
        ("--max-kl-ratio", "lookup", False),
        ("--min-top-token", "perplexity", True),
        ("--max-score-drop", "lookup", False),
    ]
    (verdict,) = gates.judge({"--max-score-drop": 0.9}, replace(evaluation, tasks={"gsm8k": evaluation.tasks["gsm8k"]}))
    assert (verdict.task, verdict.passed) == (None, False)


@pytest.mark.parametrize(
    ("gate", "task", "enough", "too_few"),
    [
        ("--max-kl", "perplexity", {"samples": 10, "length": 164}, {"samples": 62, "length": 80}),
        ("--max-kl", "perplexity", {"scored_tokens": 1000, "prefill": True}, {"scored_tokens": 999, "prefill": True}),
        ("--max-kl", "replies", {"scored_tokens": 1000}, {"scored_tokens": 999}),
        ("--max-score-drop", "uuids", {"questions": 30}, {"questions": 29}),
        ("--max-lookup-kl", "lookup", {"questions": 30}, {"questions": 29}),
        ("--max-score-drop", "lookup", {"questions": 30}, {"questions": 29}),
        ("--max-score-drop", "gsm8k", {"problems": 30}, {"problems": 29}),
    ],
)
def test_no_gate_passes_on_too_little(evaluation, gate, task, enough, too_few):
    result = evaluation.tasks["lookup"]  # whose score is evidence
    for size in enough, too_few:
        (verdict,) = gates.judge({gate: 100}, replace(evaluation, tasks={task: replace(result, size=size)}))
        assert (verdict.passed, "too few to judge" in (verdict.cause or "")) == (size is enough, size is too_few)


@pytest.mark.parametrize(
    ("read", "passed", "line"),
    [
        ({"prefill": 0.4, "decode": 0.2}, [True, True], "pages read: 40.0% in prefill and 20.0% in decode"),
        ({"prefill": 1, "decode": 0.2}, [False, True], "FAILED --max-pages-read 50.00%"),
        ({"decode": 1}, [False], "skipped no page, so its figures say nothing of sparsity"),
        ({}, [False], "skipped no page"),
    ],
)
def test_a_sparse_row_shows_and_is_judged_by_the_pages_that_it_read(evaluation, read, passed, line):
    row = evaluation.caches[OURS] | {"options": {"sparse_share": 0.2}, "pages_read": read}
    sparse = replace(evaluation, caches=evaluation.caches | {OURS: row})
    verdicts = gates.judge({"--max-pages-read": 0.5}, sparse)
    assert [verdict.passed for verdict in verdicts] == passed
    assert line in report.render(sparse, verdicts)


def test_nan_predictions_fail_the_gates_and_leave_valid_json(evaluation, tmp_path):
    prose = Perplexity([11 * list(range(1, 101))], 1100)
    answers = {label: [confident(prose.requests[0], 5.0 - index)] for index, label in enumerate(evaluation.caches)}
    answers[OURS][0].logprobs[50] = math.nan
    broken = replace(evaluation, tasks={"perplexity": prose.summarize(answers)})
    verdicts = gates.judge({"--max-kl": 1e9, "--max-kl-ratio": 1e9, "--max-perplexity-increase": 0.9}, broken)
    assert [verdict.passed for verdict in verdicts] == [False] * 3
    data = json.loads(json.dumps(report.as_data(broken, verdicts), allow_nan=False))
    assert (data["passed"], data["tasks"]["perplexity"]["figures"][OURS]["kl"]["value"]) == (False, None)
    write_plot(tmp_path / "plot.png", lambda: plot.draw(broken))


def test_the_table_and_the_plot_keep_labels_as_text(evaluation, tmp_path):
    table = report.render(evaluation, gates.judge({"--max-score-drop": 0.1}, evaluation))
    assert "a\\nmodel in bfloat16" in table
    assert "bf16 99 100.0 12.5" in " ".join(table.split())
    assert f"FAILED --max-score-drop 10.00%: {OURS}" in table
    write_plot(tmp_path / "plot.svg", lambda: plot.draw(evaluation))
    assert OURS in (tmp_path / "plot.svg").read_text()
    assert list(our_caches([{}, {"ring_tokens": 64}])) == ["fp4", "fp4 ring_tokens=64"]
