"""Finds and replaces parameters' gradients, whatever form Paddle holds them in."""

from __future__ import annotations

import atexit
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, filterfalse, repeat
from typing import Any

import numpy as np
import paddle
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core
from paddle.base.layer_helper import LayerHelper

from paddle_ext._paddle import modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Mask, TensorList


def attributes(params: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Each one's `__dict__`. A program's values have none."""
    return list(map(getattr, params, repeat("__dict__"), repeat({})))


def of(params: Sequence[Tensor]) -> list[Tensor | None]:
    """In dynamic mode: Fleet's float32 `main_grad` where there is one, else the gradient."""
    grads = core.eager.get_all_grads(list(params))
    if any(map(operator.contains, own := attributes(params), repeat("main_grad"))):
        for i, main_grad in enumerate(map(dict.get, own, repeat("main_grad"))):
            if main_grad is not None:
                grads[i] = main_grad
    return grads


def has_main_grad(param: Tensor) -> bool:
    return hasattr(param, "main_grad")


def present(params: Iterable[Tensor]) -> tuple[TensorList, TensorList]:
    """In dynamic mode: the trainable parameters that have a gradient, and those gradients."""
    trainable = TensorList(filterfalse(operator.attrgetter("stop_gradient"), params))
    grads = TensorList(of(trainable))
    if not grads.others:
        return trainable, grads
    present = [grad is not None for grad in grads]
    return TensorList(compress(trainable, present)), TensorList(compress(grads, present))


def is_same(a: Tensor, b: Tensor) -> bool:
    """In dynamic mode, where each look at a gradient makes a new Python object for it."""
    if a is b or 0 in a.shape or a.is_selected_rows() or b.is_selected_rows():
        return a.is_selected_rows() == b.is_selected_rows()
    return bool(a.data_ptr() == b.data_ptr())


def are_own(params: Sequence[Tensor], grads: TensorList) -> Mask:
    """In dynamic mode: whether each has the memory of its parameter's gradient."""
    data = grads.facts().data
    return (data != 0) & (data == TensorList(of(params)).facts().data)


def zeros(param: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """They have the type of the other ranks' gradient, so that all round the mean alike."""
    is_wide = has_main_grad(param) or amp_global_state().use_master_grad
    dtype = "float32" if is_wide and "16" in storage.dtype_of(param) else param.dtype
    return paddle.zeros(param.shape if shape is None else shape, dtype)


def put(param: Tensor, grad: Tensor) -> None:
    """In dynamic mode, where `of` will find it. The tensor is shared, not copied."""
    if has_main_grad(param) and param._grad_ivar() is None:
        param.main_grad = grad if grad.dtype == paddle.float32 else grad.astype("float32")
    else:
        param._copy_gradient_from(grad)


def are_computed(grads: Sequence[Tensor]) -> list[bool]:
    """False for a gradient that is declared, but that nothing here gives a value."""
    if modes.is_dynamic():
        return [grad._is_initialized() or 0 in grad.shape for grad in grads]
    if not modes.is_legacy():
        return [grad.initialized() and not paddle.pir.is_fake_value(grad) for grad in grads]
    written = {
        name for block in modes.program().blocks for op in block.ops for name in op.output_arg_names
    }
    return [grad.name in written or grad.is_data or grad.persistable for grad in grads]


def are_sparse(grads: Sequence[Tensor]) -> list[bool]:
    if modes.is_dynamic():
        return list(map(paddle.Tensor.is_selected_rows, grads))
    if modes.is_legacy():
        return [grad.type == core.VarDesc.VarType.SELECTED_ROWS for grad in grads]
    return [grad.is_selected_row_type() for grad in grads]


def densified(
    params: Sequence[Tensor], grads: Sequence[Tensor], stays_sparse: Callable[[Tensor], bool]
) -> Sequence[Tensor]:
    """Turns the gradients of sparse embeddings into dense ones."""
    if not any(sparse := are_sparse(grads)):
        return grads
    return [
        _dense(param, grad) if is_sparse and not stays_sparse(param) else grad
        for param, grad, is_sparse in zip(params, grads, sparse, strict=True)
    ]


def plain(params: Sequence[Tensor], grads: Sequence[Tensor]) -> TensorList:
    """In dynamic mode: the gradients, or copies that are dense and contiguous."""
    grads = TensorList.of(grads)
    if grads.facts().is_contiguous.all():
        return grads
    grads = densified(params, grads, lambda _: False)
    return TensorList(grad if grad.is_contiguous() else grad.detach().clone() for grad in grads)


def _dense(param: Tensor, grad: Tensor) -> Tensor:
    """Paddle's `add_n` takes no sparse half gradient on the CPU."""
    is_half = "16" in storage.dtype_of(grad)
    dense = paddle.zeros(param.shape, grad.dtype if is_half else param.dtype)
    if is_half and modes.is_dynamic():
        rows, sums = merged_rows(grad)
        return dense.index_put_((rows,), sums.astype(grad.dtype))
    if is_half and modes.is_legacy():
        inputs = {"Param": dense, "Grad": grad, "LearningRate": paddle.full([1], -1, "float32")}
        LayerHelper("sgd").append_op(type="sgd", inputs=inputs, outputs={"ParamOut": dense})
        return dense
    return paddle.add_n([dense, grad])


def merged_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """In dynamic mode: a sparse half gradient's distinct rows, and each one's sum in float32."""
    rows, places = np.unique(np.array(grad.rows(), np.int64), return_inverse=True)
    values = grad._get_tensor_from_selected_rows().astype("float32")
    sums = paddle.zeros([len(rows), *values.shape[1:]], "float32")
    return paddle.to_tensor(rows), sums.index_add_(paddle.to_tensor(places), 0, values)


@paddle.no_grad()
def fill(params: Sequence[Tensor], value: float = math.nan) -> None:
    for grad in of(params):
        if grad is not None and 0 not in grad.shape:
            paddle.assign(paddle.full_like(grad, value), grad)


class Hooks:
    """Calls `note(its id, the gradient)` before a parameter gets one. It keeps none alive."""

    def __init__(self, note: Callable[[int, Tensor], None]) -> None:
        self._note = note
        self._added: dict[int, _Hook] = {}

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if not (id(param) in self._added or param.stop_gradient):
                hook = _hooks.get(id(param))
                if hook is None or hook.param() is not param:
                    hook = _hooks[id(param)] = _Hook(param)
                hook.notes += (self._note,)
                self._added[id(param)] = hook

    def remove(self) -> None:
        while self._added:
            _, hook = self._added.popitem()
            hook.notes = tuple(note for note in hook.notes if note is not self._note)
            if not hook.notes:
                hook.remove()


class _Hook:
    """One for each parameter, since a call from Paddle costs more than those that follow it."""

    def __init__(self, param: Tensor) -> None:
        self.param, self._key = weakref.ref(param), id(param)
        self.notes: tuple[Callable[[int, Tensor], None], ...] = ()
        self.number = param._register_grad_hook(self.tell)

    def tell(self, grad: Tensor) -> None:
        for note in self.notes:
            note(self._key, grad)

    def remove(self) -> None:
        if (param := self.param()) is not None and _hooks.get(self._key) is self:
            del _hooks[self._key]
            param._remove_grad_hook(self.number)


_hooks: weakref.WeakValueDictionary[int, _Hook] = weakref.WeakValueDictionary()


def hook_number(param: Tensor) -> int | None:
    """Paddle's, of our hook."""
    return hook.number if (hook := _hooks.get(id(param))) else None


def announce(param: Tensor, grad: Tensor) -> None:
    """For a gradient that does not come by the parameter's own hooks."""
    if hook := _hooks.get(id(param)):
        hook.tell(grad)


@atexit.register
def _remove_all_hooks() -> None:
    """They would keep Paddle's store alive past Python's end. Its server thread then aborts rank 0
    if a peer disconnects while the process exits."""
    for hook in list(_hooks.values()):
        hook.remove()
