"""How many bits an optimizer gets by default, and what the user is told when something gets more.

One bit is right only for an update that is linear in the gradient, or whose noise we correct. What
the script does with the gradients may ask for more as well: see `_exchange/precision.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from _paddle_ext_command import report
from paddle_ext._paddle import any_optimizer
from paddle_ext.distributed._exchange import precision
from paddle_ext.distributed._wire.codec import BINARY, DENSE, FOUR_BIT, Codec

# The suites' subclasses that write AdamW's update anew. test/suites/ shows that they train at 1 bit
# as they do densely.
_TESTED = {
    "paddleformers.utils.optimizer.AdamWCustom",
    "paddlenlp.utils.optimizer.AdamWCustom",
}
_OVERRIDE = "bits=1 (--bits 1 under paddle-ext run) overrides this."
_WHY = {
    precision.VARYING: "the factor on its gradients, such as a clip's, varies much between steps",
    precision.UNSTABLE: "at this rate it would magnify the noise of fewer bits",
    precision.READ: "the script reads them between two backward passes of a step",
    precision.EDITED: "the script changes them in another way than by a factor",
}
# With fewer bits these could end a run, so they hold under any `bits`.
_ALWAYS = {
    precision.UNSTABLE: "A lower rate ends this, and bits=32 (--bits 32) sends them exactly.",
    precision.EDITED: "dense= (--dense under paddle-ext run) sends them exactly instead.",
}


def default_codec(optimizer: Any) -> tuple[Codec, str | None]:
    """With the reason, if it is not 1 bit."""
    if any_optimizer.is_lbfgs(optimizer):
        return DENSE, "it finds the curvature from differences of gradients"
    for method, owner in any_optimizer.foreign_updates(optimizer).items():
        if owner not in _TESTED:
            return FOUR_BIT, f"its own {method} may make an update that magnifies noise"
    if any_optimizer.is_linear(optimizer) or any_optimizer.keeps_adams_moments(optimizer):
        return BINARY, None
    return FOUR_BIT, "only SGD, Momentum, and Adam with float32 moments train well on fewer"


class Notices:
    """Says each thing about one optimizer once, if this rank speaks for its replicas."""

    def __init__(self, name: str) -> None:
        self.speaks, self._name, self._said = False, name, set[tuple[str, str]]()

    def of_default(self, codec: Codec, why: str) -> None:
        how = "exactly" if codec == DENSE else f"at {codec.bits} bits"
        if self._unsaid(why, [self._name]):
            report.say(f"{self._name}'s gradients travel {how}, since {why}. {_OVERRIDE}")

    def of_fallback(self, reason: str, tensors: Sequence[str] | None = None) -> None:
        """It concerns these tensors, or else the whole optimizer."""
        if subject := self._subject(reason, tensors):
            ending = _ALWAYS.get(reason, _OVERRIDE)
            report.say(f"{subject} now travel at 4 bits, since {_WHY[reason]}. {ending}")

    def of_override(self, reason: str, tensors: Sequence[str] | None = None) -> None:
        if subject := self._subject(reason, tensors):
            report.say(
                f"{subject} keep the bits that were asked for, though {_WHY[reason]}. They may "
                "train worse. Leave bits out, and they travel at 4."
            )

    def _subject(self, reason: str, tensors: Sequence[str] | None) -> str | None:
        if tensors is None:
            return f"{self._name}'s gradients" if self._unsaid(reason, [self._name]) else None
        if not (names := self._unsaid(reason, tensors)):
            return None
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return f"the gradients of {names[0]}{others}"

    def _unsaid(self, reason: str, names: Sequence[str]) -> list[str]:
        new = [name for name in dict.fromkeys(names) if (reason, name) not in self._said]
        self._said.update((reason, name) for name in new)
        return new if self.speaks else []
