"""How a parameter's gradient travels, and the state that this rank alone holds for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paddle_ext._modes import Array
from paddle_ext.distributed import layout
from paddle_ext.distributed.exchange import DENSE, Codec
from paddle_ext.distributed.topology import Route
from paddle_ext.optimizer._state import StateSpec

UP, DOWN = RESIDUALS = ("up_residual", "down_residual")
# An owner's moments, and stock's names for the whole ones. They differ, so stock loads no share.
MOMENTS = {"moment1_share": "moment1", "moment2_share": "moment2"}


@dataclass(frozen=True)
class Lane:
    codec: Codec
    route: Route
    first_row: int
    shape: tuple[int, ...]
    has_moments: bool

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def masked_row_numel(self) -> int:
        wanted = self.has_moments and self.codec is not DENSE
        return layout.masked_row_numel(self.shape) if wanted else 0

    def specs(self) -> list[StateSpec]:
        owned = list(MOMENTS) if self.has_moments else []
        specs = []
        if self.codec is not DENSE:
            up = self.route.node_share.shape(self.numel) if self.route.within else self.shape
            specs.append(StateSpec(UP, up, "float32"))
            owned += [DOWN] if self.route.across or self.has_moments else []
        share = self.route.own_share.shape(self.numel)
        return specs + [StateSpec(name, share, "float32") for name in owned]

    def whole_names(self) -> list[str]:
        """What a consolidated checkpoint has in place of `specs`, in the parameter's shape."""
        names = [MOMENTS.get(spec.name, spec.name) for spec in self.specs()]
        return [name for name in names if name != DOWN or self.has_moments]

    def parts(self, own: Mapping[str, Array]) -> dict[str, Array]:
        """This rank's terms of the whole tensors, which are sums over the ranks."""
        parts = {}
        for name, array in own.items():
            if name != UP or self.route.within:
                share = self.route.node_share if name == UP else self.route.own_share
                array = share.spread(array, self.numel, self.first_row)
            parts[MOMENTS.get(name, name)] = array.reshape(self.shape)
        if UP in parts:
            parts[UP] = parts[UP] / self.route.nodes
        # Where both residuals are parts of the gradient, one can carry the other.
        if DOWN in parts and not self.has_moments:
            parts[UP] = parts[UP] + parts.pop(DOWN)
        # Arithmetic turns an array of no dimensions into a number.
        return {name: np.asarray(part) for name, part in parts.items()}

    def own(self, wholes: Mapping[str, Array]) -> dict[str, Array]:
        """The reverse. Every node owes the whole up residual, so that their mean does."""
        own = {}
        for spec in self.specs():
            if (array := wholes.get(MOMENTS.get(spec.name, spec.name))) is None:
                continue
            if spec.name != UP or self.route.within:
                share = self.route.node_share if spec.name == UP else self.route.own_share
                array = share.take(array, self.first_row)
            own[spec.name] = array
        return own
