"""Spares Triton's interpreter work that changes no result, and is most of a kernel test's time."""

from dataclasses import replace

import numpy as np
from triton.runtime import interpreter


def install():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its assertions are dropped outside debug mode
    _patch_the_language_once_a_launch()
    _reduce_whole_slices()


def _patch_the_language_once_a_launch():
    launch, call, patched_modules = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_afresh(self, *arguments, **options):
        patched_modules.clear()
        return launch(self, *arguments, **options)

    def call_directly(self, *arguments, **options):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*arguments, **options)
        patched_modules.add(self.fn.__module__)
        return call(self, *arguments, **options)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call_directly


def _reduce_whole_slices():
    """A custom reduction is otherwise called for each element."""
    by_element = interpreter.ReduceOps.generic_reduce

    def by_slice(self, tensors):
        if len(tensors) > 1 or self.axis is None or self.keep_dims or len(tensors[0].shape) == 1:
            return by_element(self, tensors)
        (tensor,) = tensors
        total, *rest = (self.to_tensor(part, tensor.dtype) for part in np.moveaxis(tensor.handle.data, self.axis, 0))
        for part in rest:
            total = self.combine_fn.fn(total, part)
        return [total]

    interpreter.ReduceOps.generic_reduce = by_slice
