"""What our commands show of an engine's log: its errors, and our own warnings."""

import logging
import os

_QUIET = {"VLLM_CONFIGURE_LOGGING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}


def quieten() -> None:
    """Unless the user has chosen. vLLM's own set-up has one level for all, and resets ours at each start."""
    if os.environ.keys().isdisjoint([*_QUIET, "VLLM_LOGGING_CONFIG_PATH"]):
        os.environ.update(_QUIET)
        os.environ.setdefault("FLASHINFER_LOGGING_LEVEL", "warning")
    _set_levels()


def is_debugging() -> bool:
    return os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"


def _set_levels() -> None:
    """With no handler, Python prints to stderr whatever passes these."""
    if _QUIET.items() <= os.environ.items():
        logging.getLogger("vllm").setLevel(logging.ERROR)
        logging.getLogger("vllm.fp4_backend").setLevel(logging.WARNING)


_set_levels()  # in an engine's process, which inherits only the environment
