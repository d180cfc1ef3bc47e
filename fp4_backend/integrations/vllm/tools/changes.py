"""What another vLLM changes of the internals that we use: `scripts/vllm-changes`. It reads source, and runs none."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from fp4_backend.integrations.vllm import names

_LAYER_CLASS = re.compile(r"^class (\w+)\([^)]*\b(?:Attention|MLAAttention|AttentionLayerBase)\b", re.MULTILINE)


def compare(old: Path, new: Path, watched: Iterable[str], used: set[str]) -> Iterator[str]:
    """Of two folders that hold a `vllm`. A class's members count if we use their names; new fields always do."""
    for path in sorted(watched):
        before, after = _find(old, path), _find(new, path)
        if isinstance(before, ast.ClassDef) and isinstance(after, ast.ClassDef):
            was, now = _definitions(before), _definitions(after)
            fields = {name for name in now.keys() - was.keys() if isinstance(now[name], ast.AnnAssign)}
            for member in sorted((was.keys() | now.keys()) & used | fields):
                yield from _difference(f"{path}.{member}", was.get(member), now.get(member))
        else:
            yield from _difference(path, before, after)
    for layer in sorted(_layer_classes(new) - _layer_classes(old)):
        yield f"new layer  {layer}"


def _difference(path: str, before: ast.AST | None, after: ast.AST | None) -> Iterator[str]:
    if before is None or after is None:
        if before is not after:
            yield f"{'added' if after else 'gone':10} {path}"
    elif _code(getattr(before, "args", None)) != _code(getattr(after, "args", None)):
        yield f"signature  {path}"
    elif _code(before) != _code(after):
        yield f"changed    {path}"


def _code(node: ast.AST | None) -> str | None:
    return None if node is None else ast.dump(node)


def _find(root: Path, path: str) -> ast.AST | None:
    """Follows re-exports."""
    module, _, name = path.rpartition(".")
    folder = root.joinpath(*module.split("."))
    file = folder / "__init__.py" if folder.is_dir() else folder.with_suffix(".py")
    if not file.exists():
        return None
    if found := _definitions(_parse(file)).get(name):
        return found
    for node in (node for node in ast.walk(_parse(file)) if isinstance(node, ast.ImportFrom)):
        package = module if folder.is_dir() else module.rpartition(".")[0]
        for alias in node.names:
            if (alias.asname or alias.name) in (name, "*"):
                source = resolve_name("." * node.level + (node.module or ""), package)
                if source != module and (found := _find(root, f"{source}.{alias.name.replace('*', name)}")):
                    return found
    return None


@cache
def _parse(file: Path) -> ast.Module:
    """Without docstrings."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_docstring(line)]
    return tree


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _definitions(scope: ast.Module | ast.ClassDef) -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {}
    for node in scope.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = node
    return found


def _layer_classes(root: Path) -> set[str]:
    files = (root / "vllm").rglob("*.py")
    return {
        f"{file.relative_to(root)}: {name}" for file in files for name in _LAYER_CLASS.findall(file.read_text("utf-8"))
    }


def watched_names() -> set[str]:
    tables = names.MODULES | names.GPU_MODULES | names.MLA_PEER_MODULES
    return {f"{module}.{name}" for name, module in tables.items() if module != "vllm"} | set(names.REACHED_INDIRECTLY)


def installed_folder() -> Path:
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        sys.exit("vLLM is not installed; run scripts/install")
    return Path(spec.origin).parents[1]


def main(other: Path) -> int:
    if not (other / "vllm").is_dir():
        sys.exit(f"{other} holds no folder vllm; give a checkout of vLLM, or a release")
    sources = Path(names.__file__).parent.rglob("*.py")
    used = {word for file in sources for word in re.findall(r"\w+", file.read_text("utf-8"))}
    lines = list(compare(installed_folder(), other, watched_names(), used))
    print("\n".join(lines) or "Nothing that we use has changed.")
    return 1 if lines else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
