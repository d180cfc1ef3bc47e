"""Which releases of an engine the plugin can run in."""

from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import NamedTuple

from packaging.specifiers import Specifier

from fp4_backend.options import BACKEND_NAME


class Plugin(NamedTuple):
    """How an engine finds the backend, for `fp4-backend doctor`."""

    engine: str
    version_problem: Callable[[], str | None]
    module: str  # of the entry points
    groups: tuple[str, str]  # the backend's, and the CPU mode's
    allow_list: str  # the variable that limits the engine's plugins
    first_imports: Mapping[str, str]  # modules, and what to call each


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release_problem(engine: str, installed: str | None, supported: Sequence[str]) -> str | None:
    """Why the installed engine cannot run the backend, with the remedy."""
    if installed and any(Specifier(f"=={release}.*").contains(installed, prereleases=True) for release in supported):
        return None
    found = f"{engine} {installed} is installed" if installed else f"{engine} is not installed"
    remedy = f"Run: pip install '{engine.lower()}=={supported[-1]}.*'"
    return f"{BACKEND_NAME} needs {engine} {' or '.join(supported)}, but {found}. {remedy}"
