"""Launching kernels cheaply: again without Triton's look-up, and while the kernel before still runs."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from triton import FutureKernel
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import MockTensor

from fp4_backend.common import background, replay


class Relauncher:
    """Tells a kernel's variants apart by all that Triton could specialise it on, and more.

    It also applies `do_not_specialize` to the members of a flat named tuple, which Triton would specialise anyway.
    Every kernel of a layer goes through one, or a replay would leave it out.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.compiled: dict[Hashable, Any] = {}
        parameters = getattr(kernel, "params", [])
        self.interpreted = not parameters
        self.constants = [parameter.name for parameter in parameters if parameter.is_constexpr]
        self.specialised = [parameter.num for parameter in parameters if not parameter.do_not_specialize]
        self.specialised = self.specialised[: len(self.specialised) - len(self.constants)]
        self.unspecialised = [parameter.num for parameter in parameters if parameter.do_not_specialize]

    def __call__(self, grid: tuple[int, ...], device: torch.device, *arguments: Any, **settings: Any) -> None:
        """Constants come last and by name. An unspecialised argument is None or of one type; integers fit 32 bits."""
        if self.interpreted:
            self.kernel[grid](*arguments, **settings)
            return
        if background.is_compiling():
            self._compile(grid, arguments, settings)
            return
        kinds = _kinds([arguments[number] for number in self.unspecialised])
        variant = device, kinds, _traits([arguments[number] for number in self.specialised]), *settings.values()
        if (compiled := self.compiled.get(variant)) is None:
            compiled = self._compile(grid, arguments, settings)
            compiled = self.compiled[variant] = compiled.result() if isinstance(compiled, FutureKernel) else compiled
        grid, arguments = (*grid, 1, 1)[:3], (*arguments, *[settings[name] for name in self.constants])
        compiled[grid](*arguments)
        if replay.active.recording is not None:
            replay.active.recording.add(_without_hooks(compiled, grid), arguments)

    def _compile(self, grid: tuple[int, ...], arguments: Any, settings: dict[str, Any]) -> Any:
        stand_ins = list(arguments)
        for number in self.unspecialised:
            if isinstance(arguments[number], tuple):
                stand_ins[number] = arguments[number]._make(map(_stand_in, arguments[number]))
        return self.kernel.warmup(*stand_ins, grid=grid, **settings)


def _without_hooks(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`compiled[grid]`, less what it does for Triton's own profiler, which takes as long as the rest."""
    driver, run = triton.runtime.driver.active, compiled.run
    stream_of, device = driver.get_current_stream, driver.get_current_device()
    kernel = compiled.function, compiled.packed_metadata, None, None, None
    return lambda *arguments: run(*grid, stream_of(device), *kernel, *arguments)


class _Unaligned(MockTensor):
    @staticmethod
    def data_ptr() -> int:
        return 1


def _stand_in(member: Any) -> Any:
    """A value of the same type from which Triton learns nothing: neither 1 nor a multiple of 16."""
    if isinstance(member, torch.Tensor):
        return _Unaligned(member.dtype)
    return 3 if type(member) is int else member


def _kinds(arguments: Iterable[Any]) -> tuple[object, ...]:
    kinds: list[object] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            kinds += [getattr(member, "dtype", member is None) for member in argument]
        else:
            kinds.append(argument is None)
    return tuple(kinds)


def _traits(arguments: Iterable[Any]) -> tuple[object, ...]:
    traits: list[object] = []
    for argument in arguments:
        if isinstance(argument, int):
            traits += argument == 1, argument % 16 == 0, argument >> 31
        elif isinstance(argument, tuple):
            traits += _traits(argument)
        elif isinstance(argument, torch.Tensor):
            traits += argument.dtype, argument.data_ptr() % 16 == 0
        elif isinstance(argument, TensorDescriptor):
            traits += argument.base.dtype, *argument.block_shape
        elif isinstance(argument, tl.constexpr):
            traits.append(argument.value)
        else:
            traits.append(type(argument))
    return tuple(traits)


@triton.jit
def follow_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """The next kernel may start only after the wait, so that it can read at once what came before this one."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
