"""Cache capacity, prefill and decode for Llama-3.1-8B's shape, as JSON. `fp4-backend bench serve` does more."""

import argparse
import json
import sys
from dataclasses import asdict

from fp4_backend.bench.backends import BACKENDS
from fp4_backend.bench.serve import ServeSettings, bench_serve
from fp4_backend.bench.shapes import EngineShape
from fp4_backend.cli.arguments import positive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["fp4", "bf16", "flashinfer-fp8"])
    parser.add_argument("--requests", type=positive, default=32)
    parser.add_argument("--context", type=positive, default=8192)
    arguments = parser.parse_args()
    shape, report = EngineShape(arguments.requests, arguments.context), {}
    try:
        for backend, result in bench_serve(ServeSettings([shape], backends=arguments.backends)):
            print(result.render(backend), file=sys.stderr)
            if found := result.shapes.get(str(shape)):
                report[backend] = {"cache_tokens": result.cache_tokens, **asdict(found)}
    except ValueError as error:
        sys.exit(str(error))
    print(json.dumps(report, indent=2))
    sys.exit(set(report) != set(arguments.backends))


if __name__ == "__main__":
    main()
