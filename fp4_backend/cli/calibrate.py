"""`fp4-backend calibrate`."""

import argparse
import json
import os
import shlex
from typing import Any

from fp4_backend.cli import arguments as kinds
from fp4_backend.evals.settings import MIN_SAMPLE_LENGTH
from fp4_backend.options import BACKEND_NAME, OPTIONS_KEY

_LENGTH = 1024
_GPU_SAMPLES, _CPU_SAMPLES = 16, 2


def add_command(commands: Any) -> None:
    parser = commands.add_parser("calibrate", help="measure smoothing scales on text, and write them to a file")
    kinds.add_model_flags(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=kinds.output_path(".safetensors"),
        default="fp4-calibration.safetensors",
        metavar="PATH",
        help="default: %(default)s",
    )
    parser.add_argument("--force", action="store_true", help="replace a calibration file that is already there")
    parser.add_argument(
        "--samples", type=kinds.positive, help=f"default: {_GPU_SAMPLES}, {_CPU_SAMPLES} in the CPU mode"
    )
    parser.add_argument("--length", type=kinds.token_count, help=f"tokens in each (default: {_LENGTH})")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.length and arguments.length < MIN_SAMPLE_LENGTH:
        raise ValueError(f"--length must be at least {MIN_SAMPLE_LENGTH}")
    from fp4_backend.evals import samples
    from fp4_backend.integrations.vllm.tools import local
    from fp4_backend.smoothing.calibration import holds_calibration

    output = arguments.output
    if output.exists() and not holds_calibration(output):
        raise ValueError(f"{str(output)!r} exists and is no calibration file; choose another --output")
    if output.exists() and not arguments.force:
        raise ValueError(f"{str(output)!r} exists; pass --force to replace it, or choose another --output")
    if os.path.realpath(output.parent) == os.path.realpath(arguments.model):
        raise ValueError("vLLM would load a file in the model's folder as weights; choose an --output elsewhere")
    text = samples.Text(arguments.text)
    memory = local.prepare(arguments.model, "MODEL")
    model = local.describe_model(arguments.model, arguments.engine_args)
    if model.is_mla:
        raise ValueError("MLA models are smoothed by the probe, and take no calibration file; serve it as it is")
    if (arguments.length or 0) > model.max_length:
        raise ValueError(f"--length {arguments.length} is beyond the model's {model.max_length} tokens; lower it")
    length = min(arguments.length or _LENGTH, model.max_length - 1)  # the engine generates one more
    count = arguments.samples or (_GPU_SAMPLES if local.uses_gpu() else _CPU_SAMPLES)
    texts = samples.cut_samples(model, text.take(model, count * length), count, length)

    from fp4_backend.integrations.vllm.tools.calibrate import calibrate

    calibration = calibrate(arguments.model, texts, memory, arguments.engine_args)
    calibration.save(output)
    options = json.dumps({OPTIONS_KEY: {"smoothing": str(output.resolve())}})
    print(f"Measured {len(calibration.scales)} layers on {sum(map(len, texts))} tokens. Serve with:")
    print(
        shlex.join(
            ["vllm", "serve", arguments.model, "--attention-backend", BACKEND_NAME, "--additional-config", options]
        )
    )
    return 0
