"""Where the mean gradient goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from paddle_ext._paddle.modes import Array, Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._exchange.planner import Recipe
from paddle_ext.distributed._exchange.replicas import Ballot, Step
from paddle_ext.distributed._exchange.zeros import Zeros
from paddle_ext.distributed._wire.pipeline import Stages
from paddle_ext.distributed._wire.transfer import Flight, Transfer

# Leaves room for a residual hundreds of times the gradient, under the transform's gain of 4096.
LARGEST_GRADIENT = 1e32
# For an optimizer that keeps squares, which must fit a float32.
LARGEST_SQUARED_GRADIENT = 1e19


class Sink:
    """It serves one step, which calls its methods in this order."""

    # Whether `fill_in` is called, with the fingerprints of this rank's gradients.
    needs_prints = False

    def __init__(self, limit: float, recipe: Recipe) -> None:
        """A gradient above `limit` is unfit. `prepare` may change the recipe."""
        self.limit, self.recipe = limit, recipe

    def fill_in(self, ballot: Ballot, params: TensorList, prints: Array) -> None:
        """Adds what only the sink knows to this rank's vote."""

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

    def restore_zeros(self, step: Step, zeros: Zeros) -> None:
        """Takes the noise out of the elements that have had no gradient."""

    def results(self, step: Step) -> Sequence[Tensor]:
        """Tensors that it has written, and that must now be the same on all replicas."""
        return ()
