"""Word problems with a number for an answer, by greedy generation after worked examples."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from fp4_backend.evals import inputs
from fp4_backend.evals.figures import TaskResult, score_figures
from fp4_backend.integrations.vllm.tools.local import ModelFacts
from fp4_backend.integrations.vllm.tools.replay import Completion

HUB_SOURCE = "hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet"
_MAX_PROBLEMS = 1 << 22  # all are read, since the examples come from the end
_MARK = "####"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str  # ends in "#### NUMBER"
    answer: Decimal


def read_problems(source: str) -> list[Problem]:
    problems = []
    for place, record in inputs.read_records(source, ("question", "answer")):
        question, solution = record.get("question"), record.get("answer")
        if not isinstance(question, str) or not question.strip() or not isinstance(solution, str | int | float):
            raise ValueError(f'{place} needs a "question" and an "answer"')
        working, _, result = str(solution).rpartition(_MARK)
        if not _NUMBER.fullmatch(result.strip()):
            raise ValueError(
                f'{place}: the answer must be a number, or end in "{_MARK} NUMBER", like "{_MARK} 1,200.5"'
            )
        solution = f"{_CALCULATOR_NOTE.sub('', working)}{_MARK} {result.strip()}".strip()
        problems.append(Problem(question.strip(), solution, _to_decimal(result.strip())))
        if len(problems) > _MAX_PROBLEMS:
            raise ValueError(f"{source!r} has more than {_MAX_PROBLEMS:,} problems; give a part of it")
    return problems


def final_number(text: str) -> Decimal | None:
    """The first number after the mark, or else the last one."""
    working, _, result = text.partition(_MARK)
    numbers = _NUMBER.findall(result)[:1] or _NUMBER.findall(working)[-1:]
    return _to_decimal(numbers[0]) if numbers else None


def _to_decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


class Gsm8k:
    """The file's last problems are the examples, as many of `shots` as fit, and are not asked."""

    def __init__(
        self, model: ModelFacts, problems: list[Problem], count: int, shots: int, max_tokens: int, max_length: int
    ) -> None:
        shots = min(shots, len(problems) // 2)
        self.problems = problems[: min(count, len(problems) - shots)]
        for self.shots in range(shots, -1, -1):
            examples = "".join(f"{_ask(shot)} {shot.solution}\n\n" for shot in problems[len(problems) - self.shots :])
            prompts = [model.opening() + model.encode(examples + _ask(problem)) for problem in self.problems]
            if (needed := max(map(len, prompts)) + max_tokens) <= max_length:
                break
        else:
            raise ValueError(
                f"a problem and its answer take up to {needed} tokens, and the limit is {max_length}; "
                "lower --max-tokens, or leave gsm8k out of --tasks"
            )
        self.requests = [Completion(prompt, max_tokens, ["Question:"]) for prompt in prompts]
        self.size = {"problems": len(self.problems), "shots": self.shots, "max_tokens": max_tokens}

    def summarize(self, answers: Mapping[str, list[str]]) -> TaskResult:
        correct = {
            label: [
                np.array([final_number(text) == problem.answer])
                for text, problem in zip(texts, self.problems, strict=True)
            ]
            for label, texts in answers.items()
        }
        title = f"GSM8K: {len(self.problems)} problems, {self.shots}-shot"
        return TaskResult(title, self.size, score_figures(correct))


def _ask(problem: Problem) -> str:
    return f"Question: {problem.question}\nAnswer:"
