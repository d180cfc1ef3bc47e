"""Signals and closed pipes as exceptions, so that a command saves its results and stops its engines."""

import os
import signal
import sys
from collections.abc import Callable


def run_to_an_end(command: Callable[[], int]) -> int:
    """Its exit status, which after a signal is a shell's: 128 and the signal's number."""
    # One that is ignored stays so, as under nohup.
    caught = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, _interrupt)
    try:
        status = command()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt as interruption:
        return 128 + (interruption.args or [signal.SIGINT])[0]
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            for stream in sys.stdout, sys.stderr:  # or Python fails again as it flushes them
                os.dup2(nowhere.fileno(), stream.fileno())
        return 128 + signal.SIGPIPE
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)
