"""Rewrites the table in docs/models.md, from a plan for each model in support_table.toml. It needs no GPU."""

import json
import re
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from fp4_backend.integrations.shared.refusals import USE_ANOTHER_BACKEND
from fp4_backend.integrations.vllm.tools.planning import gpus, stand_ins
from fp4_backend.integrations.vllm.tools.planning.report import Plan
from fp4_backend.options import BACKEND_NAME

MODELS = Path(__file__).with_suffix(".toml")
PAGE = Path(__file__).parents[1] / "docs/models.md"
GPU, MAX_MODEL_LEN = gpus.GPUS["H200"], 32_768
GOES_WITHOUT_SAYING = re.compile(f"^{BACKEND_NAME} does not support |(;|, or) {USE_ANOTHER_BACKEND}$")
HEADINGS = ["Model", "Flags", "Layers in FP4", "Tokens", "x BF16", "x FP8", "Notes"]


def plan_model(config: dict[str, Any], flags: str) -> Plan:
    stand_ins.install()
    from fp4_backend.integrations.vllm.tools.planning.compare import make_plan

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"dtype": "bfloat16", **config}))
        return make_plan([folder, "--max-model-len", str(MAX_MODEL_LEN), *flags.split()], GPU)


def row(name: str, flags: str, plan: Plan) -> list[str]:
    opening = [name, f"`{flags}`" if flags else ""]
    if not plan.supported:
        causes = (GOES_WITHOUT_SAYING.sub("", problem) for problem in plan.problems)
        return [*opening, "**Refused**", "", "", "", "; ".join(causes)]
    tokens, layers = plan.tokens["fp4"] or 0, {backend: len(names) for backend, names in plan.layers.items()}
    share = f"{layers.get(BACKEND_NAME, 0)} of {sum(layers.values())}"
    gains = [f"{tokens / peer:.2f}" if peer else "" for peer in (plan.tokens["bf16"], plan.tokens["fp8"])]
    notes = [f"{backend} keeps {count}" for backend, count in layers.items() if backend != BACKEND_NAME]
    notes += [] if plan.tokens["fp8"] else ["vLLM has no FP8 cache for it"]
    return [*opening, share, f"{tokens / 1e6:.2f} M", *gains, "; ".join(notes)]


def main() -> None:
    listed, rows = tomllib.loads(MODELS.read_text()), []
    for name, model in listed["models"].items():
        config, flags = model["config"], model.get("flags", "")
        if quantization := model.get("quantization"):
            config["quantization_config"] = listed["quantizations"][quantization]
            name += f" ({quantization.upper()})"
        rows.append(row(name, flags, plan_model(config, flags)))
        print(*rows[-1], sep=" | ", file=sys.stderr)
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in [HEADINGS, ["---"] * len(HEADINGS), *rows])
    PAGE.write_text(re.sub(r"(^\|.*\n)+", lambda _: table, PAGE.read_text(), count=1, flags=re.MULTILINE))


if __name__ == "__main__":
    main()
