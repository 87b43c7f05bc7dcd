"""Goes around the step of an optimizer under `compress`, so that it updates from the mean."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from paddle_ext import _interrupts, _ops
from paddle_ext._paddle import any_optimizer, gradients, modes, reads, storage
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import STEP_ENTRIES, Patches, StepCall, StepHook
from paddle_ext.distributed._attach.correction import ClipFailedError, Correction, Update
from paddle_ext.distributed._attach.cycle import Cycle
from paddle_ext.distributed._attach.recipes import limit_of
from paddle_ext.distributed._attach.shown import Shown
from paddle_ext.distributed._exchange.clipping import Clipping
from paddle_ext.distributed._exchange.precision import NOT_FINITE
from paddle_ext.distributed._exchange.replicas import Replicas
from paddle_ext.distributed._ranks import nccl
from paddle_ext.distributed._ranks.waiting import Call


class StockStep:
    def __init__(
        self,
        cycle: Cycle,
        replicas: Replicas,
        average: Callable[[list[Tensor]], None],
        rates: Callable[[], list[float]],
    ) -> None:
        """`average` is for gradients that nothing has averaged by the time of the step."""
        self._cycle, self._member, self._replicas = cycle, cycle.member, replicas
        self._average, self._rates = average, rates
        self._averaged_at_step = False

    def hook(self, patches: Patches) -> None:
        hook = StepHook(patches, self._step)
        # `minimize` collects the gradients and then calls `_apply_optimize`, which is hooked.
        for name, place in STEP_ENTRIES.items():
            hook.attach(self._member.optimizer, name, place)

    def _step(self, call: StepCall) -> Any:
        if not modes.is_dynamic():
            raise RuntimeError(
                "compress works in dynamic mode: keep the optimizer's step outside to_static."
            )
        closure = call.take_closure()
        if closure is None:
            return self._run(call)
        if not any_optimizer.evaluates_once(self._member.optimizer):
            call.args = [functools.partial(self._evaluate, closure)]
            return call.proceed()
        with paddle.enable_grad():
            loss = closure()
        self._run(call)
        return loss

    def _run(self, call: StepCall) -> Any:
        cycle = self._cycle
        with _interrupts.held():
            try:
                if call.begins:
                    self._begin(call.pairs)
                if cycle.shown is None:
                    return call.proceed()
                result = None if cycle.skipped else self._update(call, cycle.shown)
                if call.ends:
                    nccl.drain()
                if call.ends and cycle.after_step:
                    cycle.after_step()
                return result
            except BaseException:
                call.ends = True
                raise
            finally:
                if call.ends:
                    cycle.end_step()

    def _begin(self, pairs: Any) -> None:
        cycle, member = self._cycle, self._member
        reads.stop_listening(map(id, member.listed()))
        if cycle.steps_alone:
            member.has_stepped_alone = True
            if cycle.skipped and cycle.found_inf is None:
                any_optimizer.set_found_inf(member.optimizer, False)
            cycle.skipped = False
            return
        self._averaged_at_step = cycle.shown is None
        if self._averaged_at_step:
            self._average(self._offered(pairs))
        shown = cycle.shown
        assert shown
        skipped = shown.average.skipped
        if skipped and not self._averaged_at_step:
            cycle.repairs |= cycle.found_inf is not None and not cycle.found_inf
        elif not self._averaged_at_step:
            skipped = self._confirm(shown)
        if skipped or cycle.skipped:
            any_optimizer.set_found_inf(member.optimizer, skipped)
        cycle.skipped = skipped
        # If any rank has looked, all must round the gradients alike.
        is_seen = member.passes.is_watched and not self._averaged_at_step
        if not skipped and ((clips := any_optimizer.clips(member.optimizer)) or is_seen):
            with paddle.no_grad():
                shown.show(is_seen or not all(map(any_optimizer.is_by_norm, clips)))
        self._update_of_step = Update(member, shown)

    def _confirm(self, shown: Shown) -> bool:
        """Collective. Returns whether to skip the update after all."""
        cycle, passes = self._cycle, self._member.passes
        is_unfit = shown.average.care == NOT_FINITE and self._is_unfit(shown)
        skipped, is_watched = self._replicas.confirm(
            bool(cycle.found_inf) or is_unfit, self._rates(), passes.has_looked
        )
        passes.is_watched |= is_watched
        if skipped:
            cycle.discard(shown, set(map(id, shown.params)))
        else:
            cycle.commit(shown)
        return skipped

    def _is_unfit(self, shown: Shown) -> bool:
        params, grads = gradients.present(shown.params)
        check: Any = {"found": storage.scratch([1], "bool"), "limit": limit_of([self._member])}
        return bool(grads and _ops.check_range_(grad=gradients.plain(params, grads), **check)[0])

    def _offered(self, pairs: Any) -> list[Tensor]:
        """`minimize` may leave parameters out, and `apply_gradients` may bring other gradients."""
        if not isinstance(pairs, list):
            return self._member.params()
        own = set(map(id, self._member.params()))
        pairs = [(param, grad) for param, grad in pairs if grad is not None and id(param) in own]
        params = [param for param, _ in pairs]
        for (param, grad), held in zip(pairs, gradients.of(params), strict=True):
            if held is None or not gradients.is_same(grad, held):
                gradients.put(param, grad)
        return params

    def _update(self, call: StepCall, shown: Shown) -> Any:
        member, update = self._member, self._update_of_step

        def corrected(clip: Any, group: Mapping[str, Any]) -> Any:
            is_corrected = member.encoding.codec.needs_correction or member.lazy_rows
            if not (clip or is_corrected or update.is_fused):
                return clip
            return Correction(clip, Clipping(self._replicas), update, group)

        if isinstance(group := call.pairs, dict):
            own = any_optimizer.groups(member.optimizer)[call.group_index]["params"]
            call.pairs = {
                **group,
                "params": self._averaged_pairs(shown, group.get("params", []), own),
                "grad_clip": corrected(group["grad_clip"], group),
            }
        elif call.pairs is not None:
            call.pairs = self._averaged_pairs(shown, call.pairs, member.params())
        try:
            with any_optimizer.clips_replaced(member.optimizer, corrected):
                result = call.proceed()
        except ClipFailedError as failure:
            # Every rank skips the rest of the step, also the one that now raises its clip's error.
            self._cycle.skipped = True
            failure.clipping.report()
            return None
        if not call.ends:
            return result
        if shown.is_shown and member.is_watched:
            update.show_again()
        else:
            self._cycle.show_after_step = update.show_again
        member.unread.append(update.conclusion(self._cycle))
        return result

    def _averaged_pairs(
        self, shown: Shown, pairs: Any, own: list[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """The given pairs may lack a gradient that only other ranks had, or hold a sparse one."""
        if not self._averaged_at_step:
            return pairs
        lazy_rows = self._member.lazy_rows
        averaged = set(map(id, shown.params)) | (lazy_rows.ids if lazy_rows else set())
        params = [param for param in own if id(param) in averaged]
        others = [pair for pair in pairs if id(pair[0]) not in averaged]
        return [*zip(params, gradients.of(params), strict=True), *others]

    def _evaluate(self, closure: Callable[[], Tensor]) -> Tensor:
        """L-BFGS decides by the loss and the gradient, so every rank must see the same of both."""
        loss, cycle = closure(), self._cycle
        with _interrupts.held():
            self._begin(None)
            if shown := cycle.shown:
                if cycle.skipped:
                    # With no gradient, it stops where it is.
                    gradients.fill(shown.params, 0.0)
                with paddle.no_grad():
                    pairs = list(zip(shown.params, gradients.of(shown.params), strict=True))
                    self._update_of_step.turn_back(pairs, {})
            cycle.end_step()
        replicas = self._replicas.connect().replicas
        if not (shown and replicas):
            return loss
        losses = replicas.gather_json(loss.item(), Call.CLOSURE)
        return paddle.full(loss.shape, math.fsum(losses) / len(losses), loss.dtype)
