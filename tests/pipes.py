import os
from contextlib import contextmanager, redirect_stderr, redirect_stdout


@contextmanager
def closed_pipe():
    """As after `| head`."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as out, open(os.devnull, "w") as err, redirect_stdout(out), redirect_stderr(err):
        yield
