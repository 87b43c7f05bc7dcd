"""The one module that knows how dynamic mode, PIR and the legacy IR differ."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import _C_ops
from paddle.amp.auto_cast import amp_global_state
from paddle.base import core, framework, unique_name
from paddle.base.data_feeder import convert_dtype
from paddle.base.layer_helper import LayerHelper

from paddle_ext._paddle import direct, versions
from paddle_ext._paddle.direct import OpSpec
from paddle_ext._paddle.tensor_list import TensorList

# A paddle.Tensor, a PIR value or a legacy variable.
Tensor: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value, framework.Variable)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

is_dynamic = paddle.in_dynamic_mode


def is_legacy() -> bool:
    return not framework.in_dynamic_or_pir_mode()


def run_op(op: OpSpec, inputs: Sequence[Any], attrs: Sequence[Any]) -> Any:
    """Runs or appends an op, and returns what later ops should read its outputs from."""
    for slot, given in zip(op.inputs, inputs, strict=True):
        # Paddle aborts the process on an empty list.
        if (not slot.optional) if given is None else (slot.is_list and not len(given)):
            raise ValueError(f"{op.name}: {slot.name} must hold a tensor, but is {given!r}.")
    if is_dynamic():
        direct.call(op, inputs, attrs)
        return tuple([inputs[index] for _, index in op.outputs])
    inputs = [list(one) if isinstance(one, TensorList) else one for one in inputs]
    carried = list(map(_carried, attrs))
    if not is_legacy():
        return _append_pir(op, inputs, carried)
    _append_legacy(op, inputs, carried)
    return tuple(inputs[index] for _, index in op.outputs)


def _carried(attr: Any) -> Any:
    # A program's custom ops can't carry a double, except as text.
    if isinstance(attr, float):
        return repr(attr)
    return attr if isinstance(attr, int) else list(map(int, attr))


def _append_pir(op: OpSpec, inputs: Sequence[Any], attrs: Sequence[Any]) -> tuple[Any, ...]:
    # The results come as one flat list, which leaves out the optional ones that are absent.
    flat = iter(_C_ops._run_custom_op(op.name, *inputs, *attrs))
    outputs: list[Any] = []
    for _, index in op.outputs:
        if inputs[index] is None:
            outputs.append(None)
        else:
            is_list = op.inputs[index].is_list
            outputs.append([next(flat) for _ in inputs[index]] if is_list else next(flat))
    return tuple(outputs)


def _append_legacy(op: OpSpec, inputs: Sequence[Any], attrs: Sequence[Any]) -> None:
    """Appends one op for each item of the lists."""
    given = {i: tensors for i, tensors in enumerate(inputs) if tensors is not None}
    count = max(len(tensors) if op.inputs[i].is_list else 1 for i, tensors in given.items())

    def named(name: str, index: int) -> str:
        return f"{name}@OPTIONAL" if op.inputs[index].optional else name

    for item in range(count):
        one = {
            i: tensors[item] if op.inputs[i].is_list else tensors for i, tensors in given.items()
        }
        LayerHelper(op.name).append_op(
            type=f"{op.name}_legacy",
            inputs={named(op.inputs[i].name, i): tensor for i, tensor in one.items()},
            outputs={named(name, i): one[i] for name, i in op.outputs if i in one},
            attrs={
                name: value[item : item + 1] if isinstance(value, list) else value
                for name, value in zip(op.attrs, attrs, strict=True)
            },
            stop_gradient=True,
        )


def dtype_of(tensor: Tensor | Array) -> str:
    return dtype_name(tensor.dtype)


def dtype_name(dtype: Any) -> str:
    name = str(dtype) if isinstance(dtype, np.dtype) else convert_dtype(dtype)
    # NumPy has no bfloat16, so Paddle spells it uint16.
    return "bfloat16" if name == "uint16" else name


def program() -> Any:
    """The program being built, or None in dynamic mode."""
    return None if is_dynamic() else paddle.static.default_main_program()


@contextlib.contextmanager
def optimizer_ops() -> Iterator[list[Any]]:
    """Marks the ops made inside as the optimizer's, and lists them on leaving."""
    ops: list[Any] = []
    if is_dynamic():
        yield ops
        return
    main = program()
    block = main.global_block()
    last = block.ops[-1] if len(block.ops) else None
    role = main._optimized_guard([]) if is_legacy() else contextlib.nullcontext()
    with role:
        yield ops
    ops += block.ops[0 if last is None else block.ops.index(last) + 1 :]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs ops at once, even while a program is being built."""
    with contextlib.nullcontext() if is_dynamic() else paddle.base.dygraph.guard():
        yield


def eagerly_on_this_thread() -> Any:
    """For an executor's thread, which has no tracer, and so would crash on making a tensor."""
    return framework._dygraph_guard(paddle.base.dygraph.tracer.Tracer())


def without_autocast() -> Any:
    """A legacy program is cast by a later pass, and Paddle 2.6 refuses `auto_cast` in it."""
    return contextlib.nullcontext() if is_legacy() else paddle.amp.auto_cast(enable=False)


