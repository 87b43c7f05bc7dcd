"""Chooses an optimizer's bits, and tells the user when something gets more.

One bit is right only for an update that is linear in the gradient, or whose noise we correct. What
the script does with the gradients may ask for more as well: see `_core/fallback.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from _paddle_ext_command import report
from paddle_ext._paddle import any_optimizer
from paddle_ext._paddle.readings import Reading
from paddle_ext._paddle.tensor_list import Index
from paddle_ext.distributed._core import sketch
from paddle_ext.distributed._core.codec import (
    BINARY,
    BY_BITS,
    DENSE,
    FOUR_BIT,
    LARGEST_GRADIENT,
    LARGEST_SQUARED_GRADIENT,
    Codec,
    Encoding,
)
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.fallback import (
    EDITED,
    NOT_FINITE,
    READ,
    UNSTABLE,
    VARYING,
    Fallback,
)
from paddle_ext.distributed._core.vote import Checked, Flags, Step
from paddle_ext.distributed._hooks.parameters import Parameters

# The suites' subclasses that write AdamW's update anew. test/suites/ shows that they train at 1 bit
# as they do densely.
_TESTED = {
    "paddleformers.utils.optimizer.AdamWCustom",
    "paddlenlp.utils.optimizer.AdamWCustom",
}
_OVERRIDE = "bits=1 (--bits 1 under paddle-ext run) overrides this."
_WHY = {
    VARYING: "the factor on its gradients, such as a clip's, varies much between steps",
    UNSTABLE: "at this rate it would magnify the noise of fewer bits",
    READ: "the script reads them between two backward passes of a step",
    EDITED: "the script changes them in another way than by a factor",
}
# With fewer bits these could end a run, so they hold under any `bits`.
_ALWAYS = {
    UNSTABLE: "A lower rate ends this, and bits=32 (--bits 32) sends them exactly.",
    EDITED: "dense= (--dense under paddle-ext run) sends them exactly instead.",
}


def default_codec(optimizer: Any) -> tuple[Codec, str | None]:
    """Also returns the reason, if it is not 1 bit."""
    if any_optimizer.is_lbfgs(optimizer):
        return DENSE, "it finds the curvature from differences of gradients"
    for method, owner in any_optimizer.foreign_updates(optimizer).items():
        if owner not in _TESTED:
            return FOUR_BIT, f"its own {method} may make an update that magnifies noise"
    if any_optimizer.is_muon(optimizer):
        return (
            FOUR_BIT,
            "it makes every direction of a matrix equally long, also those of the noise",
        )
    if any_optimizer.is_linear(optimizer) or any_optimizer.keeps_adams_moments(optimizer):
        return BINARY, None
    return FOUR_BIT, "only SGD, Momentum, and Adam with float32 moments train well on fewer"


def choose_precision(step: Step, policies: Sequence[Policy], has_sketches: bool) -> Step:
    """Turns the ranks' vote into the bits of each entry, for optimizers that travel together."""
    reasons = [policy.follow_vote(step) for policy in policies]
    fallback = next(filter(None, reasons), None)
    precision = replace(
        step.precision,
        has_sketches=has_sketches,
        falls_back=bool(fallback),
        four_bit=frozenset().union(*(policy.fallback.four_bit for policy in policies)),
        dense=frozenset(step.flags.non_finite),
    )
    return replace(step, precision=precision, fallback=fallback)


