"""Follows one optimizer's gradients from a backward pass, through their mean, to the step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Set
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import any_optimizer, gradients, reads, storage
from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._attach.members import Member
from paddle_ext.distributed._attach.shown import Shown
from paddle_ext.distributed._exchange import norms
from paddle_ext.distributed._exchange.averager import Averager
from paddle_ext.distributed._exchange.into_gradients import Average
from paddle_ext.distributed._exchange.precision import NOT_FINITE, SPIKE
from paddle_ext.distributed._wire import fingerprints

_UNUSUAL = SPIKE, NOT_FINITE


class Cycle:
    def __init__(self, member: Member, averager: Averager) -> None:
        self.member, self._averager = member, averager
        # None while the gradients are this rank's own.
        self.shown: Shown | None = None
        # The ids of the parameters whose gradient the script has read since the last mean or step.
        self._read: set[int] = set()
        # Whether the dense job would have averaged them by now, though they are this rank's own.
        self.is_owed = False
        # Of the pass under way: whether DataParallel would average it, or None without that.
        self.syncs: bool | None = None
        # Since the last step, whether DataParallel has had a pass, and whether one was averaged.
        self._has_wrapper = self._was_synced = False
        # Of the step under way, or else of the last one.
        self.skipped = False
        # From a step until the next pass: shows the gradients that the step has turned back.
        self.show_after_step: Callable[[], None] | None = None
        # Whether the script has repaired gradients that a scaler would have skipped.
        self.repairs = False
        # Collective, after each step that was averaged.
        self.after_step: Callable[[], None] | None = None

    @property
    def found_inf(self) -> Any:
        """What a scaler has found, which it says just before the step."""
        found = any_optimizer.found_inf(self.member.optimizer)
        return None if self.skipped and found is True else found

    @property
    def steps_alone(self) -> bool:
        """Whether a step now is on this rank's own gradients, as it would be in the dense job."""
        member = self.member
        if self.shown or self.is_owed or member.stage_1:
            return False
        return member.is_found or self._has_wrapper or not member.params()

    def note_pass(self, synced: bool) -> None:
        """Of DataParallel."""
        self._has_wrapper, self._was_synced = True, synced
        if synced:
            self.ask()

    def ask(self) -> None:
        """The dense job would average now."""
        self.reopen()
        self.member.passes.count += 1
        self.is_owed = True

    def listen(self) -> None:
        """For the script's looks at the gradients."""
        reads.listen(map(id, self.member.listed()), self._note_read)

    def _note_read(self, key: int) -> None:
        self._read.add(key)
        if len(self._read) == 1:
            self._note_look()

    @paddle.no_grad()
    def _note_look(self) -> None:
        self.member.passes.has_looked = True
        if self.shown:
            self.shown.show(may_be_edited=True)
        elif show := self.show_after_step:
            self.show_after_step = None
            show()

    def note_gradient(self, key: int) -> None:
        """Another pass is about to add to the gradients. One that DataParallel knows nothing of
        edits the mean that it has made, as a script's own term does."""
        if self.syncs is None and self._was_synced:
            self._note_look()
        else:
            # Fleet's hook has already added to this one's main_grad.
            self.reopen([key] * any(map(gradients.has_main_grad, self.member.listed()[:1])))

    def receive(self, average: Average, is_early: bool, is_scaled: bool) -> None:
        """Collective."""
        member, own = self.member, set(map(id, self.member.params()))
        params, grads = gradients.present(param for param in average.params if id(param) in own)
        ratios, prints = average.norms.ratios(params) if average.norms and params else None, None
        if average.part_prints:
            self._listen_for_echo(average.own_prints.values(), average.part_prints)
        elif member.may_echo(average) and params:
            prints = fingerprints.table(grads)
            mine = (average.own_prints[id(p)] for p in params if id(p) in average.own_prints)
            true_norm = self._listen_for_echo(mine, Reading(prints))
            if ratios is None:
                ratios = self._pooled_ratios(params, true_norm, prints)
                self._averager.counters.guessed_norms.append(prints * ratios.unsqueeze(1))
        self.shown, self.is_owed = Shown(average, params, ratios, prints), False
        self.show_after_step, self._read = None, set()
        if is_early and (member.is_watched or is_scaled or average.own):
            self.shown.show(may_be_edited=True)

    def _listen_for_echo(self, own_prints: Iterable[Array], prints: Reading) -> float:
        """Collective. `prints` are the mean's. Returns the true norm of all tensors together."""
        member, replicas = self.member, self._averager.replicas
        true, echo = replicas.mean_of(fingerprints.pooled(own_prints)), member.precision.echo
        add = functools.partial(echo.add, true, momentum=any_optimizer.momentum(member.optimizer))
        if owners := replicas.route.owners:
            add(replicas.mean_of(fingerprints.pooled(prints.array)) * owners.all.size)
        else:
            member.unread.append(lambda: add(fingerprints.pooled(prints.array)))
        return float(np.linalg.norm(true))

    def _pooled_ratios(self, params: TensorList, true_norm: float, prints: Tensor) -> Tensor:
        """One for all tensors whose codec is noisy."""
        member, true = self.member, paddle.full([1], true_norm, "float64")
        ratio = norms.ratios(true, fingerprints.pooled_norm(prints)).astype("float32")
        is_exact = np.isin(params.addresses, [*member.precision.four_bit, *member.dense_ids])
        return storage.rows(paddle.concat([ratio, paddle.ones_like(ratio)]), is_exact.astype(int))

    def reopen(self, leave_out: Iterable[int] = ()) -> None:
        """The mean gets no step as it is."""
        if (shown := self.shown) is None:
            return
        self.shown, average, passes = None, shown.average, self.member.passes
        if average.skipped:
            return
        if self.member.all_parts:
            # What a reduce leaves can only be dropped, and Fleet may have freed it.
            self.discard(shown, set(map(id, shown.params)))
            return
        to_own = bool(average.own) and self.syncs is not False
        multiples = shown.take_back(list(leave_out), to_own)
        kept = {key for key, multiple in multiples.items() if multiple != 0}
        if not np.isin(list(multiples.values()), (0, 1)).all():
            passes.has_looked = True
        self.is_owed = to_own and bool(kept)
        # A look at a main_grad can't be heard.
        is_heard = reads.are_heard(shown.params[:1])
        if average.care not in _UNUSUAL:
            read = self._read if is_heard else set(multiples)
            self.member.precision.noticed_reads |= self._noisy(read)
        self.notice(average.care, {key for key in kept if np.isnan(multiples[key])})
        if self.syncs is False:
            # The mean is about to be mixed with this rank's own gradient.
            self.notice(average.care, kept)
            self.commit(shown)
        if not to_own:
            self.discard(shown, set(map(id, shown.params)) - kept)

    def commit(self, shown: Shown) -> None:
        if shown.average.commit:
            shown.average.commit()

    def discard(self, shown: Shown, keys: Set[int]) -> None:
        """A residual belongs to the gradient that left it, so it goes when that is dropped."""
        if shown.average.commit or shown.average.care:
            return
        if self.member.all_parts:
            self._averager.residuals.drop(part.param for part in self.member.all_parts.all)
        elif keys:
            self._drop_residuals(keys)

    def notice(self, care: str | None, edited: Set[int]) -> None:
        """An edit of an unusual gradient says nothing of the usual ones."""
        if edited and care not in _UNUSUAL:
            member = self.member
            member.passes.has_looked = True
            if fresh := self._noisy(edited) - member.precision.edited:
                member.precision.noticed |= fresh
                self._drop_residuals(edited)

    def note_factor(self, care: str | None, factor: float | None, norm: float) -> None:
        """`factor` is what the script and the clips have multiplied the mean by, if that has been
        measured. Otherwise only clips by norm have seen it, and the ranks' `norm` tells."""
        member = self.member
        if factor is None and norm:
            clips = filter(any_optimizer.is_by_norm, any_optimizer.clips(member.optimizer))
            factor = min([norm, *(clip.clip_norm for clip in clips)]) / norm
        if member.encoding.codec.needs_correction:
            precision = member.precision
            precision.leak.add(None if care in _UNUSUAL else factor, norm, precision.steps)

    def _noisy(self, keys: Set[int]) -> set[int]:
        """The ids of what travels for these parameters, if that usually has under 4 bits."""
        member = self.member
        if not (keys and member.encoding.codec.needs_correction):
            return set()
        return member.traveller_ids(keys) - member.dense_ids

    def _drop_residuals(self, keys: Set[int]) -> None:
        own = self.member.traveller_ids(keys)
        params: list[Tensor] = [p for p, _ in self.member.travellers() if id(p) in own]
        self._averager.residuals.drop(params)

    def end_step(self) -> None:
        member = self.member
        if not self.steps_alone:
            member.passes.end_step()
            member.precision.steps += not self.skipped
        self.shown, self.is_owed, self._has_wrapper, self._was_synced = None, False, False, False
        member.has_stepped, self._read = True, set()
        self.listen()
