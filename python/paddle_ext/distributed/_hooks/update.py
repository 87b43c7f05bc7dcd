"""Goes around the step of an optimizer under `compress`, so that it updates from the mean."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import any_optimizer, gradients, modes
from paddle_ext._paddle.modes import Pairs, Tensor
from paddle_ext._paddle.patches import STEP_ENTRIES, Patches, StepCall, StepHook
from paddle_ext.distributed._comm.watchdog import Call
from paddle_ext.distributed._core.clip import ClipGuard
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._hooks.correction import Correction
from paddle_ext.distributed._hooks.mean import Mean
from paddle_ext.distributed._hooks.reducer import Reducer, State


class _ClipFailedError(Exception):
    """A clip has raised on some rank. This ends the optimizer's step before the update."""

    def __init__(self, guard: ClipGuard) -> None:
        self.guard = guard


class _CorrectingClip:
    """It stands for a clip, or for the lack of one, since that runs just before the update."""

    def __init__(
        self, clip: Any, guard: ClipGuard, correction: Correction, group: Mapping[str, Any]
    ) -> None:
        self._clip, self._guard, self._correction, self._group = clip, guard, correction, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._clip, name)

    @paddle.no_grad()
    def __call__(self, pairs: Pairs) -> Pairs:
        if self._clip:
            pairs = self._guard.run(self._clip, pairs)
            if self._guard.has_failed():
                raise _ClipFailedError(self._guard)
        return self._correction.run_fused(self._correction.apply(pairs, self._group), self._group)


class OptimizerStep:
    def __init__(
        self,
        reducer: Reducer,
        exchange: Exchange,
        average: Callable[[list[Tensor]], None],
        rates: Callable[[], list[float]],
        after_step: Callable[[], None],
    ) -> None:
        """`average` is for gradients that nothing has averaged by the time of the step. All ranks
        call `after_step` at the end of each step on a mean."""
        self._reducer, self._parameters, self._exchange = reducer, reducer.parameters, exchange
        self._average, self._rates, self._after_step = average, rates, after_step
        # The ids of Adam's second moments that are past their first steps.
        self._grown_moments: set[int] = set()

    def wrap(self, patches: Patches) -> None:
        hook = StepHook(patches, self._step)
        # `minimize` collects the gradients and then calls `_apply_optimize`, which is wrapped.
        for name, place in STEP_ENTRIES.items():
            hook.attach(self._parameters.optimizer, name, place)
        patches.wrap(self._parameters.optimizer, "set_state_dict", self._load)

    def _step(self, call: StepCall) -> Any:
        if not modes.is_dynamic():
            raise RuntimeError(
                "compress works in dynamic mode: keep the optimizer's step outside to_static."
            )
        closure = call.take_closure()
        if closure is None:
            return self._run(call)
        if not any_optimizer.evaluates_once(self._parameters.optimizer):
            return call.proceed_with_closure(functools.partial(self._evaluate, closure))
        with paddle.enable_grad():
            loss = closure()
        self._run(call)
        return loss

    def _run(self, call: StepCall) -> Any:
        """Fleet's wrappers call once for each parameter group."""
        reducer, ends = self._reducer, True
        with _interrupts.held():
            try:
                if call.begins:
                    self._begin(call.pairs)
                if reducer.state is State.UPDATING:
                    result = None if reducer.skipped else self._update(call)
                    if call.ends:
                        self._exchange.drain()
                        self._after_step()
                else:
                    result = call.proceed()
                ends = call.ends
            finally:
                if ends:
                    reducer.end_step()
        return result

    def _begin(self, pairs: Any) -> None:
        reducer = self._reducer
        reducer.stop_listening()
        if reducer.steps_alone:
            reducer.begin_step_alone()
            return
        if reducer.mean is None:
            self._average(self._offered(pairs))
        mean = reducer.begin_step(self._rates())
        self._correction = Correction(self._parameters, reducer.policy, mean, self._grown_moments)

    def _offered(self, pairs: Any) -> list[Tensor]:
        """`minimize` may leave parameters out, and `apply_gradients` may bring other gradients."""
        if not isinstance(pairs, list):
            return self._parameters.averaged()
        own = set(map(id, self._parameters.averaged()))
        pairs = [(param, grad) for param, grad in pairs if grad is not None and id(param) in own]
        params = [param for param, _ in pairs]
        for (param, grad), held in zip(pairs, gradients.of(params), strict=True):
            if held is None or not gradients.is_same(grad, held):
                gradients.put(param, grad)
        return params

    def _update(self, call: StepCall) -> Any:
        reducer, optimizer, correction = self._reducer, self._parameters.optimizer, self._correction
        mean, pairs = correction.mean, call.pairs

        def correcting(clip: Any, group: Mapping[str, Any]) -> Any:
            if not (clip or correction.is_needed):
                return clip
            guard = ClipGuard(self._exchange.replicas, reducer.may_fail)
            return _CorrectingClip(clip, guard, correction, group)

        if isinstance(group := pairs, dict):
            own = any_optimizer.groups(optimizer)[call.group_index]["params"]
            params = self._averaged_pairs(mean, group.get("params", []), own)
            pairs = group | {"params": params, "grad_clip": correcting(group["grad_clip"], group)}
        elif pairs is not None:
            pairs = self._averaged_pairs(mean, pairs, self._parameters.averaged())
        try:
            with any_optimizer.clips_replaced(optimizer, correcting):
                result = call.proceed(pairs)
        except _ClipFailedError as failure:
            # Every rank skips the rest of the step, also the one that now raises its clip's error.
            reducer.skip_rest_of_step()
            failure.guard.report()
            return None
        if call.ends:
            reducer.note_update(mean, correction.findings(), correction.rescale_again)
        return result

    def _averaged_pairs(self, mean: Mean, pairs: Any, own: list[Tensor]) -> Pairs:
        """The given pairs may lack a gradient that only other ranks had, or hold a sparse one."""
        if mean.is_early:
            return pairs
        lazy_rows = self._parameters.lazy_rows
        averaged = set(map(id, mean.params)) | (lazy_rows.ids if lazy_rows else set())
        params = [param for param in own if id(param) in averaged]
        others = [pair for pair in pairs if id(pair[0]) not in averaged]
        return [*zip(params, gradients.of(params), strict=True), *others]

    def _evaluate(self, closure: Callable[[], Tensor]) -> Tensor:
        """L-BFGS decides by the loss and the gradient, so every rank must see the same of both."""
        loss, reducer = closure(), self._reducer
        with _interrupts.held():
            self._begin(None)
            if mean := reducer.mean:
                if reducer.skipped:
                    # With no gradient, it stops where it is.
                    gradients.fill(mean.params, 0.0)
                with paddle.no_grad():
                    pairs = list(zip(mean.params, gradients.of(mean.params), strict=True))
                    self._correction.apply(pairs, {})
            reducer.end_step()
        if not (mean and (replicas := self._exchange.replicas.peers.replicas)):
            return loss
        losses = replicas.gather_json(loss.item(), Call.CLOSURE)
        return paddle.full(loss.shape, math.fsum(losses) / len(losses), loss.dtype)

    def _load(self, set_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self._reducer.policy.settle()
        self._exchange.entries.compare_again()
        result = set_state_dict(*args, **kwargs)
        self._grown_moments.clear()
        self._reducer.note_load()
        return result
