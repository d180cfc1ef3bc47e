"""The report on another vLLM's internals."""

from fp4_backend.integrations.vllm.tools import changes

OLD = '''
class Runner:
    """Runs."""
    size: int = 1
    def step(self, batch): return 1
    def load(self): return 1
    def stop(self): return 1
    def unused(self): return 1
    def reworded(self):
        """One."""
def helper(): pass
'''
NEW = '''
class Runner:
    size: int = 1
    mask: object = None
    def step(self, batch, fast): return 1
    def load(self): return 2
    def unused(self): return 2
    def reworded(self):
        """Two."""
class Looped(nn.Module, AttentionLayerBase): pass
'''


def test_changes_to_what_we_use_are_reported_and_no_others(tmp_path):
    for release, module, source in ("old", "runner", OLD), ("new", "moved", NEW):
        (package := tmp_path / release / "vllm").mkdir(parents=True)
        (package / "__init__.py").write_text(f"from .{module} import Runner, helper")
        (package / f"{module}.py").write_text(source)
    used = {"size", "step", "load", "stop", "reworded"}
    lines = changes.compare(tmp_path / "old", tmp_path / "new", ["vllm.Runner", "vllm.helper"], used)
    assert [line.split(maxsplit=1) for line in lines] == [
        ["changed", "vllm.Runner.load"],
        ["added", "vllm.Runner.mask"],
        ["signature", "vllm.Runner.step"],
        ["gone", "vllm.Runner.stop"],
        ["gone", "vllm.helper"],
        ["new", "layer  vllm/moved.py: Looped"],
    ]


def test_every_watched_name_is_found_in_the_installed_source():
    assert [path for path in changes.watched_names() if not changes._find(changes.installed_folder(), path)] == []
