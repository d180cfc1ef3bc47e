"""Sessions for `sglang_engines`. They import SGLang only when they run."""

import json
import os
from unittest.mock import patch

from tests.integrations.conformance.session import PROMPTS

FREE_BYTES = 8 << 20  # what a scheduler on the CPU is told that it has for its cache


def serve(folder, **arguments):
    """A batch, and then a turn that goes on from its longest answer."""
    from tests.integrations.sglang.serving import running

    with running(folder, **arguments) as engine:
        answers = engine.answer(PROMPTS)
        answers += engine.answer([answers[0]["prompt"] + answers[0]["tokens"] + PROMPTS[1][:50]])
        return {"answers": answers, **engine.inspect()}


def resolve(cases):
    """What SGLang makes of each set of arguments, or why it refuses them."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    found = {}
    for name, (arguments, variables) in cases.items():
        settings = ServerArgs(**{"attention_backend": "fp4_stream"} | arguments)
        try:
            with patch.dict(os.environ, variables):
                settings.resolve_once()
            found[name] = json.loads(json.dumps(settings.resolved_dict(), default=str))
        except ValueError as refusal:
            found[name] = str(refusal)
    return found


def find_names():
    from fp4_backend.integrations.sglang import hooks, names

    hooks.install()
    return {"found": [name for name in names.MODULES if getattr(names, name) is not None]}
