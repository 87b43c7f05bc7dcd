"""Under `paddle-ext run`: finds a script's optimizers, and compresses what it would all-reduce."""

from __future__ import annotations

import atexit
import functools
import gc
import itertools
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from _paddle_ext_command.report import Report, progress_line
from paddle_ext._paddle import (
    all_reduce,
    any_optimizer,
    fleet,
    group_sharded,
    modes,
    sharding,
    support,
)
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import STEP_ENTRIES, Patches
from paddle_ext.distributed._core.codec import DENSE
from paddle_ext.distributed._hooks.claim import compresses_itself
from paddle_ext.distributed._hooks.hook import Hook
from paddle_ext.distributed._hooks.parameters import Parameters, matching
from paddle_ext.distributed._hooks.reducer import State
from paddle_ext.distributed._options import BUCKET_NUMEL, Options
from paddle_ext.distributed._stats import Stats

_TOTALS = (
    *("steps", "skipped_steps", "edited_tensors"),
    *("bytes_sent", "dense_bytes", "wait_seconds", "codec_seconds"),
)


class Automatic:
    """It gives each optimizer a hook, from the first all-reduce of any of its gradients."""

    def __init__(
        self,
        bits: int | str | None,
        say: Callable[[str], None],
        dense: Sequence[str] = (),
        log_seconds: float = 0.0,
    ) -> None:
        """It says how the job is doing about every `log_seconds`, unless that is 0."""
        self._log_seconds, self._last_log = log_seconds, time.monotonic()
        self._bits, self._say, self._dense = bits, say, dense
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()
        # The optimizers that have no hook, oldest first.
        self._waiting: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        # Each hook, and the DataParallel model that it began with.
        self._open: dict[Hook, Callable[[], Any] | None] = {}
        self._unannounced: list[Hook] = []
        self._closed: list[Stats] = []
        self._displaced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped_alone: weakref.WeakSet[Any] = weakref.WeakSet()
        self._classes: set[type] = set()
        self._why_not = "no optimizer took a step"
        self._has_warned = False
        self._patches = Patches()
        # Patterns need the names in every model, and tied weights only the pipelines.
        noted = paddle.nn.Layer if dense else sharding.PIPELINE
        self._patches.wrap(noted, "__init__", self._note_layer)
        _note_new_optimizers(self._note_new)
        all_reduce.watch(self)
        atexit.register(self.close)

    def _note_new(self, optimizer: Any) -> None:
        support.check_current_device()
        if (cls := type(optimizer)) not in self._classes:
            self._classes.add(cls)
            for name in STEP_ENTRIES:
                self._patches.wrap(cls, name, functools.partial(self._step, name))
        self._waiting[next(self._numbers)] = optimizer

    def _note_layer(self, init: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        init(layer, *args, **kwargs)
        self._layers.add(layer)

    def _models(self) -> set[Any]:
        """Returns the layers that are part of no other."""
        return set(self._layers).difference(*(layer.children() for layer in self._layers))

    def _candidates(self) -> list[Any]:
        """The newest comes first."""
        return [one for one in list(self._waiting.values())[::-1] if _can_compress(one)]

    # What Paddle's all-reduces ask.

    def guarded(self) -> list[Tensor]:
        return [param for one in self._candidates() for param in any_optimizer.params(one)]

    def before_average(self, params: list[Tensor], group: Any, model: Any = None) -> None:
        ranks, ids = fleet.ranks_of(group), {id(p) for p in params if not fleet.is_local(p)}
        if len(ranks) == 1:
            return
        if any(_is_free(optimizer, ids) for optimizer in self._candidates()):
            # Every rank must see the same optimizers and models, whenever it last collected.
            loose = {hook: hook.let_go() for hook in self._open}
            gc.collect()
            for hook in [one for one, take_back in loose.items() if not take_back()]:
                self._close(hook)
            for hook, alive in list(self._open.items()):
                if alive and alive() is None:
                    self._close(hook)
            for optimizer in self._candidates():
                if _is_free(optimizer, ids):
                    self._attach(optimizer, set(ids), group, model and weakref.ref(model))
        for hook in self._open:
            if hook.ranks == ranks:
                hook.include(hook.reducers[0], ids)

    def before_stage_1(self, optimizer: Any, group: Any) -> None:
        ids = set(map(id, any_optimizer.params(optimizer)))
        self._close_those_with(ids)
        if _can_compress(optimizer) and _is_free(optimizer, ids):
            self._attach(optimizer, ids, group, None)

    def after_stage_2_or_3(self, wrapper: Any) -> None:
        options = Options.checked(None, None, BUCKET_NUMEL, 0).for_stage_2_or_3(wrapper)
        for shard in group_sharded.shards_of(wrapper):
            ids = set(map(id, shard.of_model()))
            self._close_those_with(ids)
            parameters = self._parameters(shard.optimizer, ids)
            parameters.follow_stage_2_or_3(shard)
            self._open_hook(parameters, options, options.group.ranks, None)

    def _close_those_with(self, ids: set[int]) -> None:
        for hook in [one for one in self._open if not one.param_ids.isdisjoint(ids)]:
            self._close(hook)

    def _parameters(self, optimizer: Any, ids: set[int]) -> Parameters:
        dense_ids = matching(self._dense, self._models())
        ties = sharding.tied_across_stages(self._models())
        return Parameters(optimizer, dense_ids, ties, only=ids, is_found=True)

    def _attach(self, optimizer: Any, ids: set[int], group: Any, alive: Any) -> Hook:
        ranks = fleet.ranks_of(group)
        group = None if ranks == fleet.data_parallel_ranks() else group
        options = Options.checked(group, None, BUCKET_NUMEL, 0).for_sharding()
        return self._open_hook(self._parameters(optimizer, ids), options, ranks, alive)

    def _open_hook(
        self, parameters: Parameters, options: Options, ranks: list[int], alive: Any
    ) -> Hook:
        optimizer = parameters.optimizer
        has_stepped_alone = optimizer in self._stepped_alone
        hook = Hook([parameters], self._bits, options, has_stepped_alone=has_stepped_alone)
        hook.open(ranks)
        self._open[hook] = alive
        self._unannounced.append(hook)
        del self._waiting[next(key for key, one in self._waiting.items() if one is optimizer)]
        return hook

    def _close(self, hook: Hook) -> None:
        self._closed.append(hook.exchange.counters.stats())
        hook.close()
        del self._open[hook]
        self._unannounced = [one for one in self._unannounced if one is not hook]
        if (optimizer := _optimizer_of(hook)) is not None:
            self._waiting[next(self._numbers)] = optimizer

    def close(self) -> None:
        atexit.unregister(self.close)
        _note_new_optimizers(lambda _: None)
        self._patches.remove()
        for hook in list(self._open)[::-1]:
            self._close(hook)
        all_reduce.stop_watching(self)

    # Every optimizer's step comes here, inside the wrapper that a hook puts around it.

    @modes.untraced
    def _step(self, name: str, method: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_open(optimizer):
            self._announce()
            self._log_if_due()
        elif compresses_itself(optimizer):
            self._why_not = f"the script's {type(optimizer).__name__} compresses by itself"
        elif _can_compress(optimizer) and optimizer in self._waiting.values():
            _refuse_other_modes(optimizer)
            if self._switch_to(optimizer):
                return getattr(optimizer, name)(*args, **kwargs)
            if any_optimizer.is_lbfgs(optimizer):
                # Its closure may yet average the gradients.
                result = method(optimizer, *args, **kwargs)
                if not self._is_open(optimizer):
                    self._note_dense_step(optimizer)
                return result
            self._note_dense_step(optimizer)
        return method(optimizer, *args, **kwargs)

    def _is_open(self, optimizer: Any) -> bool:
        return any(optimizer is _optimizer_of(hook) for hook in self._open)

    def _switch_to(self, optimizer: Any) -> bool:
        """Its parameters may have been taken for another optimizer's, as in training by phases."""
        params = any_optimizer.params(optimizer)
        others = [c for c in self._open if not c.param_ids.isdisjoint(map(id, params))]
        if not others:
            return False
        if optimizer in self._displaced:
            shared = next(p for p in params if id(p) in others[0].param_ids)
            raise NotImplementedError(
                f"{shared.name} belongs to more than one of the optimizers, and they take turns. "
                "Compression needs each parameter to have one optimizer."
            )
        reducers = [other.reducers[0] for other in others]
        ids = {key for reducer in reducers for key in reducer.parameters.only or ()}
        group, alive = others[0].options.group, self._open[others[0]]
        for other, reducer in zip(others, reducers, strict=True):
            self._close(other)
            if reducer.has_stepped:
                self._displaced.add(reducer.parameters.optimizer)
        group = group or (fleet.topology() and fleet.data_parallel_group())
        hook = self._attach(optimizer, ids, group, alive)
        if any(reducer.state is not State.LOCAL for reducer in reducers):
            hook.reducers[0].ask_by_step()
        return True

    def _note_dense_step(self, optimizer: Any) -> None:
        self._stepped_alone.add(optimizer)
        if any(map(all_reduce.is_averaged, any_optimizer.params(optimizer))):
            self._why_not = "the script calls compress itself"
            return
        if fleet.is_sharded() and not any(
            one.reducers[0].parameters.is_sharded for one in self._open
        ):
            sharding.refuse_unknown(optimizer)
        self._why_not = (
            "Fleet's dp_degree is 1, so no other rank has the same parameters"
            if len(fleet.data_parallel_ranks()) == 1
            else f"{type(optimizer).__name__} took a step, but neither DataParallel nor Fleet "
            "averaged its gradients"
        )
        if not (self._has_warned or self._open or self._closed):
            self._has_warned = True
            self._say(f"nothing is compressed so far: {self._why_not}.")

    # What rank 0 prints.

    def _announce(self) -> None:
        if not self._unannounced:
            return
        hooks, self._unannounced = self._unannounced, []
        reducers = [hook.reducers[0] for hook in hooks]
        params = [param for one in reducers for param in _trained(one.parameters)]
        names = " and ".join(dict.fromkeys(type(_optimizer_of(hook)).__name__ for hook in hooks))
        bits = " and ".join(map(str, sorted({one.policy.encoding.codec.bits for one in reducers})))
        hooks[0].averager.connect()
        meshes = [hook.exchange.replicas.mesh for hook in hooks]
        is_two_level = any(mesh.outermost.within for mesh in meshes)
        what = "gradients and the updates" if meshes[0].sharding else "gradients"
        ranks = hooks[0].exchange.replicas.peers.replica_ranks or hooks[0].ranks
        subject = f"the {what} of {sum(math.prod(p.shape) for p in params):,} parameters ({names})"
        if bits == str(DENSE.bits):
            action = f"sending {subject} exactly"
        else:
            action = f"compressing {subject} to {bits} bit{'s' * (bits != '1')}"
        levels = "2 levels" if is_two_level else "1 level"
        self._say(f"{action}, among {len(ranks)} ranks, in {levels}.")

    def _log_if_due(self) -> None:
        if self._log_seconds and time.monotonic() - self._last_log >= self._log_seconds:
            self._last_log = time.monotonic()
            self.log()

    def log(self) -> None:
        if self._log_seconds and (found := self.report()).totals["steps"]:
            self._say(progress_line(found))

    def report(self) -> Report:
        of_open = [hook.exchange.counters.stats() for hook in self._open]
        stats = self._closed + of_open
        totals = {name: sum(getattr(one, name) for one in stats) for name in _TOTALS}
        fallbacks = sum((Counter(one.careful_steps) for one in stats), Counter[str]())
        bits = sorted({one.bits for one in of_open or self._closed[-1:]} - {0})
        return Report(dist.get_rank(), self._why_not, totals, dict(fallbacks), bits)


def _note_new_optimizers(note: Callable[[Any], None]) -> None:
    """Stock AdamW does not call its base's `__init__`. Python can't give `__new__` back."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = object.__new__(cls)
        note(optimizer)
        return optimizer

    paddle.optimizer.Optimizer.__new__ = staticmethod(new)


def _optimizer_of(hook: Hook) -> Any:
    return hook.reducers[0].parameters.optimizer


def _trained(parameters: Parameters) -> list[Tensor]:
    """They include the experts, which have only parts."""
    params = [*parameters.of_model(), *(part.whole for part in parameters.parts)]
    return list({id(param): param for param in params if not param.stop_gradient}.values())


def _can_compress(optimizer: Any) -> bool:
    return any_optimizer.reads_gradients(optimizer) and not compresses_itself(optimizer)


def _is_free(optimizer: Any, ids: set[int]) -> bool:
    """Says whether it has some of these parameters, and nothing compresses any of its own."""
    params = any_optimizer.params(optimizer)
    return not ids.isdisjoint(map(id, params)) and not any(map(all_reduce.is_averaged, params))


def _refuse_other_modes(optimizer: Any) -> None:
    if not modes.is_dynamic():
        raise NotImplementedError(
            "paddle-ext run works in dynamic mode, but the script builds a static program. Turn "
            "off enable_static or to_static, or use BinarySGD or BinaryAdamW in the program."
        )
    if any(param.is_dist() for param in any_optimizer.params(optimizer)):
        fleet.refuse_auto_parallel()
