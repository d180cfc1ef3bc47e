"""A launch command: reading it as `vllm serve` does, selecting FP4_STREAM in it, and printing it."""

import os
import re
import shlex
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools.redaction import Redactor
from fp4_backend.options import BACKEND_NAME

_BACKEND_FLAG = "--attention-backend"


class _Parser(names.FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see vllm serve --help=all")


class ServeCommand:
    """`words` follow `vllm serve`."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.redactor = Redactor({"words": self.words})  # it hides more than it must until they are parsed
        self._parser = _Parser(prog="vllm")
        self._serve = names.make_arg_parser(self._parser.add_subparsers(dest="subparser").add_parser("serve"))

    def parse(self) -> Namespace:
        """Afresh, since vLLM changes what it is given."""
        arguments = self._parser.parse_args(["serve", *self.words])
        given = {name: value for name, value in vars(arguments).items() if value != self._serve.get_default(name)}
        self.redactor = Redactor(given)
        if arguments.model_tag is None and arguments.model == names.AsyncEngineArgs.model:
            raise ValueError("no model is named; give its id or folder before the flags")
        arguments.model = arguments.model_tag or arguments.model
        if arguments.model.startswith(("/", ".")) and not os.path.exists(arguments.model):
            raise ValueError(f"{arguments.model!r} does not exist; give MODEL a folder or a Hugging Face model id")
        names.validate_parsed_serve_args(arguments)
        return arguments

    def select_backend(self) -> None:
        """Unless the command already gives it all layers, or some."""
        arguments = self.parse()
        drafts = (arguments.speculative_config or {}).get("attention_backend")
        if BACKEND_NAME in str([arguments.attention_backend, arguments.attention_config, drafts]).upper():
            return
        flags = [word.replace("_", "-").partition("=")[0] for word in self.words]
        dropped = {place for place, flag in enumerate(flags) if flag == _BACKEND_FLAG}
        dropped |= {place + 1 for place in dropped if "=" not in self.words[place]}
        kept = [word for place, word in enumerate(self.words) if place not in dropped]
        self.words = [*kept, _BACKEND_FLAG, BACKEND_NAME]

    def for_a_shell(self) -> str:
        """A value that holds a secret becomes a variable, without which the shell stops."""
        shown, secrets = ["vllm", "serve"], 0
        for word in self.words:
            flag, value = re.fullmatch(r"(--[\w.-]+(?:=|$))?(.*)", word, re.DOTALL).groups("")  # type: ignore[union-attr]
            if self.redactor.hide(value) == value:
                shown.append(_quoted(word))
            else:
                secrets += 1
                shown.append(f'{flag}"${{SECRET_{secrets}:?}}"')
        return " ".join(shown)


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
