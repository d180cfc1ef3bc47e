"""Runs each engine in a process of its own, forked from one that has already spent the time to import it."""

import gc
import json
import os
import signal
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path

_CPU_MODULES = [
    "vllm.entrypoints.common.cli_args",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.layers.quantization.online.base",
    "tests.integrations.features.checkpoints",
]


class Engines:
    def __init__(self, folder, environment, engine="vllm"):
        self.folder, self.count = folder, 0
        self.server = subprocess.Popen(
            [sys.executable, "-m", __spec__.name, engine],
            env={**environment, "OMP_NUM_THREADS": "1"},  # a child would wait for threads that no fork copies
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, session, variables=None, **arguments):
        """What the function `session` returns in a process with these environment variables, and its log."""
        self.count += 1
        report, log = (self.folder / f"{self.count}.{suffix}" for suffix in ("json", "log"))
        order = [session.__module__, session.__name__, arguments, variables or {}, report, log]
        print(json.dumps(order, default=str), file=self.server.stdin, flush=True)
        assert self.server.stdout.readline(), "the process that forks engines has ended"
        assert report.exists(), log.read_text()[-8000:]
        return {**json.loads(report.read_text()), "log": log.read_text()}

    def close(self):
        self.server.communicate()


def _import_vllm():
    import_module("vllm.entrypoints.llm")
    if os.environ["FP4_BACKEND_CPU"] == "1":  # on a GPU these could start CUDA, which does not survive a fork
        for module in _CPU_MODULES:
            import_module(module)
        import_module("tests.quick_interpreter").install()
        gc.unfreeze = lambda: None  # a shutdown calls it to free GPU memory, and then collects for seconds


def serve(engine):
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _import_vllm() if engine == "vllm" else import_module("tests.integrations.sglang.serving")
    gc.freeze()  # or each of vLLM's collections walks through all of that
    for line in sys.stdin:
        if not (child := os.fork()):
            _run_and_exit(*json.loads(line))
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.killpg(child, signal.SIGKILL)  # the processes that its engine started
        os.waitpid(child, 0)
        print("done", file=replies, flush=True)


def _run_and_exit(module, session, arguments, variables, report, log):
    try:
        os.setpgid(0, 0)
        os.environ.update(variables)
        with open(log, "w") as file:
            for stream in sys.stdout, sys.stderr:
                os.dup2(file.fileno(), stream.fileno())
        Path(report).write_text(json.dumps(getattr(import_module(module), session)(**arguments)))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1])
