"""Where the mean gradient goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import paddle

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext.distributed._exchange.replicas import Step
from paddle_ext.distributed._wire.pipeline import Stages
from paddle_ext.distributed._wire.transfer import Flight, Sizes, Transfer

# Leaves room for a residual hundreds of times the gradient, under the transform's gain of 4096.
LARGEST_GRADIENT = 1e32
# For an optimizer that keeps squares, which must fit a float32.
LARGEST_SQUARED_GRADIENT = 1e19


class Sink:
    """It serves one step."""

    def __init__(self, limit: float, sketch: bool) -> None:
        """A gradient above `limit` skips the step. With `sketch`, the true norms are estimated."""
        self.limit, self.sketch = limit, sketch

    def prepare(self, step: Step, measure: Callable[[Step], Flight]) -> Step:
        """Returns the step with the gradients to encode. `measure` is collective."""
        return step

    def clip(self, step: Step, flights: Iterable[Flight]) -> Iterable[Flight]:
        """Sees the true norms before any state changes. Returns the flights that are to go on."""
        return flights

    def own(self, transfer: Transfer, received: Tensor, flight: Flight) -> Stages:
        """Returns the packets that this rank sends down, as the owner of what it has received."""
        yield from ()
        return transfer.mean(received, flight)

    def receive(self, transfer: Transfer, packets: Tensor, flight: Flight) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Average:
    """What is known of the mean that has been written into the gradients."""

    # Those that any replica had a gradient for.
    params: Sequence[Tensor]
    skipped: bool
    # By a parameter's id: the norm of the true mean, and that of the decoded one.
    norms: dict[int, tuple[float, float]]
    # By a vocabulary matrix's id: the root of each token's rho.
    token_roots: dict[int, Array] = field(default_factory=dict)

    @property
    def norm_ratios(self) -> dict[int, float]:
        return {
            key: true / decoded if decoded else 1.0 for key, (true, decoded) in self.norms.items()
        }


class IntoGradients(Sink):
    """Writes the mean where an all-reduce would."""

    def __init__(self, limit: float, sketch: bool) -> None:
        super().__init__(limit, sketch)
        self._sizes: dict[Flight, dict[Transfer, Sizes]] = {}

    def receive(self, transfer: Transfer, packets: Tensor, flight: Flight) -> None:
        sizes = transfer.decode(packets, flight, into_gradients=True)
        self._sizes.setdefault(flight, {})[transfer] = sizes

    def average(self, step: Step) -> Average:
        """After the step."""
        if not (self.sketch and self._sizes):
            return Average(step.params, step.skipped, {})
        true = paddle.concat([flight.true_norm for flight in self._sizes])
        decoded, roots = [], {}
        for flight, by_transfer in self._sizes.items():
            decoded.append(paddle.add_n([sizes.decoded_norm for sizes in by_transfer.values()]))
            for transfer, (_, token_roots) in by_transfer.items():
                for i in transfer.tokens.nonzero()[0]:
                    own = token_roots.numpy()[transfer.first_tokens[i] :][: transfer.tokens[i]]
                    roots[id(flight.params[transfer.bucket.positions[i]])] = own
        keys = (id(param) for flight in self._sizes for param in flight.params)
        norms = zip(true.tolist(), paddle.concat(decoded).tolist(), strict=True)
        return Average(step.params, False, dict(zip(keys, norms, strict=True)), roots)
