"""One optimizer under `compress`: when its gradients are averaged, and what its step then does."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import any_optimizer, gradients, modes, sharding
from paddle_ext._paddle.fleet import is_local
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import STEP_ENTRIES, Patches, StepCall, StepHook
from paddle_ext.distributed import layout
from paddle_ext.distributed._correction import CorrectedClip
from paddle_ext.distributed.gradient_exchange import Average
from paddle_ext.distributed.placement import Encoding
from paddle_ext.distributed.row_shares import is_vocabulary


class Averager(Protocol):
    """What a member asks of the other ranks."""

    def note_gradient(self, key: int, grad: Tensor) -> None:
        """The parameter with this id is about to get a gradient."""

    def average_at_step(self, member: Member, params: list[Tensor]) -> None: ...

    def confirm(self, skip: bool) -> bool:
        """For gradients that were averaged before the step: whether any rank now skips it."""

    def survives(self, error: Exception | None) -> bool:
        """After a clip: raises this rank's error, and returns False for another rank's."""

    def mean(self, loss: Tensor) -> Tensor: ...


class _ClipFailedError(Exception):
    """On another rank. It ends the optimizer's step before the update."""


class Member:
    def __init__(self, optimizer: Any, bits: int | None, only: set[int] | None = None) -> None:
        """`only` has the ids of the parameters to average, if that is not all. It may grow."""
        self.optimizer, self._bits, self.only = optimizer, bits, only
        self.sharder: Any = None
        self._slices: sharding.Slices | None = None
        self._hooked: set[int] = set()
        self.is_linear = any_optimizer.is_linear(optimizer)
        self.choose_encoding()
        # None while the gradients are this rank's own.
        self.average: Average | None = None
        self._has_new_gradient = False
        # DataParallel's backward passes outside `no_sync`: since the last step, and in each of the
        # last two.
        self._passes, self._passes_before = 0, (1, 1)
        # Of the step under way, or else of the last one.
        self._skipped = self._averaged_at_step = False
        self.has_stepped = False

    def choose_encoding(self) -> None:
        """Again before the first step, since `amp.decorate` may change the moments' type."""
        is_adam = any_optimizer.keeps_adams_moments(self.optimizer)
        bits = self._bits or (1 if is_adam or self.is_linear else 4)
        self.encoding = Encoding(bits, units=not self.is_linear)
        # At 4 bits the noise is smaller than the sketch's own error.
        self._is_noisy = bits < 4
        self._corrects_v = is_adam and self._is_noisy
        corrected = any_optimizer.params(self.optimizer) if self._corrects_v else []
        self.vocabularies = {id(p) for p in corrected if is_vocabulary(p.shape) and not is_local(p)}

    def params(self) -> list[Tensor]:
        """Those that this rank updates and its replicas share. They may be slices."""
        listed = any_optimizer.params(self.optimizer)
        if self.only is not None and not self.sharder:
            listed = [param for param in listed if id(param) in self.only]
        return [param for param in listed if not is_local(param)]

    def model_params(self) -> list[Tensor]:
        """Under sharding, with those that other ranks update."""
        if self.sharder:
            return [param for param in self.sharder._parameter_list if not is_local(param)]
        return self.params()

    def shard(self, sharder: Any) -> None:
        self.sharder, self._slices = sharder, sharding.slices_of(sharder, layout.matrix_columns)

    def travellers(self) -> Iterator[tuple[Tensor, bool]]:
        """All that the exchange must know, and whether each is compressed."""
        yield from ((param, True) for param in self.model_params())
        for parts in self._slices.parts().values() if self._slices else ():
            # Each stage cuts its copy in other places, and the copies must stay equal.
            yield from ((p.param, not sharding.is_tied_across_stages(p.whole)) for p in parts)

    def in_parts(self, params: list[Tensor], average: Callable[[list[Tensor]], Average]) -> Average:
        """Calls `average` on the parameters, or on their parts if they are slices."""
        if self._slices is None:
            return average(params)
        lent = self._slices.lend_gradients(params)
        try:
            result = average(lent)
        finally:
            # Fleet may free the gradients between steps.
            for part in lent:
                del part.main_grad
        norms = {}
        for param in params:
            parts = self._slices.parts()[param.name]
            known = [result.norms[id(p.param)] for p in parts if id(p.param) in result.norms]
            if known and not sharding.is_tied_across_stages(parts[0].whole):
                true, decoded = zip(*known, strict=True)
                norms[id(param)] = math.hypot(*true), math.hypot(*decoded)
        return Average(params, result.skipped, norms)

    @property
    def needs_sketch(self) -> bool:
        return not self.is_linear or any_optimizer.has_clip(self.optimizer)

    @property
    def found_inf(self) -> Any:
        """What a scaler has found, which it says just before the step."""
        found = self.optimizer._get_auxiliary_var("found_inf")
        return None if self._skipped and found is True else found

    @property
    def averages_next_pass(self) -> bool:
        """If DataParallel would all-reduce in it."""
        return self._passes + 1 >= min(self._passes_before)

    def count_backward(self, synced: bool | None) -> bool:
        """Returns whether to average now. A job that accumulates without `no_sync` would encode the
        same gradient again and again, so this waits for as many passes as its last steps had."""
        if self._has_new_gradient or synced is not None:
            self.average, self._has_new_gradient = None, False
        self._passes += bool(synced)
        return bool(synced) and self._passes >= min(self._passes_before)

    def receive(self, average: Average) -> None:
        self.average = average
        if average.skipped:
            # The script may now drop this batch without a step.
            self._passes = min(self._passes, min(self._passes_before) - 1)

    def inherit(self, averages: list[Average | None]) -> None:
        """Those of the members that this one replaces in the middle of a step."""
        if done := [average for average in averages if average is not None]:
            norms = {key: pair for average in done for key, pair in average.norms.items()}
            rows = {key: rhos for average in done for key, rhos in average.row_rhos.items()}
            if len(done) == len(averages):
                self.average = Average(self.params(), any(one.skipped for one in done), norms, rows)

    def hook(self, averager: Averager, patches: Patches, cleanup: contextlib.ExitStack) -> None:
        self._averager, self._cleanup = averager, cleanup
        hook = StepHook(patches, self._step)
        # `minimize` collects the gradients and then calls `_apply_optimize`, which is hooked.
        for name, place in STEP_ENTRIES.items():
            hook.attach(self.optimizer, name, place)
        self.hook_gradients()

    def hook_gradients(self) -> None:
        for param in self.model_params():
            if not (param.stop_gradient or id(param) in self._hooked):
                self._hooked.add(id(param))
                self._cleanup.callback(
                    param.register_hook(functools.partial(self._note_gradient, id(param))).remove
                )

    def _note_gradient(self, key: int, grad: Tensor) -> None:
        self._has_new_gradient = True
        self._averager.note_gradient(key, grad)

    def _step(self, call: StepCall) -> Any:
        if not modes.is_dynamic():
            raise RuntimeError(
                "compress works in dynamic mode: keep the optimizer's step outside to_static."
            )
        if call.pairs is None and (call.args or "closure" in call.kwargs):
            closure = call.args[0] if call.args else call.kwargs.pop("closure")
            call.args = [functools.partial(self._evaluate, closure)]
            return call.proceed()
        with _interrupts.held():
            try:
                if call.begins:
                    self._begin(call.pairs)
                return None if self._skipped else self._update(call)
            except _ClipFailedError:
                # The rank that raised makes no calls for its other groups.
                self._skipped = True
                return None
            except BaseException:
                call.ends = True
                raise
            finally:
                if call.ends:
                    self._passes_before = self._passes_before[1], max(self._passes, 1)
                    self.average, self._passes, self.has_stepped = None, 0, True

    def _begin(self, pairs: Any) -> None:
        self._averaged_at_step = self.average is None
        if self.average is None:
            self._averager.average_at_step(self, self._offered(pairs))
        assert self.average is not None
        skipped = self.average.skipped
        if not (skipped or self._averaged_at_step):
            skipped = self._averager.confirm(bool(self.found_inf))
        if skipped or self._skipped:
            # The scaler reads the answer from the variable that it asked with.
            self.optimizer._set_auxiliary_var("found_inf", skipped)
        self._skipped = skipped

    def _offered(self, pairs: Any) -> list[Tensor]:
        """`minimize` may leave parameters out, and `apply_gradients` may bring other gradients."""
        if not isinstance(pairs, list):
            return self.params()
        own = set(map(id, self.params()))
        pairs = [(param, grad) for param, grad in pairs if grad is not None and id(param) in own]
        params = [param for param, _ in pairs]
        for (param, grad), held in zip(pairs, gradients.of(params), strict=True):
            if held is None or not gradients.is_same(grad, held):
                gradients.put(param, grad)
        return params

    def _update(self, call: StepCall) -> Any:
        assert self.average is not None
        adam, ratios = self.optimizer if self._corrects_v else None, self.average.norm_ratios
        rows = self.average.row_rhos

        def corrected(clip: Any, group: Mapping[str, Any]) -> Any:
            if not (clip or adam):
                return clip
            return CorrectedClip(
                clip, self._clip_together, ratios if self._is_noisy else {}, rows, adam, group
            )

        if isinstance(group := call.pairs, dict):
            own = self.optimizer._param_groups[call.group_index]["params"]
            call.pairs = {
                **group,
                "params": self._averaged_pairs(group.get("params", []), own),
                "grad_clip": corrected(group["grad_clip"], group),
            }
        elif call.pairs is not None:
            call.pairs = self._averaged_pairs(call.pairs, self.params())
        with any_optimizer.clips_replaced(self.optimizer, corrected):
            return call.proceed()

    def _clip_together(self, clip: Any, pairs: Any) -> Any:
        """The replicas would part if one's clip raised, and the others updated."""
        error = None
        try:
            pairs = clip(pairs)
        except Exception as raised:
            error = raised
        if not self._averager.survives(error):
            raise _ClipFailedError
        return pairs

    def _averaged_pairs(self, pairs: Any, own: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The given pairs may lack a gradient that only other ranks had, or hold a sparse one."""
        assert self.average is not None
        if not self._averaged_at_step:
            return pairs
        averaged = set(map(id, self.average.params))
        params = [param for param in own if id(param) in averaged]
        others = [pair for pair in pairs if id(pair[0]) not in averaged]
        return [*zip(params, gradients.of(params), strict=True), *others]

    def _evaluate(self, closure: Callable[[], Tensor]) -> Tensor:
        """L-BFGS decides by the loss and the gradient, so every rank must see the same of both."""
        loss = closure()
        if self.average is None:
            self._averager.average_at_step(self, self.params())
        assert self.average is not None
        if self.average.skipped:
            # With no gradient, it stops where it is.
            fill_gradients(self.average.params, 0.0)
        self.average, self._passes = None, 0
        return self._averager.mean(loss)


@paddle.no_grad()
def fill_gradients(params: list[Tensor], value: float = math.nan) -> None:
    for grad in gradients.of(params):
        if grad is not None and 0 not in grad.shape:
            paddle.assign(paddle.full_like(grad, value), grad)
