"""What can be learnt about an optimizer that is not ours, and changed in it for one step."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import repeat
from typing import Any

import paddle
from paddle.base import unique_name
from paddle.base.framework import EagerParamBase
from paddle.base.layer_helper import LayerHelper

# From their own modules, since a script may put our classes in their place in `paddle.optimizer`.
from paddle.optimizer.adam import Adam
from paddle.optimizer.adamw import AdamW
from paddle.optimizer.lbfgs import LBFGS
from paddle.optimizer.momentum import Momentum
from paddle.optimizer.sgd import SGD

from paddle_ext._paddle import devices, fleet, modes, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import Patches
from paddle_ext._paddle.tensor_list import Mask, TensorList

_KNOWN_MODULES = ("paddle.", "paddle_ext.")
_UPDATE_METHODS = (
    "step",
    "minimize",
    "apply_gradients",
    "_apply_optimize",
    "_create_optimization_pass",
    "_append_optimize_op",
    "_append_optimize_multi_tensor_op",
    "_finish_update",
)


def _private(name: str) -> Any:
    return property(operator.attrgetter(f"optimizer.{name}"))


class Insides:
    """What an optimizer keeps under stock's private names, where Fleet and suites change it."""

    accumulators = _private("_accumulators")
    masters = _private("_master_weights")
    multi_precision = _private("_multi_precision")
    state_names = _private("_opti_name_list")
    prefix = _private("_name")
    groups = _private("_param_groups")
    defaults = _private("_default_dict")
    clip = _private("_grad_clip")
    create_master = _private("_create_master_weight")
    # AdamW's.
    weight_decay = _private("_weight_decay")
    lr_ratio = _private("_lr_ratio")
    decays = _private("_apply_decay_param_fun")

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def masters_lead(self) -> bool:
        """Whether the weights trail their masters, as they do in a compressed sharded job."""
        return "_masters_lead" in vars(self.optimizer)


def option(optimizer: Any, group: Mapping[str, Any], name: str) -> Any:
    """The group's, or else the optimizer's."""
    return group.get(name, getattr(optimizer, f"_{name}"))


def stock_option(optimizer: Any, group: Mapping[str, Any], name: str) -> Any:
    """As stock's update finds it. With groups, the optimizer's attribute is the last group's."""
    defaults = getattr(optimizer, "_default_dict", {}) if group else {}
    return option(optimizer, {**defaults, **group}, name)


