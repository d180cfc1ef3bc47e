"""From an evaluation's settings and inputs to its tasks.

A task whose input cannot be had is an error if the user named it. Otherwise it goes into `skipped`, with the cause.
"""

from fp4_backend.evals import chat, gsm8k, haystack, inputs, samples
from fp4_backend.evals.facts import KINDS
from fp4_backend.evals.figures import Task
from fp4_backend.evals.lookup import Lookup
from fp4_backend.evals.perplexity import Perplexity, Replies
from fp4_backend.evals.settings import CPU_SIZES, GPU_SIZES, TASKS, Settings, Sizes
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.integrations.vllm.tools.local import ModelFacts


def read_problems(settings: Settings) -> tuple[list[gsm8k.Problem], dict[str, str]]:
    if "gsm8k" not in (settings.tasks or TASKS):
        return [], {}
    try:
        return gsm8k.read_problems(settings.problems_file or gsm8k.HUB_SOURCE), {}
    except inputs.HubUnreachableError as error:
        if settings.tasks or settings.problems_file:
            raise
        return [], {"gsm8k": f"{error} with --gsm8k"}


def make_tasks(
    settings: Settings, model: ModelFacts, text: samples.Text, problems: list[gsm8k.Problem], skipped: dict[str, str]
) -> tuple[dict[str, Task], list[int]]:
    """And the part of the text that they took as prose."""
    has_template = chat.has_template(model.tokenizer)
    in_chat = has_template and settings.chat_template
    sizes = (GPU_SIZES if local.uses_gpu() else CPU_SIZES).fitted(settings.sizes, model.max_length, in_chat=in_chat)
    wanted = [name for name in TASKS if name in (settings.tasks or TASKS) and name not in skipped]
    filler = max(length * count for length, count in sizes.documents.items())
    needs = {name: filler for name in KINDS if KINDS[name].in_prose}
    needs["perplexity"] = sizes.samples * (max(sizes.contexts) + sizes.length)
    prose = text.take(model, most) if (most := max(needs.get(name, 0) for name in wanted)) else []

    tasks: dict[str, Task] = {}
    for name in wanted:
        if name == "perplexity":
            tasks[name] = _make_perplexity(sizes, model, prose[: needs[name]])
        elif name == "gsm8k":
            tasks[name] = gsm8k.Gsm8k(model, problems, sizes, in_chat=in_chat)
        elif name in KINDS:
            tasks[name] = _make_lookup(name, settings, sizes, model, prose[:filler])
        elif exchanges := text.replies(model, sizes.replies, sizes.length, sizes.max_length):
            tasks[name] = Replies(exchanges)
        else:
            cause = "give --text a chat log with replies" if has_template else "the model has no chat template"
            if settings.tasks:
                raise ValueError(f"there are no replies to score: {cause}; or leave replies out of --tasks")
            skipped[name] = cause
    return tasks, prose


def _make_perplexity(sizes: Sizes, model: ModelFacts, prose: list[int]) -> Perplexity:
    if any(sizes.contexts) and len(prose) < (longest := max(sizes.contexts) + sizes.length):
        raise ValueError(f"the text has {len(prose)} tokens, and a sample needs {longest}; give a longer --text")
    cuts = (samples.cut_samples(model, prose, sizes.samples, each + sizes.length) for each in sorted({*sizes.contexts}))
    return Perplexity([sample for cut in cuts for sample in cut], sizes.length)


def _make_lookup(name: str, settings: Settings, sizes: Sizes, model: ModelFacts, prose: list[int]) -> Lookup:
    if min(sizes.documents) < haystack.MIN_LENGTH:
        raise ValueError(f"a look-up needs at least {haystack.MIN_LENGTH} tokens; raise the length, or change --tasks")
    opening = model.opening()
    return Lookup(
        model,
        [token for token in prose if token not in opening],  # a document has one BOS, at its start
        sizes.documents,
        settings.seed,
        KINDS[name],
        prefill=settings.prefill,
        most_keys=sizes.lookup_keys,
        look_alikes=settings.look_alikes or name != "lookup",
    )
