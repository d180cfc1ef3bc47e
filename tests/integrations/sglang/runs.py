"""Sessions for `sglang_engines`. They import SGLang only when they run."""

import json
import os
import pkgutil
from importlib import import_module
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


def hash_kernels():
    """Prints how many. Triton resolves a kernel's names as it hashes it."""
    import_module("sglang.srt.utils.common")
    from triton.runtime.jit import JITFunction

    kernels = set()
    for package in "cache", "common", "dense", "mla", "native", "sparse":
        for module in pkgutil.walk_packages(import_module(name := f"fp4_backend.{package}").__path__, f"{name}."):
            members = vars(import_module(module.name)).values()
            kernels |= {member.cache_key for member in members if isinstance(member, JITFunction)}
    print(len(kernels))
