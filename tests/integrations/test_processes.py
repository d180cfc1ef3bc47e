"""However a command ends, its engines and their workers end too. Here an engine is a job that waits."""

import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from operator import getitem
from pathlib import Path

import pytest

from fp4_backend.cli.endings import run_to_an_end
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools.processes import run_in_processes


def endless_engine():
    worker = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
    print(os.getpid(), worker.pid, flush=True)
    worker.wait()


def command(kind):
    names.LLM_MODULE = "json"  # spares importing vLLM
    jobs = {"endless": endless_engine}
    if kind == "failures":
        jobs = {"dies": partial(os._exit, 9), "refuses": partial(int, "x"), "breaks": partial(getitem, {}, 0)}
    with closing(run_in_processes(jobs | {"quick": partial(abs, -7)}, together=True, remedy="buy more")) as outcomes:
        for label, outcome in outcomes:
            print("a job has ended", flush=True)
            sys.stdin.read()  # until the test lets it go on
            print(label, outcome, flush=True)
    return 0


def start(kind):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    arguments = [sys.executable, "-m", "tests.integrations.test_processes", kind]
    return subprocess.Popen(arguments, cwd=Path(__file__).parents[2], text=True, **pipes)


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL", "SIGPIPE"])
def test_no_engine_outlives_the_command(ending):
    with start("endless") as process:
        started = [*map(int, process.stderr.readline().split())]
        try:
            assert process.stdout.readline() == "a job has ended\n"
            if ending == "SIGPIPE":
                process.stdout.close()
            else:
                process.send_signal(signal.Signals[ending])
            _, errors = process.communicate(timeout=120)
        except BaseException:
            for pid in *started, process.pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise
    assert len(started) == 2  # both held stderr open, so its end was theirs
    assert "Traceback" not in errors
    assert process.returncode == (-9 if ending == "SIGKILL" else 128 + signal.Signals[ending])


def test_a_failure_costs_no_other_job_its_result():
    out, _ = start("failures").communicate("")
    assert sorted(out.splitlines()[1::2]) == [
        "breaks the breaks engine failed: 0",
        "dies the dies engine's process died; if memory ran out, buy more",
        "quick 7",
        "refuses invalid literal for int() with base 10: 'x'",
    ]


def test_a_signal_that_is_ignored_stays_so():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert run_to_an_end(lambda: signal.raise_signal(signal.SIGHUP) or 0) == 0
    finally:
        signal.signal(signal.SIGHUP, before)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it, and nohup SIGHUP
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.exit(run_to_an_end(partial(command, sys.argv[1])))