def on_device_of(*tensors: Tensor) -> Any:
    """New tensors go there."""
    return framework._dygraph_place_guard(device_of(*tensors))


def device_of(*tensors: Tensor) -> Any:
    """Where to compute on these. Pinned memory is no device, so the current one serves for it."""
    places = [tensor.place for tensor in tensors if 0 not in tensor.shape]
    for at in places:
        if at.is_gpu_place():
            return _concrete(at)
    on_cpu = places and all(at.is_cpu_place() for at in places)
    return paddle.CPUPlace() if on_cpu else framework._current_expected_place()


def _concrete(at: Any) -> Any:
    """Some of Paddle takes a place only as its own class."""
    if at.is_gpu_place():
        return paddle.CUDAPlace(at.gpu_device_id())
    return paddle.CUDAPinnedPlace() if at.is_cuda_pinned_place() else paddle.CPUPlace()


def moved(tensor: Tensor, device: Any) -> Tensor:
    """In dynamic mode: the tensor itself if it is there, or else a copy."""
    return tensor if tensor.place._equals(device) else tensor._copy_to(device, True)


def overwrite(target: Tensor, source: Tensor) -> None:
    """In dynamic mode. The target keeps its memory, which may be a running program's."""
    if 0 not in target.shape:
        paddle.assign(moved(source, target.place).reshape(target.shape), target)


def turn(op_name: str) -> Tensor:
    """The last input of an op that also writes it, so that such ops run in the order of making."""
    if is_legacy():
        block = program().current_block()
        ops = (op for op in reversed(block.ops) if op.type == f"{op_name}_legacy")
        turns = (block.var(op.input("turn")[0]) for op in ops)
    else:
        block = core.pir.get_current_insertion_point().block()
        ops = (op for op in reversed(block.ops) if op.name() == f"custom_op.{op_name}_")
        turns = (op.results()[-1] for op in ops)
    last = next(turns, None)
    return paddle.zeros([1]) if last is None else last


@contextlib.contextmanager
def building(pir_program: Any, startup: Any = None) -> Iterator[None]:
    """Adds ops to a PIR program, whatever the mode outside."""
    with paddle.pir_utils.IrGuard(), paddle.pir.core.program_guard(pir_program, startup):
        yield