class Policy:
    """It holds one optimizer's encoding, and its reasons to fall back to 4 bits."""

    def __init__(self, parameters: Parameters, bits: int | None, exchange: Exchange) -> None:
        """`bits` are those that the user has asked for, if any."""
        self._parameters, self._exchange = parameters, exchange
        self._bits, self.is_pinned = bits, bits is not None
        self.fallback = Fallback()
        # These conclusions need tables from the device, which are read with the next vote's.
        self._unread: list[Callable[[], None]] = []
        self._name, self._said = type(parameters.optimizer).__name__, set[tuple[str, str]]()
        self.choose_encoding()

    def choose_encoding(self, bits: int | None = None) -> None:
        """It runs again before the first step, since `amp.decorate` may change the moments' type,
        and with the bits that `bits="auto"` tries."""
        optimizer, self._bits = self._parameters.optimizer, bits or self._bits
        default, self._why_more_bits = default_codec(optimizer)
        codec = BY_BITS[self._bits] if self._bits else default
        self.is_noisy = codec.needs_correction
        # Whoever asks for few bits vouches that a subclass updates as its base does.
        is_as_base = default.needs_correction or self.is_noisy
        self.is_linear = is_as_base and any_optimizer.is_linear(optimizer)
        self.corrects_v = self.is_noisy and any_optimizer.keeps_adams_moments(optimizer)
        self.limit = LARGEST_GRADIENT if self.is_linear else LARGEST_SQUARED_GRADIENT
        # Muon's deltas come after its orthogonalisation, and so do with 1 bit.
        has_binary_deltas = any_optimizer.is_muon(optimizer) and not self._bits
        self.encoding = Encoding(
            codec,
            not self.is_linear,
            by_tokens=self.corrects_v,
            packs_scales=self.is_noisy,
            delta_codec=BINARY if has_binary_deltas else None,
        )

    def restart(self, fallback: Fallback) -> None:
        self.fallback = fallback

    def are_noisy(self, positions: Index) -> list[bool]:
        """Says which of these entries have under 4 bits in an exchange that does not fall back."""
        entries, four_bit = self._exchange.entries, self.fallback.four_bit
        return [
            i not in four_bit and entries[i].encoding.codec.needs_correction
            for i in positions.tolist()
        ]

    def later(self, conclude: Callable[[], None]) -> None:
        self._unread.append(conclude)

    def settle(self) -> None:
        """It must run before anything uses the fallback or the residuals."""
        while self._unread:
            self._unread.pop(0)()

    def may_echo(self, step: Step) -> bool:
        """Other optimizers than linear ones take shorter steps as the noise grows."""
        return self.is_linear and self.is_noisy and not (step.fallback or step.skipped)

    def listen_for_echo(self, own: Checked, decoded: Reading) -> float:
        """All ranks call this with their mean's sketches. Returns the true norm of the whole."""
        assert own.sketches is not None
        replicas, parameters = self._exchange.replicas, self._parameters
        positions = parameters.positions
        if parameters.all_parts:
            # The experts' gradients differ between their groups.
            positions = [i for part, i in parameters.parts.items() if not part.group]
        true = replicas.mean_of(sketch.pooled(own.sketches[np.isin(own.positions, positions)]))
        momentum = any_optimizer.momentum(parameters.optimizer)
        add = functools.partial(self.fallback.echo.add, true, momentum=momentum)
        if group := replicas.mesh.sharding:
            add(replicas.mean_of(sketch.pooled(decoded.array)) * group.all.size)
        else:
            self.later(lambda: add(sketch.pooled(decoded.array)))
        return float(np.linalg.norm(true))

    def flags(self) -> Flags:
        """Returns what this rank asks for. Bits that the user has pinned give way only to an echo
        and to edits."""
        fallback = self.fallback
        flags = Flags(echoes=fallback.echo.excess > 1, edited=fallback.noticed_edits)
        if not self.is_pinned:
            return flags._replace(varies=fallback.leak.is_large, read=fallback.noticed_reads)
        if fallback.leak.is_large:
            self._warn(VARYING, self._optimizer_as_subject(VARYING))
        self._warn(READ, self._tensors_as_subject(READ, fallback.noticed_reads))
        fallback.ignore_reads()
        return flags

    def follow_vote(self, step: Step) -> str | None:
        """Says why the exchange must fall back, if it must."""
        if self._why_more_bits and not self._bits:
            self._explain_default(self._why_more_bits)
        edited, read = self._own(step.flags.edited), self._own(step.flags.read)
        self._explain(EDITED, self._tensors_as_subject(EDITED, edited))
        self._explain(READ, self._tensors_as_subject(READ, read - self.fallback.read))
        self.fallback.note_tensors(edited, read)
        if step.flags.non_finite:
            return NOT_FINITE
        reason = self.fallback.judge(step.norm, step.flags.echoes, step.flags.varies)
        if reason in (UNSTABLE, VARYING) and self.is_noisy:
            self._explain(reason, self._optimizer_as_subject(reason))
        return reason

    def _own(self, positions: Set[int]) -> set[int]:
        return set(positions).intersection(self._parameters.positions) if positions else set()

    # The first replica says each thing once.

    def _explain_default(self, why: str) -> None:
        codec = self.encoding.codec
        how = "exactly" if codec == DENSE else f"at {codec.bits} bits"
        if subject := self._optimizer_as_subject(why):
            report.say(f"{subject} travel {how}, since {why}. {_OVERRIDE}")

    def _explain(self, reason: str, subject: str | None) -> None:
        if subject:
            ending = _ALWAYS.get(reason, _OVERRIDE)
            report.say(f"{subject} now travel at 4 bits, since {_WHY[reason]}. {ending}")

    def _warn(self, reason: str, subject: str | None) -> None:
        if subject:
            report.say(
                f"{subject} keep the bits that were asked for, though {_WHY[reason]}. They may "
                "train worse. Leave bits out, and they travel at 4."
            )

    def _optimizer_as_subject(self, reason: str) -> str | None:
        return f"{self._name}'s gradients" if self._unsaid(reason, [self._name]) else None

    def _tensors_as_subject(self, reason: str, positions: Set[int]) -> str | None:
        entries = self._exchange.entries
        if not (names := self._unsaid(reason, (entries[i].param.name for i in sorted(positions)))):
            return None
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return f"the gradients of {names[0]}{others}"

    def _unsaid(self, reason: str, names: Iterable[str]) -> list[str]:
        new = [name for name in dict.fromkeys(names) if (reason, name) not in self._said]
        self._said.update((reason, name) for name in new)
        return new if self._exchange.replicas.is_first else []
