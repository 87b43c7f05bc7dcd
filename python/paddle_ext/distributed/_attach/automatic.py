"""Under `paddle-ext run`: finds a script's optimizers, and compresses what it would all-reduce."""

from __future__ import annotations

import atexit
import functools
import gc
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from _paddle_ext_command.report import Report
from paddle_ext._paddle import all_reduce, any_optimizer, fleet, modes, sharding, support
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import STEP_ENTRIES, Patches
from paddle_ext.distributed._attach import patterns
from paddle_ext.distributed._attach.arguments import BUCKET_NUMEL
from paddle_ext.distributed._attach.attachment import Attachment
from paddle_ext.distributed._attach.choice import AUTO, fixed_bits
from paddle_ext.distributed._attach.claim import compresses_itself
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._exchange.job import Options
from paddle_ext.distributed._ranks.stats import Stats

_TOTALS = (
    *("steps", "skipped_steps", "edited_tensors"),
    *("bytes_sent", "dense_bytes", "wait_seconds", "codec_seconds"),
)


class Automatic:
    """One `Attachment` for each optimizer, from the first all-reduce of any of its gradients."""

    def __init__(
        self, bits: int | str | None, say: Callable[[str], None], dense: Sequence[str] = ()
    ) -> None:
        self._bits, self._say, self._dense = bits, say, dense
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()
        # The optimizers that have no attachment, oldest first.
        self._waiting: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        # Each attachment, and the DataParallel model that it began with.
        self._open: dict[Attachment, Callable[[], Any] | None] = {}
        self._unannounced: list[Attachment] = []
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
        """The layers that are part of no other."""
        return set(self._layers).difference(*(layer.children() for layer in self._layers))

    def _candidates(self) -> list[Any]:
        """Newest first."""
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
            loose = {attachment: attachment.let_go() for attachment in self._open}
            gc.collect()
            for attachment in [one for one, take_back in loose.items() if not take_back()]:
                self._close(attachment)
            for attachment, alive in list(self._open.items()):
                if alive and alive() is None:
                    self._close(attachment)
            for optimizer in self._candidates():
                if _is_free(optimizer, ids):
                    self._attach(optimizer, set(ids), group, model and weakref.ref(model))
        for attachment in self._open:
            if attachment.ranks == ranks:
                attachment.include(attachment.members.all[0], ids)

    def before_stage_1(self, optimizer: Any, group: Any) -> None:
        ids = set(map(id, any_optimizer.params(optimizer)))
        for attachment in [c for c in self._open if not c.param_ids.isdisjoint(ids)]:
            self._close(attachment)
        if _can_compress(optimizer) and _is_free(optimizer, ids):
            self._attach(optimizer, ids, group, None)

    def _attach(self, optimizer: Any, ids: set[int], group: Any, alive: Any) -> Attachment:
        ranks = fleet.ranks_of(group)
        group = None if ranks == fleet.data_parallel_ranks() else group
        options = Options.checked(group, None, BUCKET_NUMEL, 0).for_sharding()
        member = Member(optimizer, fixed_bits(self._bits), is_found=True)
        member.only, member.has_stepped_alone = ids, optimizer in self._stepped_alone
        member.dense_ids = patterns.matching(self._dense, self._models())
        member.tied_ids = sharding.tied_across_stages(self._models())
        attachment = Attachment(None, [member], options)
        attachment.open(ranks, self._bits == AUTO)
        self._open[attachment] = alive
        self._unannounced.append(attachment)
        del self._waiting[next(key for key, one in self._waiting.items() if one is optimizer)]
        return attachment

    def _close(self, attachment: Attachment) -> None:
        self._closed.append(attachment.averager.counters.stats())
        attachment.close()
        del self._open[attachment]
        self._unannounced = [one for one in self._unannounced if one is not attachment]
        if (optimizer := attachment.members.all[0].optimizer) is not None:
            self._waiting[next(self._numbers)] = optimizer

    def close(self) -> None:
        atexit.unregister(self.close)
        _note_new_optimizers(lambda _: None)
        self._patches.remove()
        for attachment in list(self._open)[::-1]:
            self._close(attachment)
        all_reduce.stop_watching(self)

    # Every optimizer's step comes here, inside the hook that an attachment puts around it.

    @modes.untraced
    def _step(self, name: str, method: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_open(optimizer):
            self._announce()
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
        return any(optimizer is attachment.members.all[0].optimizer for attachment in self._open)

    def _switch_to(self, optimizer: Any) -> bool:
        """If its parameters were taken to be another optimizer's, as in training by phases."""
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
        members = [other.members.all[0] for other in others]
        ids = {key for member in members for key in member.only or ()}
        group, alive = others[0].options.group, self._open[others[0]]
        cycles = [cycle for other in others for cycle in other.cycles.values()]
        for other, member in zip(others, members, strict=True):
            self._close(other)
            if member.has_stepped:
                self._displaced.add(member.optimizer)
        group = group or (fleet.topology() and fleet.data_parallel_group())
        (cycle,) = self._attach(optimizer, ids, group, alive).cycles.values()
        cycle.is_owed = any(old.is_owed or old.shown for old in cycles)
        return True

    def _note_dense_step(self, optimizer: Any) -> None:
        self._stepped_alone.add(optimizer)
        if any(map(all_reduce.is_averaged, any_optimizer.params(optimizer))):
            self._why_not = "the script calls compress itself"
            return
        if fleet.is_sharded() and not any(one.members.all[0].stage_1 for one in self._open):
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
        attachments, self._unannounced = self._unannounced, []
        members = [attachment.members.all[0] for attachment in attachments]
        params = [p for member in members for p in member.model_params() if not p.stop_gradient]
        names = " and ".join(dict.fromkeys(type(member.optimizer).__name__ for member in members))
        bits = " and ".join(map(str, sorted({member.encoding.codec.bits for member in members})))
        routes = [attachment.averager.replicas.route for attachment in attachments]
        is_two_level = any(one.outermost.within for one in routes)
        what = "gradients and the updates" if routes[0].owners else "gradients"
        ranks = attachments[0].averager.replicas.connect().replica_ranks or attachments[0].ranks
        self._say(
            f"compressing the {what} of {sum(math.prod(p.shape) for p in params):,} parameters "
            f"({names}) to {bits} bit{'s' * (bits != '1')}, among {len(ranks)} "
            f"ranks, in {'2 levels' if is_two_level else '1 level'}."
        )

    def report(self) -> Report:
        stats = self._closed + [attachment.averager.counters.stats() for attachment in self._open]
        totals = {name: sum(getattr(one, name) for one in stats) for name in _TOTALS}
        careful = sum((Counter(one.careful_steps) for one in stats), Counter[str]())
        return Report(dist.get_rank(), self._why_not, totals, dict(careful))


def _note_new_optimizers(note: Callable[[Any], None]) -> None:
    """Not in `__init__`, which stock AdamW does not call. Python can't give `__new__` back."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = object.__new__(cls)
        note(optimizer)
        return optimizer

    paddle.optimizer.Optimizer.__new__ = staticmethod(new)


def _can_compress(optimizer: Any) -> bool:
    return any_optimizer.reads_gradients(optimizer) and not compresses_itself(optimizer)


def _is_free(optimizer: Any, ids: set[int]) -> bool:
    """Whether it has some of these parameters, and nothing compresses any of its own."""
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
