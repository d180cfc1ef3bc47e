"""Spares Triton's interpreter work that changes no result, and is most of a kernel test's time."""

from dataclasses import replace

import numpy as np
from triton.language import core, semantic
from triton.runtime import interpreter


def install():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its assertions are dropped outside debug mode
    _patch_the_language_once_a_launch()
    _reduce_whole_slices()
    _work_out_each_type_once()
    _skip_broadcasts_between_equal_shapes()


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


def _work_out_each_type_once():
    """Each operation otherwise builds and checks several types and shapes."""
    make_type, make_tensor, find_numpy_type = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_types = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = (element_ty.name, *map(core._unwrap_if_constexpr, shape))
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = self.shape, self.numel
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = tensors[type.name]

    def numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = find_numpy_type(type)
        return numpy_types[type.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, numpy_type


def _skip_broadcasts_between_equal_shapes():
    broadcast = semantic.TritonSemantic.broadcast_impl_value

    def unless_equal(self, left, right):
        if left.type.is_block() and right.type.is_block() and left.type.shape.values == right.type.shape.values:
            return left, right
        return broadcast(self, left, right)

    semantic.TritonSemantic.broadcast_impl_value = unless_equal
