"""Word problems with a number for an answer, by greedy generation: through the chat template, or as plain text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from fp4_backend.evals import inputs, stats
from fp4_backend.evals.chat import encode_question
from fp4_backend.evals.figures import TaskResult, score_figures
from fp4_backend.evals.settings import Sizes
from fp4_backend.integrations.vllm.tools.local import ModelFacts
from fp4_backend.integrations.vllm.tools.requests import Completion, Generation

HUB_SOURCE = "hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet"
_MAX_PROBLEMS = 1 << 22  # all are read, since the examples come from the end
_MARK = "####"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")
_BOX = "\\boxed"  # in a chat, the mark is a heading
_LATEX_SPACING = re.compile(r"\\[!,;]|\{,\}")
_INSTRUCTION = f"Work it out step by step, and end with the number in {_BOX}{{}}."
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


def final_number(text: str, *, in_chat: bool = False) -> Decimal | None:
    """The first number after the mark, or in a chat in the last box; or else the last number."""
    if in_chat:
        working = _LATEX_SPACING.sub("", text)
        result = working.rpartition(_BOX)[2] if _BOX in working else ""
    else:
        working, _, result = text.partition(_MARK)
    numbers = _NUMBER.findall(result)[:1] or _NUMBER.findall(working)[-1:]
    return _to_decimal(numbers[0]) if numbers else None


def _to_decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))


class Gsm8k:
    """The file's last problems are the examples, as many of `shots` as fit, and are not asked."""

    def __init__(self, model: ModelFacts, problems: list[Problem], sizes: Sizes, *, in_chat: bool) -> None:
        most_shots = min(sizes.shots, len(problems) // 2)
        self.problems, self.in_chat = problems[: min(sizes.problems, len(problems) - most_shots)], in_chat
        for shots in range(most_shots, -1, -1):
            prompts = [self._prompt(model, problems[len(problems) - shots :], problem) for problem in self.problems]
            if (needed := max(map(len, prompts)) + sizes.max_tokens) <= sizes.max_length:
                break
        else:
            raise ValueError(
                f"a problem and its answer take up to {needed} tokens, and the limit is {sizes.max_length}; "
                "lower --max-tokens, or leave gsm8k out of --tasks"
            )
        self.requests = [Completion(prompt, sizes.max_tokens, [] if in_chat else ["Question:"]) for prompt in prompts]
        self.size = {"problems": len(prompts), "shots": shots, "max_tokens": sizes.max_tokens, "chat": in_chat}

    def _prompt(self, model: ModelFacts, shots: list[Problem], problem: Problem) -> list[int]:
        """A chat has its examples in the user's turn. As turns of the assistant, they would show it not to reason."""
        if not self.in_chat:
            examples = "".join(f"{_ask(shot)} {shot.solution}\n\n" for shot in shots)
            return model.opening() + model.encode(examples + _ask(problem))
        boxed = (f"{_ask(shot)} {shot.solution.rpartition(_MARK)[0]}{_BOX}{{{shot.answer}}}" for shot in shots)
        return encode_question(model.tokenizer, "\n\n".join([*boxed, problem.question, _INSTRUCTION]))

    def summarize(self, answers: Mapping[str, list[Generation]]) -> TaskResult:
        correct = {
            label: [np.array([self._is_right(*pair)]) for pair in zip(own, self.problems, strict=True)]
            for label, own in answers.items()
        }
        figures = score_figures(correct)
        for label, own in answers.items():
            figures[label]["answer_tokens"] = stats.mean([np.array([answer.tokens]) for answer in own]).clip(0)
            figures[label]["cut_off"] = stats.share(np.array([answer.is_cut_off for answer in own]))
        form = "through the chat template" if self.in_chat else "as plain text"
        title = "GSM8K: {problems} problems, {shots}-shot {form}, in up to {max_tokens} tokens"
        return TaskResult(title.format(form=form, **self.size), self.size, figures)

    def _is_right(self, answer: Generation, problem: Problem) -> bool:
        """Reasoning that never ends gives a user no answer, whatever numbers it holds."""
        is_given = not (self.in_chat and answer.is_cut_off)
        return is_given and final_number(answer.text, in_chat=self.in_chat) == problem.answer


def _ask(problem: Problem) -> str:
    return f"Question: {problem.question}\nAnswer:"
