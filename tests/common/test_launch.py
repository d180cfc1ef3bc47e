from types import SimpleNamespace

import torch

from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import as_rows


class Recorder:
    """Stands for a Triton kernel of (rows, length, cap, SIZE), or for one compiled variant of it."""

    def __init__(self, launches, variant=None):
        self.launches, self.variant = launches, variant
        self.params = [
            SimpleNamespace(num=number, name=name, is_constexpr=name == "SIZE", do_not_specialize=name == "length")
            for number, name in enumerate(["rows", "length", "cap", "SIZE"])
        ]

    def __getitem__(self, grid):
        def launch(*arguments, **settings):
            self.launches.append((self.variant, grid, arguments[1:]))
            return Recorder(self.launches, variant=len(self.launches))

        return launch


def test_a_variant_is_relaunched_only_where_triton_would_choose_it():
    launches, rows = [], torch.zeros(4, 2, 96)
    launch = Relauncher(Recorder(launches))

    def run(tensor=rows, length=5, cap=None, size=64, warps=4, device="cuda:0"):
        launch((7,), torch.device(device), as_rows(tensor), length, cap, SIZE=size, num_warps=warps)
        return launches[-1]

    assert run() == (None, (7,), (5, None))
    assert run(torch.zeros(9, 2, 64), length=16) == (1, (7, 1, 1), (16, None, 64))
    others = [
        {"tensor": tensor} for tensor in (rows[..., 1:], rows.half(), torch.zeros(4, 2, 65), rows.new_zeros(4, 2, 1))
    ]
    for other in [*others, {"cap": 3.0}, {"length": None}, {"size": 128}, {"warps": 8}, {"device": "cuda:1"}]:
        assert run(**other)[0] is None
        assert run(**other)[0] == len(launches) - 1
