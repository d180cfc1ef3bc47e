"""Runs many `fp4-backend plan` commands in one process, which they change for good: JSON in, JSON out."""

import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from fp4_backend.cli import main

CPU_MODE = os.environ["FP4_BACKEND_CPU"]


def run(words):
    os.environ["FP4_BACKEND_CPU"] = CPU_MODE
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()) as text:
        status = main(["plan", *words, "--json", f"{folder}/plan.json"])
        return json.loads(Path(folder, "plan.json").read_text()) | {"status": status, "text": text.getvalue()}


if __name__ == "__main__":
    print(json.dumps({label: run(words) for label, words in json.load(sys.stdin).items()}))
