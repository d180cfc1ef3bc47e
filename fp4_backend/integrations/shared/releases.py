"""Which releases of an engine the plugin can run in."""

from collections.abc import Sequence
from importlib import metadata

from packaging.specifiers import Specifier

from fp4_backend.options import BACKEND_NAME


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
