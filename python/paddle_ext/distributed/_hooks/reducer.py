"""Follows one optimizer's gradients from a backward pass, through their mean, to the step."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_ext import _ops
from paddle_ext._paddle import any_optimizer, gradients, modes, reads, storage
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.fallback import NOT_FINITE, SPIKE, Fallback
from paddle_ext.distributed._core.vote import Checked, Flags, Step
from paddle_ext.distributed._hooks.decoded import IntoGradients
from paddle_ext.distributed._hooks.mean import Mean, receive_mean
from paddle_ext.distributed._hooks.parameters import Parameters
from paddle_ext.distributed._hooks.policy import Policy

# What a script does with such a gradient says nothing of the usual ones.
_UNUSUAL = SPIKE, NOT_FINITE
_REMEMBERED_STEPS = 100


class State(enum.Enum):
    """A step goes through these in order. Another backward pass leads back from AVERAGED."""

    # The gradients are this rank's own, as they would be in the dense job.
    LOCAL = enum.auto()
    # They are this rank's own, but the dense job would have averaged them by now.
    NEEDS_SYNC = enum.auto()
    # They hold the mean, which the script may look at.
    AVERAGED = enum.auto()
    # The optimizer is in a step on that mean.
    UPDATING = enum.auto()


@dataclass
class PassCounts:
    """So many passes have asked for the mean: since the last step, and in each step before.

    Only the work depends on them, and never what a script sees.
    """

    count: int = 0
    history: list[int] = field(default_factory=list)

    def add(self) -> None:
        self.count += 1

    def may_go_on(self, ahead: int = 0) -> bool:
        """Says whether another pass may well follow the last one, or one that is so many ahead."""
        return len(self.history) > 1 and self.count + ahead != max(self.history)

    def went_on_lately(self, ahead: int) -> bool:
        """Says whether each of the last two steps has gone on after such a pass."""
        return len(self.history) > 1 and self.count + ahead < min(self.history[-2:])

    def end_step(self) -> None:
        self.history = [*self.history, max(self.count, 1)][-_REMEMBERED_STEPS:]
        self.count = 0


class Memory(NamedTuple):
    """A reducer has learnt this of its script, and a checkpoint keeps it."""

    fallback: Fallback
    passes: PassCounts
    # Whether the script has ever looked at a mean: on any rank, as they have agreed, and on this.
    has_any_looked: bool = False
    has_looked: bool = False


class Findings(NamedTuple):
    """An update has found that the script had done this to the gradients."""

    edited_ids: Set[int]
    # What it and the clips had multiplied the others by, if that was measured.
    factor: float | None


class Reducer:
    def __init__(
        self, parameters: Parameters, bits: int | None, exchange: Exchange, has_stepped_alone: bool
    ) -> None:
        self.parameters, self._exchange = parameters, exchange
        self.policy = Policy(parameters, bits, exchange)
        self.state, self.passes = State.LOCAL, PassCounts()
        # It is there in the states AVERAGED and UPDATING.
        self.mean: Mean | None = None
        # Of the step under way, or else of the last one.
        self.skipped = self.may_fail = False
        # Whether it has taken a step, and one on gradients that nothing has averaged.
        self.has_stepped, self.has_stepped_alone = False, has_stepped_alone
        # Whether the script has repaired gradients that a scaler would have skipped.
        self.repairs = False
        self._has_any_looked = self._has_looked = False
        # The ids of the parameters whose gradient the script has read since the last mean or step.
        self._read: set[int] = set()
        # Whether DataParallel would average the pass under way. It is None without that wrapper.
        self._syncs: bool | None = None
        # Whether it did so in its last pass since the last step. It is None if it has had none.
        self._last_synced: bool | None = None
        # From a step until the next pass, this rescales the gradients for a late look.
        self._rescale_again: Callable[[], None] | None = None
        # Whether the residuals have been loaded since the last exchange.
        self._is_restored = False

    def _enter(self, state: State, mean: Mean | None = None) -> None:
        self.state, self.mean = state, mean

    # The backward pass.

    def begin_pass(self, syncs: bool | None) -> None:
        self._syncs = syncs

    def note_gradient(self, param_id: int) -> None:
        """A pass is about to add to this parameter's gradient."""
        self._rescale_again = None
        if self.mean is None:
            return
        if self._syncs is None and self._last_synced:
            # DataParallel knows nothing of this pass, which so edits the mean as a script may.
            self._note_look()
        elif any(map(gradients.has_main_grad, self.parameters.updated()[:1])):
            # Fleet's hook has already added to this one's main_grad.
            self._reopen(leave_out=[param_id])
        else:
            self._reopen()

    def note_pass(self, synced: bool) -> None:
        """A pass of DataParallel has reached the parameters."""
        self._last_synced = synced
        if synced:
            self.ask()

    def end_pass(self) -> None:
        self._syncs = None

    def ask(self) -> None:
        """The dense job would average now."""
        self._reopen()
        self.passes.add()
        self._enter(State.NEEDS_SYNC)

    def ask_by_step(self) -> None:
        """The dense job would average now, but nothing looks at the gradients before the step."""
        if self.state is State.LOCAL:
            self._enter(State.NEEDS_SYNC)

    @paddle.no_grad()
    @modes.without_autocast()
    def _reopen(self, leave_out: Sequence[int] = ()) -> None:
        """The mean gets no step as it is."""
        if (mean := self.mean) is None:
            return
        self._enter(State.LOCAL)
        if mean.skipped:
            return
        if self.parameters.all_parts:
            # What a reduce-scatter leaves can only be dropped, and Fleet may have freed it.
            self._discard(mean, set(map(id, mean.params)))
            return
        to_own = mean.is_provisional and self._syncs is not False
        multiples = mean.take_back(leave_out, to_own)
        kept = {key for key, multiple in multiples.items() if multiple != 0}
        self._has_looked |= not np.isin(list(multiples.values()), (0, 1)).all()
        if to_own and kept:
            self._enter(State.NEEDS_SYNC)
        if mean.fallback not in _UNUSUAL:
            # A look at a main_grad can't be heard.
            read = self._read if reads.are_heard(mean.params[:1]) else set(multiples)
            self.policy.fallback.notice_reads(self._noisy(read))
        self._notice_edits(mean.fallback, {key for key in kept if np.isnan(multiples[key])})
        if self._syncs is False:
            # The mean is about to be mixed with this rank's own gradient.
            self._notice_edits(mean.fallback, kept)
            mean.commit()
        if not to_own:
            self._discard(mean, set(map(id, mean.params)) - kept)

    def _discard(self, mean: Mean, ids: Set[int]) -> None:
        """A residual belongs to the gradient that left it, so it goes when that is dropped."""
        if mean.has_left_residuals and self.parameters.all_parts:
            self._exchange.residuals.drop(self.parameters.parts.values())
        elif mean.has_left_residuals:
            self._exchange.residuals.drop(self.parameters.positions_of_ids(ids))

    # The script's looks and edits.

    def listen(self) -> None:
        reads.listen(map(id, self.parameters.updated()), self._note_read)

    def stop_listening(self) -> None:
        reads.stop_listening(map(id, self.parameters.updated()))

    @property
    def is_watched(self) -> bool:
        """The script may see the gradients at any time, perhaps without a look that we hear of."""
        if self._has_any_looked or self.parameters.all_parts:
            return True
        return not reads.are_heard(self.parameters.updated()[:1])

    def _note_read(self, param_id: int) -> None:
        self._read.add(param_id)
        if len(self._read) == 1:
            self._note_look()

    @paddle.no_grad()
    @modes.without_autocast()
    def _note_look(self) -> None:
        self._has_looked = True
        if self.mean:
            self.mean.rescale(may_be_edited=True)
        elif rescale := self._rescale_again:
            self._rescale_again = None
            rescale()

    def _notice_edits(self, fallback: str | None, ids: Set[int]) -> None:
        if ids and fallback not in _UNUSUAL:
            self._has_looked = True
            if self.policy.fallback.notice_edits(self._noisy(ids)):
                self._exchange.residuals.drop(self.parameters.positions_of_ids(ids))

    def _noisy(self, ids: Set[int]) -> set[int]:
        """Returns the entries of these parameters that usually have under 4 bits."""
        positions, entries = self.parameters.positions_of_ids(ids), self._exchange.entries
        return {i for i in positions if entries[i].encoding.codec.needs_correction}

    # The exchange.

    @property
    def needs_each_norm(self) -> bool:
        """Otherwise one pooled sketch does, which costs a small model far fewer bytes."""
        has_clip = bool(any_optimizer.clips(self.parameters.optimizer))
        return not self.policy.is_linear or has_clip or self.is_watched

    @property
    def found_inf(self) -> Any:
        """A scaler says this just before the step."""
        found = any_optimizer.found_inf(self.parameters.optimizer)
        return None if self.skipped and found is True else found

    def flags(self) -> Flags:
        self.policy.settle()
        return self.policy.flags().union(self._flags_of_script())

    def _flags_of_script(self) -> Flags:
        clips = any_optimizer.clips(self.parameters.optimizer)
        may_fail = not all(map(any_optimizer.is_stock_clip, clips))
        return Flags(has_looked=self._has_looked, may_fail=may_fail)

    def receive(self, own: Checked, step: Step, decoded: IntoGradients, is_early: bool) -> None:
        """All ranks call this, once the step's mean is in the gradients."""
        self._has_any_looked |= step.flags.has_looked
        mean = receive_mean(
            self.parameters, self.policy, self._exchange, own, step, decoded, is_early
        )
        self._enter(State.AVERAGED, mean)
        self._rescale_again, self._read, self._is_restored = None, set(), False
        if is_early and (self.is_watched or step.loss_scale != 1 or mean.is_provisional):
            mean.rescale(may_be_edited=True)

    # The step.

    @property
    def steps_alone(self) -> bool:
        """A step now is on this rank's own gradients, as it would be in the dense job."""
        parameters = self.parameters
        if self.state is not State.LOCAL or parameters.is_sharded:
            return False
        return parameters.is_found or self._last_synced is not None or not parameters.averaged()

    def begin_step_alone(self) -> None:
        if self.skipped and self.found_inf is None:
            any_optimizer.set_found_inf(self.parameters.optimizer, False)
        self.has_stepped_alone, self.skipped = True, False

    def begin_step(self, rates: Sequence[float]) -> Mean:
        """All ranks call this on a mean, and decide whether to skip the update."""
        mean, optimizer = self.mean, self.parameters.optimizer
        assert mean
        skipped, self.may_fail = mean.skipped, mean.may_fail
        if mean.is_early and skipped:
            self.repairs |= self.found_inf is not None and not self.found_inf
        elif mean.is_early:
            skipped = self._confirm(mean, rates)
        if skipped or self.skipped:
            any_optimizer.set_found_inf(optimizer, skipped)
        self.skipped = skipped
        # If any rank has looked, all must round the gradients alike.
        is_seen, clips = self._has_any_looked and mean.is_early, any_optimizer.clips(optimizer)
        if (clips or is_seen) and not skipped:
            # An early mean has been measured if it is watched, and a late one must fall back alike.
            with paddle.no_grad():
                mean.rescale(self.is_watched or not all(map(any_optimizer.is_by_norm, clips)))
        self._enter(State.UPDATING, mean)
        return mean

    def _confirm(self, mean: Mean, rates: Sequence[float]) -> bool:
        """A scaler and a schedule may have their say only now. Returns whether to skip."""
        skip = bool(self.found_inf) or (mean.fallback == NOT_FINITE and self._is_out_of_range(mean))
        skipped, flags = self._exchange.confirm(skip, self._flags_of_script(), rates)
        self._has_any_looked |= flags.has_looked
        self.may_fail = flags.may_fail
        if skipped:
            self._discard(mean, set(map(id, mean.params)))
        else:
            mean.commit()
        return skipped

    def _is_out_of_range(self, mean: Mean) -> bool:
        params, grads = gradients.present(mean.params)
        check: Any = {"found": storage.scratch([1], "bool"), "limit": self.policy.limit}
        return bool(grads and _ops.check_range_(grad=gradients.plain(params, grads), **check)[0])

    def skip_rest_of_step(self) -> None:
        self.skipped = True

    def note_update(
        self, mean: Mean, read_findings: Callable[[], Findings], rescale_again: Callable[[], None]
    ) -> None:
        """The update has undone the rescaling, and a script may also look after the step."""
        if mean.is_rescaled and self.is_watched:
            rescale_again()
        else:
            self._rescale_again = rescale_again
        terms = mean.fallback, mean.norm, mean.loss_scale
        self.policy.later(lambda: self._conclude(read_findings(), *terms))

    def _conclude(
        self, findings: Findings, fallback: str | None, norm: float, loss_scale: float
    ) -> None:
        self._notice_edits(fallback, findings.edited_ids)
        factor = None if findings.factor is None else loss_scale * findings.factor
        if factor is None and norm:
            # Only clips by norm have seen the gradients, and the ranks' norm tells their factor.
            clips = filter(any_optimizer.is_by_norm, any_optimizer.clips(self.parameters.optimizer))
            factor = min([norm, *(clip.clip_norm for clip in clips)]) / norm
        if self.policy.is_noisy:
            history = self.policy.fallback
            history.leak.add(None if fallback in _UNUSUAL else factor, norm, history.steps)

    def end_step(self) -> None:
        if not self.steps_alone:
            self.passes.end_step()
            if not self.skipped:
                self.policy.fallback.count_step()
        self._enter(State.LOCAL)
        self.has_stepped, self._last_synced, self._read = True, None, set()
        self.listen()

    # Checkpoints.

    def memory(self) -> Memory:
        return Memory(self.policy.fallback, self.passes, self._has_any_looked, self._has_looked)

    def restore(self, memory: Memory) -> None:
        """The exchange has loaded a checkpoint, which the optimizer's own may yet follow."""
        self._remember(memory)
        self._is_restored = True

    def note_load(self) -> None:
        """The optimizer has loaded a checkpoint. Nothing is left of the run that it abandons."""
        if self._is_restored:
            return
        self._exchange.forget(self.parameters.positions)
        self._remember(Memory(Fallback(), PassCounts()))
        # A mean that is waiting for its step now goes through an exchange of the new run.
        if self.mean:
            self._enter(State.NEEDS_SYNC)

    def _remember(self, memory: Memory) -> None:
        self.policy.restart(memory.fallback)
        _, self.passes, self._has_any_looked, self._has_looked = memory
