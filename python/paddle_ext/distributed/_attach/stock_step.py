"""Goes around the step of an optimizer under `compress`, so that it updates from the mean."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import any_optimizer, gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.patches import STEP_ENTRIES, Patches, StepCall, StepHook
from paddle_ext.distributed._attach.correction import ClipFailedError, Correction
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._exchange.clipping import Clipping
from paddle_ext.distributed._exchange.replicas import Replicas
from paddle_ext.distributed._exchange.sinks import Average
from paddle_ext.distributed._ranks.waiting import Call


class StockStep:
    def __init__(
        self,
        member: Member,
        replicas: Replicas,
        average: Callable[[list[Tensor]], Average],
        rates: Callable[[], list[float]],
    ) -> None:
        """`average` is for gradients that nothing has averaged by the time of the step."""
        self._member, self._replicas, self._average, self._rates = member, replicas, average, rates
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
        if call.pairs is None and (call.args or "closure" in call.kwargs):
            closure = call.args[0] if call.args else call.kwargs.pop("closure")
            call.args = [functools.partial(self._evaluate, closure)]
            return call.proceed()
        member = self._member
        with _interrupts.held():
            try:
                if call.begins:
                    self._begin(call.pairs)
                return None if member.skipped else self._update(call)
            except ClipFailedError:
                # The rank that raised makes no calls for its other groups.
                member.skipped = True
                return None
            except BaseException:
                call.ends = True
                raise
            finally:
                if call.ends:
                    member.passes.end_step()
                    member.average, member.has_stepped = None, True

    def _begin(self, pairs: Any) -> None:
        member = self._member
        self._averaged_at_step = member.average is None
        skipped = (member.average or self._average(self._offered(pairs))).skipped
        if not (skipped or self._averaged_at_step):
            skipped = self._replicas.confirm(bool(member.found_inf), self._rates())
        if skipped or member.skipped:
            any_optimizer.set_found_inf(member.optimizer, skipped)
        member.skipped = skipped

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

    def _update(self, call: StepCall) -> Any:
        member, average = self._member, self._member.average
        assert average is not None
        adam = member.optimizer if member.corrects_v else None
        sizes = average if member.encoding.codec.needs_correction else Average((), False, {})

        def corrected(clip: Any, group: Mapping[str, Any]) -> Any:
            if not (clip or adam):
                return clip
            return Correction(clip, Clipping(self._replicas), sizes, adam, group)

        if isinstance(group := call.pairs, dict):
            own = any_optimizer.groups(member.optimizer)[call.group_index]["params"]
            call.pairs = {
                **group,
                "params": self._averaged_pairs(average, group.get("params", []), own),
                "grad_clip": corrected(group["grad_clip"], group),
            }
        elif call.pairs is not None:
            call.pairs = self._averaged_pairs(average, call.pairs, member.params())
        with any_optimizer.clips_replaced(member.optimizer, corrected):
            return call.proceed()

    def _averaged_pairs(
        self, average: Average, pairs: Any, own: list[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """The given pairs may lack a gradient that only other ranks had, or hold a sparse one."""
        if not self._averaged_at_step:
            return pairs
        averaged = set(map(id, average.params))
        params = [param for param in own if id(param) in averaged]
        others = [pair for pair in pairs if id(pair[0]) not in averaged]
        return [*zip(params, gradients.of(params), strict=True), *others]

    def _evaluate(self, closure: Callable[[], Tensor]) -> Tensor:
        """L-BFGS decides by the loss and the gradient, so every rank must see the same of both."""
        loss, member = closure(), self._member
        if (average := member.average or self._average(member.params())).skipped:
            # With no gradient, it stops where it is.
            gradients.fill(average.params, 0.0)
        member.average = None
        member.passes.restart()
        replicas = self._replicas.connect().replicas
        assert replicas
        losses = replicas.gather_json(loss.item(), Call.CLOSURE)
        return paddle.full(loss.shape, math.fsum(losses) / len(losses), loss.dtype)
