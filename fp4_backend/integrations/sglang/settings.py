"""The backend's name in SGLang, and its options. SGLang's arguments have no place for a plugin's."""

import json
import os
from dataclasses import replace

from fp4_backend.options import BACKEND_NAME, Options

NAME = BACKEND_NAME.lower()
OPTIONS_VARIABLE = "FP4_BACKEND_OPTIONS"


def given_options() -> Options:
    """From a JSON object of options, or a preset alone."""
    text = os.environ.get(OPTIONS_VARIABLE, "").strip() or "{}"
    try:
        options = Options.parse(json.loads(text) if text.startswith("{") else {"preset": text})
    except json.JSONDecodeError as error:
        raise ValueError(f'{OPTIONS_VARIABLE} is not valid JSON: {error}; write it as {{"ring_tokens": 64}}') from None
    return replace(options, share_prefixes=False)  # no step here takes a cascade, so its kernels need not compile
