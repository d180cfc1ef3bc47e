"""Repeating one layer's kernel launches for the layers that are like it, with only the pointers changed.

Checking tensors, choosing kernels and building their arguments costs the host several times the launches themselves.
So the first call with a signature runs in full and is recorded, and later ones replay it. A call that does anything on
the GPU but allocate and launch through `Relauncher`, such as a copy, is never replayed.
"""

import copy
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default)
_MOST_RECORDINGS = 256


class Operands(NamedTuple):
    """The tensors that may differ between calls, and all else about them that a launch could depend on."""

    tensors: tuple[torch.Tensor, ...]
    signature: Hashable


def fixed_operands(*values: Any) -> Operands:
    """Of values that outlast a call, and of their fields. Equal signatures become one object, which hashes quickly."""
    tensors: list[torch.Tensor] = []

    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return _traits(value)
        if is_dataclass(value):
            return type(value), *[describe(getattr(value, each.name)) for each in fields(value)]
        return value

    token = _token(tuple(map(describe, values)))
    return Operands(tuple(tensors), token)


@cache
def _token(signature: Hashable) -> object:
    return object()


def _traits(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Replays(threading.local):
    """Recordings by signature. Whatever else their calls read, such as a step's plans, must be the same in all."""

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}

    def run(
        self,
        call: Callable[[], object],
        fixed: Sequence[Operands],
        given: Sequence[torch.Tensor | None],
        *how: Hashable,
    ) -> None:
        """`call` reads and writes `fixed` and `given`, and `how` names any other way in which calls differ."""
        tensors = [tensor for each in fixed for tensor in each.tensors]
        tensors += [tensor for tensor in given if tensor is not None]
        addresses = [tensor.data_ptr() for tensor in tensors]
        # Kernels are compiled for an alignment, and launchers copy a tensor that is also the output.
        if not tensors[0].is_cuda or math.gcd(16, *addresses) != 16 or len(set(addresses)) < len(addresses):
            call()
            return
        signature = how, *[each.signature for each in fixed], *[tensor is None or _traits(tensor) for tensor in given]
        recording = self.recordings.get(signature)
        if recording is None:
            with Recording(tensors) as recording:
                call()
            if len(self.recordings) == _MOST_RECORDINGS:
                self.recordings.clear()
            self.recordings[signature] = recording
        elif recording.is_whole:
            recording.replay(addresses)
        else:
            call()


APPENDS = Replays()  # an append by itself reads nothing of a step but its slots


class _Address(list[int]):
    """Stands for the tensor of a TMA descriptor."""

    def data_ptr(self) -> int:
        return self[0]


@dataclass
class _Launch:
    """A buffer is the number of an operand or, after those, of scratch memory."""

    run: Callable[..., None]
    arguments: list[Any] = field(default_factory=list)
    pointers: list[tuple[list[Any], int, int, int]] = field(default_factory=list)  # where, index, buffer, offset
    allocates: list[tuple[int, int]] = field(default_factory=list)  # buffer, bytes
    frees: list[int] = field(default_factory=list)


class _Active(threading.local):
    recording: "Recording | None" = None


active = _Active()


class Recording(TorchDispatchMode):
    """It keeps no operand or scratch memory alive.

    A replay allocates the latter anew, and frees it after the last launch that has it among its arguments.
    """

    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.is_whole = True  # false if the call did more than is recorded
        self._device = operands[0].device
        self._launches: list[_Launch] = []
        self._operands = {tensor.data_ptr(): buffer for buffer, tensor in enumerate(operands)}
        self._operand_storages = set(map(_storage, operands))
        self._scratch: dict[int, int] = {}  # the latest buffer at each address
        self._sizes: dict[int, int] = {}
        self._last_users: dict[int, _Launch] = {}
        self._constants: list[torch.Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first recording imports it

    def __enter__(self) -> "Recording":
        active.recording = self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        active.recording = None
        for buffer, launch in self._last_users.items():
            launch.frees.append(buffer)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in _ALLOCATIONS:
            buffer = self._scratch[result.data_ptr()] = len(self._operands) + len(self._sizes)
            self._sizes[buffer] = result.nbytes
        else:
            views = [result] if isinstance(result, torch.Tensor) else result
            self.is_whole &= func.is_view and all(_storage(view) == _storage(args[0]) for view in views)
        return result

    def add(self, run: Callable[..., None], arguments: Sequence[Any]) -> None:
        launch = _Launch(run)
        launch.arguments = self._bind(launch, arguments)
        self._launches.append(launch)

    def _bind(self, launch: _Launch, arguments: Sequence[Any]) -> list[Any]:
        """Triton takes lists for tuples, and addresses for tensors."""
        bound = list(arguments)
        for index, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor):
                self._point(launch, bound, index, argument)
            elif isinstance(argument, tuple):
                bound[index] = self._bind(launch, argument)
            elif hasattr(argument, "block_shape"):
                descriptor = bound[index] = copy.copy(argument)
                descriptor.base = _Address([0])
                self._point(launch, descriptor.base, 0, argument.base)
        return bound

    def _point(self, launch: _Launch, where: list[Any], index: int, tensor: torch.Tensor) -> None:
        address, storage = tensor.data_ptr(), _storage(tensor)
        where[index] = address
        if not address:
            return
        if (buffer := self._scratch.get(storage)) is not None:
            if buffer not in self._last_users:
                launch.allocates.append((buffer, self._sizes[buffer]))
            self._last_users[buffer] = launch
            launch.pointers.append((where, index, buffer, address - storage))
        elif address in self._operands:
            launch.pointers.append((where, index, self._operands[address], 0))
        elif storage in self._operand_storages:  # queries, keys and values may share one, so whose part is it?
            self.is_whole = False
        else:
            self._constants.append(tensor)

    def replay(self, addresses: list[int]) -> None:
        addresses, scratch = addresses + [0] * len(self._sizes), {}
        for launch in self._launches:
            for buffer, size in launch.allocates:
                scratch[buffer] = torch.empty(size, dtype=torch.uint8, device=self._device)
                addresses[buffer] = scratch[buffer].data_ptr()
            for where, index, buffer, offset in launch.pointers:
                where[index] = addresses[buffer] + offset
            launch.run(*launch.arguments)
            for buffer in launch.frees:
                del scratch[buffer]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
