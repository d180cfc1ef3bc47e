from types import SimpleNamespace

import torch
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend

from fp4_backend.common.background import await_kernels, compile_kernels_of
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import as_rows
from fp4_backend.common.scoring import Scoring


class Recorder:
    """Stands for a Triton kernel of (rows, free, cap, SIZE), which is not specialised on `free`."""

    def __init__(self):
        self.compiled_for, self.launches = [], []
        self.params = [
            SimpleNamespace(num=number, name=name, is_constexpr=name == "SIZE", do_not_specialize=name == "free")
            for number, name in enumerate(["rows", "free", "cap", "SIZE"])
        ]
        self.launch = Relauncher(self)

    def warmup(self, *arguments, grid, **settings):
        variant = len(self.compiled_for)
        self.compiled_for.append(arguments)
        return {(7, 1, 1): lambda *given: self.launches.append((variant, given[1:]))}

    def run(self, tensor=None, free=5, cap=None, size=64, warps=4, device="cuda:0"):
        rows = as_rows(torch.zeros(4, 2, 96) if tensor is None else tensor)
        self.launch((7,), torch.device(device), rows, free, cap, SIZE=size, num_warps=warps)
        return self.launches[-1]


def test_a_variant_is_relaunched_only_where_triton_would_choose_it():
    kernel, rows = Recorder(), torch.zeros(4, 2, 96)
    assert kernel.run() == (0, (5, None, 64))
    assert kernel.run(torch.zeros(9, 2, 64), free=16) == (0, (16, None, 64))
    others = [
        {"tensor": tensor} for tensor in (rows[..., 1:], rows.half(), torch.zeros(4, 2, 65), rows.new_zeros(4, 2, 1))
    ]
    others += [{"cap": 3.0}, {"free": None}, {"size": 128}, {"warps": 8}, {"device": "cuda:1"}]
    for variant, other in enumerate(others, 1):
        assert kernel.run(**other)[0] == kernel.run(**other)[0] == variant


def test_a_warm_up_only_compiles():
    kernel = Recorder()
    compile_kernels_of(
        lambda: kernel.launch((7,), torch.device("cuda:0"), as_rows(torch.zeros(4, 2, 96)), 5, None, SIZE=64)
    )
    assert (len(kernel.compiled_for), kernel.launches) == (1, [])
    assert kernel.run()[1] == (5, None, 64)
    await_kernels()


def test_one_variant_serves_every_window_and_alignment_in_a_tuple():
    kernel, sinks = Recorder(), torch.zeros(9)
    for window, given in (1, sinks), (128, sinks[1:]), (77, sinks):
        scoring = Scoring(1.0, window, sinks=given).args
        variant, (launched, *_) = kernel.run(free=scoring)
        assert variant == 0
        assert launched is scoring
    types, hints = native_specialize_impl(BaseBackend, kernel.compiled_for[0][1], False, False, False)
    assert tuple(types) == ("fp32", "i32", "constexpr", "constexpr", "*fp32")
    assert not any(hints)

    others = [{}, {"sinks": sinks.half()}, {"slopes": sinks}, {"sinks": sinks, "soft_cap": 30.0}]
    assert [kernel.run(free=Scoring(1.0, **other).args)[0] for other in others] == [1, 2, 3, 4]