def untraced(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs as plain Python inside `to_static`, whose simulator and rewriter both fail on it."""

    @functools.wraps(method)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        tracer = core.set_eval_frame(None)
        try:
            return method(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    return paddle.jit.not_to_static(run)


def is_converting() -> bool:
    """Whether `to_static` is building a legacy program, whose parameters are dynamic mode's."""
    return is_legacy() and paddle.base.dygraph.base.in_to_static_mode()


def lasting() -> Any:
    """Inside `to_static`, state is made at once, so that it outlives each converted program."""
    return framework.dygraph_guard_if_declarative() if is_converting() else contextlib.nullcontext()


def new_state(
    name: str, shape: Sequence[int], dtype: str, start: float | Sequence[int] = 0
) -> Tensor:
    """A tensor that lasts from step to step. It starts as the values, or filled with one."""
    is_one = not isinstance(start, Sequence)
    if is_dynamic() or is_converting():
        with lasting():
            tensor = paddle.full(shape, start, dtype) if is_one else paddle.to_tensor(start, dtype)
        tensor.name = f"{name}_0"
        return tensor
    initializers = paddle.nn.initializer
    initializer = (
        initializers.Constant(start) if is_one else initializers.Assign(np.array(start, dtype))
    )
    name = unique_name.generate(name)
    if not is_legacy():
        return paddle.pir.core.create_persistable_value(
            dtype, list(shape), name, initializer=initializer
        )
    helper = LayerHelper("state")
    variable = helper.create_global_variable(
        name=name, persistable=True, dtype=dtype, shape=shape, belong_to_optimizer=True
    )
    helper.set_variable_initializer(variable, initializer)
    return variable


def scratch(shape: Sequence[int], dtype: str) -> Tensor:
    """Zeros that last for one step."""
    if is_dynamic():
        return _C_ops.full(shape, 0, versions.kernel_dtype(dtype), place())
    return paddle.zeros(shape, dtype)


def place() -> Any:
    return framework._current_expected_place_()


def _storage(state: Tensor) -> Any:
    if isinstance(state, paddle.Tensor):
        return state.get_tensor()
    variable = paddle.static.global_scope().find_var(state.name)
    if variable is None:
        raise RuntimeError(f"{state.name} has no value yet: run the startup program first.")
    return variable.get_tensor()


def read(state: Tensor) -> Array:
    return state.numpy() if isinstance(state, paddle.Tensor) else np.array(_storage(state))


def write(state: Tensor, value: Array) -> None:
    storage = _storage(state)
    if value.size:
        storage.set(np.asarray(value, order="C"), _concrete(storage._place()))


def from_host(array: Array) -> Tensor | Array:
    """An array in the form that a state_dict holds. It takes no memory on a GPU."""
    return paddle.to_tensor(array, place=paddle.CPUPlace()) if is_dynamic() else array


def exported(state: Tensor) -> Tensor | Array:
    """What a state_dict holds: the tensor itself, or a copy of a program's variable."""
    return state if isinstance(state, paddle.Tensor) else read(state)


def attributes(params: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Each one's `__dict__`. A program's values have none."""
    return list(map(getattr, params, repeat("__dict__"), repeat({})))


def gradients(params: Sequence[Tensor]) -> list[Tensor | None]:
    """In dynamic mode: Fleet's float32 `main_grad` where there is one, else the gradient."""
    grads = core.eager.get_all_grads(list(params))
    if any(map(operator.contains, own := attributes(params), repeat("main_grad"))):
        for i, main_grad in enumerate(map(dict.get, own, repeat("main_grad"))):
            if main_grad is not None:
                grads[i] = main_grad
    return grads


def with_gradients(params: Iterable[Tensor]) -> tuple[TensorList, TensorList]:
    """In dynamic mode: the trainable parameters that have a gradient, and those gradients."""
    trainable = [param for param in params if not param.stop_gradient]
    grads = gradients(trainable)
    present = [grad is not None for grad in grads]
    return TensorList(compress(trainable, present)), TensorList(compress(grads, present))


def is_same(a: Tensor, b: Tensor) -> bool:
    """In dynamic mode, where each look at a gradient makes a new Python object for it."""
    if a is b or 0 in a.shape or a.is_selected_rows() or b.is_selected_rows():
        return a.is_selected_rows() == b.is_selected_rows()
    return bool(a.data_ptr() == b.data_ptr())


def zero_gradient(param: Tensor) -> Tensor:
    """In the type of the gradient that other ranks have, so that all round the mean alike."""
    is_wide = hasattr(param, "main_grad") or amp_global_state().use_master_grad
    return paddle.zeros(
        param.shape, "float32" if is_wide and "16" in dtype_of(param) else param.dtype
    )


def set_gradient(param: Tensor, grad: Tensor) -> None:
    """In dynamic mode, where `gradients` will find it. The tensor is shared, not copied."""
    if hasattr(param, "main_grad") and param._grad_ivar() is None:
        param.main_grad = grad if grad.dtype == paddle.float32 else grad.astype("float32")
    else:
        param._copy_gradient_from(grad)


@paddle.no_grad()
def is_stale(master: Tensor, param: Tensor) -> Tensor:
    """True where a master weight no longer rounds to its weight."""
    rounded = paddle.cast(paddle.cast(master, param.dtype), "float32")
    return paddle.not_equal(rounded, paddle.cast(param, "float32"))


@paddle.no_grad()
def refresh_master(master: Tensor, param: Tensor) -> None:
    weight = paddle.cast(param, "float32")
    paddle.assign(paddle.where(is_stale(master, param), weight, master), master)


def are_computed(grads: Sequence[Tensor]) -> list[bool]:
    """False for a gradient that is declared, but that nothing here gives a value."""
    if is_dynamic():
        return [grad._is_initialized() or 0 in grad.shape for grad in grads]
    if not is_legacy():
        return [grad.initialized() and not paddle.pir.is_fake_value(grad) for grad in grads]
    written = {
        name for block in program().blocks for op in block.ops for name in op.output_arg_names
    }
    return [grad.name in written or grad.is_data or grad.persistable for grad in grads]


def are_sparse(grads: Sequence[Tensor]) -> list[bool]:
    if is_dynamic():
        return list(map(paddle.Tensor.is_selected_rows, grads))
    if is_legacy():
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
    grads = densified(params, grads, lambda _: False)
    if all(map(paddle.Tensor.is_contiguous, grads)):
        return TensorList.of(grads)
    return TensorList(grad if grad.is_contiguous() else grad.detach().clone() for grad in grads)


def _dense(param: Tensor, grad: Tensor) -> Tensor:
    """Paddle's `add_n` takes no sparse half gradient on the CPU."""
    is_half = "16" in dtype_of(grad)
    dense = paddle.zeros(param.shape, grad.dtype if is_half else param.dtype)
    if is_half and is_dynamic():
        rows, sums = merged_rows(grad)
        return dense.index_put_((rows,), sums.astype(grad.dtype))
    if is_half and is_legacy():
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


def default_clip() -> Any:
    """For a group with no clip: legacy programs can also ask for clipping on each parameter."""
    return paddle.nn.clip.append_gradient_clip_ops if is_legacy() else None


def is_variable(value: Any) -> bool:
    """Whether it is a tensor of a program, which has a value only in a run."""
    return isinstance(value, paddle.pir.Value | framework.Variable) and not isinstance(
        value, paddle.Tensor
    )


def known_now(flag: Any) -> tuple[bool, Tensor | None]:
    """A flag as a bool if it has a value now, or else as what a program will read it from."""
    return (False, flag) if is_variable(flag) else (bool(flag), None)
