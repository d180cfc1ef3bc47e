"""Runs the launchers of a Hopper GPU on CPU tensors, and lists their launches instead of making them."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp4_backend.common import replay
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher

HOPPER = DeviceInfo("NVIDIA H200", (9, 0), 132, 227 << 10)


@contextmanager
def mock_gpu():
    """Gives a list of (kernel, grid, arguments), where each tensor is its address."""
    launches = []

    def run(kernel, grid, *arguments):
        launches.append((kernel.__name__, grid, addresses_in(arguments)))

    def launch(relauncher, grid, device, *arguments, **settings):
        run(relauncher.kernel, grid, *arguments, *settings.values())
        if replay.active.recording is not None:
            replay.active.recording.add(partial(run, relauncher.kernel, grid), (*arguments, *settings.values()))

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Relauncher, "__call__", launch))
        stack.enter_context(mock.patch("fp4_backend.common.device.describe", return_value=HOPPER))
        for name, value in ("is_cuda", True), ("is_cpu", property(lambda tensor: not replay.active.recording)):
            stack.enter_context(mock.patch.object(torch.Tensor, name, value, create=True))
        yield launches


def addresses_in(argument):
    if hasattr(argument, "block_shape"):
        return [argument.base.data_ptr(), *argument.shape, *argument.strides]
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, tuple | list):
        return [addresses_in(member) for member in argument]
    return getattr(argument, "value", argument)


class Arena(TorchDispatchMode):
    """Allocates by size, so that equal calls get their scratch memory at equal addresses."""

    def __init__(self):
        super().__init__()
        self.blocks, self.taken = {}, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "empty" not in func.__name__ or not result.numel():
            return result
        number = self.taken[result.nbytes] = self.taken.get(result.nbytes, 0) + 1
        block = self.blocks.setdefault((result.nbytes, number), result)
        return block.flatten().view(result.dtype).view(result.shape)

    @contextmanager
    def afresh(self):
        self.taken.clear()
        with self:
            yield