def set_options(optimizer: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(optimizer, f"_{name}", value)


def coefficient(regularizer: Any) -> float:
    """0 for None."""
    return getattr(regularizer, "_coeff", 0.0)


def found_inf(optimizer: Any) -> Any:
    """What a scaler has said before the step, or None. It reads the answer from the same place."""
    return optimizer._get_auxiliary_var("found_inf")


def set_found_inf(optimizer: Any, found: Any) -> None:
    optimizer._set_auxiliary_var("found_inf", found)


def inner(optimizer: Any) -> Any:
    """What one of Fleet's wrappers or LookAhead wraps, or else None."""
    own = getattr(optimizer, "__dict__", {})
    found = own.get("_inner_opt") or own.get("inner_optimizer") or own.get("_optim")
    # Stage 3 has an optimizer name itself.
    return None if found is optimizer else found


def unwrapped(given: Any) -> Any:
    optimizer = given
    while not fleet.is_auto_parallel(optimizer) and inner(optimizer):
        optimizer = inner(optimizer)
    if fleet.is_auto_parallel(optimizer):
        fleet.refuse_auto_parallel()
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        raise TypeError(
            f"optimizer must be a Paddle optimizer or a list of them, but is {type(given)}."
        )
    return optimizer


def reads_gradients(optimizer: Any) -> bool:
    """Not one that is half made, wraps another, or only averages weights."""
    is_plain = "_param_groups" in vars(optimizer) and not inner(optimizer)
    return is_plain and not isinstance(optimizer, paddle.incubate.ModelAverage)


def overridden(optimizer: Any, methods: Set[str]) -> set[str]:
    """Those of the methods that a user's subclass, or the object itself, replaces."""
    classes = [
        c for c in type(optimizer).__mro__[:-1] if not c.__module__.startswith(_KNOWN_MODULES)
    ]
    return {name for owner in (optimizer, *classes) for name in vars(owner).keys() & methods}


def groups(optimizer: Any) -> list[dict[str, Any]]:
    """Empty for an optimizer that was given a plain list of parameters."""
    listed = optimizer._param_groups or []
    return listed if listed and isinstance(listed[0], dict) else []


def params(optimizer: Any) -> list[Tensor]:
    if listed := groups(optimizer):
        return [param for group in listed for param in group["params"]]
    return optimizer._param_groups or []


def clips(optimizer: Any) -> list[Any]:
    found = optimizer._grad_clip, *(group.get("grad_clip") for group in groups(optimizer))
    return list(filter(None, found))


def is_by_norm(clip: Any) -> bool:
    return hasattr(clip, "clip_norm")


def is_stock_clip(clip: Any) -> bool:
    """Says whether it is Paddle's own, and nobody has replaced the methods that it runs."""
    parts = type(clip), type(clip).__call__, getattr(clip, "_dygraph_clip", None)
    return all((getattr(part, "__module__", None) or "").startswith("paddle.") for part in parts)


def is_linear(optimizer: Any) -> bool:
    """Whether its update is linear in the gradients, so that error feedback cancels all noise."""
    return isinstance(optimizer, SGD | Momentum)


def create_accumulators(optimizer: Any, of: list[Tensor], group: Mapping[str, Any]) -> None:
    """With the group, whose betas stock starts the powers from."""
    optimizer.helper = optimizer.helper or LayerHelper(type(optimizer).__name__)
    block = paddle.base.framework.default_main_program().global_block()
    optimizer._create_accumulators(block, {**group, "params": of} if group else of)


def state_keys(optimizer: Any, of: Sequence[Tensor]) -> list[str]:
    """The names under which their state is filed: their own, or their master weights'."""
    if optimizer._multi_precision and (masters := optimizer._master_weights):
        of = [masters.get(p.name, p) if "16" in storage.dtype_of(p) else p for p in of]
    return list(map(operator.attrgetter("name"), of))


def accumulators(optimizer: Any, name: str, keys: Sequence[str]) -> TensorList:
    """With None for one that has not been made."""
    label = f"{optimizer._name}_{name}" if optimizer._name else name
    return TensorList(map(optimizer._accumulators.get(label, {}).get, keys))


def beta2_power(optimizer: Any, param: Tensor) -> float:
    """beta2 to the power of one more than the steps taken, or 0 if a subclass keeps none."""
    (power,) = accumulators(optimizer, "beta2_pow_acc", state_keys(optimizer, [param]))
    return 0.0 if power is None else float(power.item())


def second_moments(
    optimizer: Any, of: TensorList, group: Mapping[str, Any]
) -> tuple[TensorList, Mask]:
    """Adam's `moment2`, made now if need be, and whether each is as wide and large as stock's."""
    moments = accumulators(optimizer, "moment2", state_keys(optimizer, of))
    if moments.others:
        missing = [param for param, v in zip(of, moments, strict=True) if v is None]
        create_accumulators(optimizer, missing, group)
        moments = accumulators(optimizer, "moment2", state_keys(optimizer, of))
    facts = moments.facts()
    return moments, (facts.is_float32 | facts.is_float64) & (facts.numel == of.facts().numel)


def is_adam(optimizer: Any) -> bool:
    return isinstance(optimizer, Adam | AdamW)


def is_muon(optimizer: Any) -> bool:
    """Paddle has had one since after 3.3."""
    return isinstance(optimizer, getattr(paddle.optimizer, "Muon", ()))


def is_lbfgs(optimizer: Any) -> bool:
    return isinstance(optimizer, LBFGS)


def keeps_adams_moments(optimizer: Any) -> bool:
    """Whether it is Adam or AdamW, and is not set to keep the moments in 16 bits."""
    dtypes = {storage.dtype_of(param) for param in params(optimizer) if not param.stop_gradient}
    is_narrow = getattr(optimizer, "_use_lowprecision_moment", False)
    return is_adam(optimizer) and not (is_narrow and dtypes - {"float32", "float64"})


def foreign_updates(optimizer: Any) -> dict[str, str]:
    """The methods on the way to its update that are neither Paddle's nor ours, each with the full
    name of the class that defines it. A wrapper that says what it wraps counts as that."""
    found = {}
    for name in filter(functools.partial(hasattr, optimizer), _UPDATE_METHODS):
        method = inspect.unwrap(getattr(optimizer, name))
        if not (module := getattr(method, "__module__", None) or "").startswith(_KNOWN_MODULES):
            found[name] = f"{module}.{getattr(method, '__qualname__', '').rpartition('.')[0]}"
    return found


def restart_master(optimizer: Any, param: Tensor) -> None:
    """Where it no longer rounds to its weight, which stock's update would then undo."""
    master = getattr(optimizer, "_master_weights", {}).get(param.name)
    if master is not None and master.shape == param.shape:
        # A suite may keep the masters in pinned memory between their updates.
        with devices.borrowed(master, param.place) as own:
            storage.refresh_master(own, param)


def let_masters_lead(patches: Patches, optimizer: Any) -> None:
    """Tells our optimizers that a master is right even where it doesn't round to its weight."""
    patches.set(optimizer, "_masters_lead", True)


def momentum(optimizer: Any) -> float:
    """The largest among its groups, or 0."""
    own = getattr(optimizer, "_momentum", 0.0)
    return float(max(group.get("momentum", own) for group in groups(optimizer) or [{}]))


def beta2(optimizer: Any, group: Mapping[str, Any]) -> float:
    value = stock_option(optimizer, group, "beta2")
    return float(value.item() if isinstance(value, paddle.Tensor) else value)


def l2_decays(optimizer: Any, of: Sequence[Tensor]) -> list[float | None]:
    """What each one's regularizer multiplies it by, or None where that is not L2 decay."""
    own = map(getattr, of, repeat("regularizer"), repeat(None))
    usual = l2_decay(optimizer.regularization)
    return [usual if one is None else l2_decay(one) for one in own]


def l2_decay(regularizer: Any) -> float | None:
    is_l2 = regularizer is None or type(regularizer) is paddle.regularizer.L2Decay
    return coefficient(regularizer) if is_l2 else None


def regularized(optimizer: Any, param: Tensor, grad: Tensor) -> Tensor:
    return optimizer._create_regularization_of_grad(param, grad, optimizer.regularization)


def evaluates_once(optimizer: Any) -> bool:
    """Whether `step` is one of Paddle's that only calls its optional closure before the update."""
    step = type(optimizer).step
    closure = inspect.signature(step).parameters.get("closure")
    return step.__module__.startswith("paddle.") and closure is not None and closure.default is None


@functools.cache
def _stock_rate_type(math_type: str) -> str:
    """The type of the rate that stock Adam's ops take, which differs between Paddle's releases."""
    with modes.eagerly(), unique_name.guard():
        adam = Adam(parameters=[EagerParamBase([1], math_type)])
        adam._create_global_learning_rate()
        return storage.dtype_of(adam._global_learning_rate())


def run_stock_adam(optimizer: Any, rate: Tensor, pair: tuple[Tensor, Tensor], **own: Any) -> None:
    """On the optimizer's state, with these options in place of its own."""
    stock = copy.copy(optimizer)
    set_options(stock, **own)
    rate = paddle.cast(rate, _stock_rate_type(storage.dtype_of(rate)))
    stock._create_param_lr, stock.type = lambda _: rate, "adam"
    block = paddle.static.default_main_program().global_block()
    Adam._append_optimize_op(stock, block, pair)


def options(optimizer: Any) -> dict[str, Any]:
    """The settings that are plain numbers, by name, without the learning rate."""

    def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
        numbers = {
            name.lstrip("_"): getattr(value, "_coeff", getattr(value, "clip_norm", value))
            for name, value in settings.items()
            if name != "_learning_rate"
        }
        return {name: value for name, value in numbers.items() if isinstance(value, float | bool)}

    found = {"class": type(optimizer).__name__} | plain(vars(optimizer))
    for i, group in enumerate(groups(optimizer)):
        found |= {f"{name} of group {i}": value for name, value in plain(group).items()}
    return found


def shared_state(optimizer: Any, shared: list[Tensor]) -> list[Any]:
    """The accumulators of these parameters, with those that are loaded but not yet in use."""
    ids = set(map(id, shared))
    local = tuple(f"{param.name}_" for param in params(optimizer) if id(param) not in ids)
    made = {v.name: v for by_param in optimizer._accumulators.values() for v in by_param.values()}
    found = (optimizer._accumulators_holder | made).items()
    return [v for name, v in found if hasattr(v, "shape") and not name.startswith(local)]


@contextlib.contextmanager
def clips_replaced(
    optimizer: Any, replace: Callable[[Any, Mapping[str, Any]], Any]
) -> Iterator[None]:
    """Each clip, None too, becomes `replace(the clip, its group)`."""
    slots: list[tuple[Any, str, Any]] = [(vars(optimizer), "_grad_clip", {})]
    slots += [(group, "grad_clip", group) for group in groups(optimizer)]
    clips = [holder.get(name) for holder, name, _ in slots]
    for (holder, name, group), clip in zip(slots, clips, strict=True):
        holder[name] = replace(clip, group)
    try:
        yield
    finally:
        for (holder, name, _), clip in zip(slots, clips, strict=True):
            holder[name] = clip
