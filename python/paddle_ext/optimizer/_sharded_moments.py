"""`shard_moments=True`: a block's owner keeps its moments, and sends Adam's direction to all.

The down residual is then a part of that direction. It waits wherever the scale is 0, so rows with
no gradient stay where they are.

`_resharding.py` turns checkpoints with whole moments into sharded ones, and back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from paddle_ext import _ops
from paddle_ext._paddle import modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import Index, TensorList
from paddle_ext.distributed._core import DENSE, DOWN, Bucket, DecodedNorms, Stages, Work
from paddle_ext.optimizer import _resharding
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._compressed import CompressedOptimizer
from paddle_ext.optimizer._fused_update import Delivery, PlacedBatch
from paddle_ext.optimizer._resharding import LAYOUT_KEY, MOMENTS
from paddle_ext.optimizer._state import StateSpec


class MomentSharding(CompressedOptimizer):
    """It changes nothing unless the encoding `sends_direction`."""

    # The layout in the last state_dict(), which Paddle's load_state_dict would overwrite.
    _lent_layout: Tensor | None = None

    def _adam_arguments(
        self, delivery: Delivery, placed: PlacedBatch, norms: DecodedNorms
    ) -> dict[str, Any]:
        raise NotImplementedError

    def _shard_specs(self, param: Tensor) -> list[StateSpec]:
        placement = self._placement(param)
        return [StateSpec(name, placement.shape_of(name), "float32") for name in MOMENTS]

    # A step.

    def _begin_step(self, params: TensorList) -> Index:
        if self._has_others_shards():
            self._exchange.note_new_state()
        else:
            self._lent_layout = None
        return super()._begin_step(params)

    def _at_owner(self, received: Tensor, delivery: Delivery) -> Stages:
        """Advances this rank's moments, and returns the packets of their direction."""
        bucket, work, norms = delivery.bucket, delivery.work, DecodedNorms()
        if bucket.encoding.codec != DENSE:
            norms = yield from _norms_of_whole(bucket, received, work)
        given = bucket.reduce_arguments(received, bucket.owned) | work.arguments
        for placed in delivery.batches:
            given["packets"], *_ = _ops.reduce_adam_(
                residual=placed.batch.state.get(DOWN),
                moment1=placed.batch.state["moment1_share"],
                moment2=placed.batch.state["moment2_share"],
                numel=bucket.slots.numels[placed.batch.positions],
                **self._adam_arguments(delivery, placed, norms),
                **given,
            )
        return given["packets"]

    def _descend(self, packets: Tensor, delivery: Delivery) -> None:
        """Moves the weights along the owners' directions."""
        for batch, places, _ in delivery.batches:
            _ops.decode_descend_(
                packets=packets,
                bits=delivery.bucket.encoding.codec.bits,
                learning_rate=delivery.learning_rate,
                **delivery.work.arguments,
                **batch.arguments(),
                **places,
            )

    # Checkpoints.

    def _has_shards(self) -> bool:
        return self._encoding.sends_direction and self._exchange.replicas.mesh.world_size > 1

    def _has_others_shards(self) -> bool:
        """Says whether another rank's checkpoint was read into the tensors of state_dict()."""
        lent = self._lent_layout
        return lent is not None and lent.tolist()[:-1] != list(self._layout())[:-1]

    def _facts(self) -> dict[str, Any]:
        if self._has_others_shards():
            raise ValueError(_resharding.LACKS_SHARDS)
        return super()._facts()

    def _not_copied(self) -> dict[str, Any]:
        return super()._not_copied() | {"_lent_layout": None}

    def state_dict(self) -> dict[str, Any]:
        result = super().state_dict()
        if self._has_shards() and modes.is_dynamic():
            if self._lent_layout is None:
                self._lent_layout = result[LAYOUT_KEY]
            result[LAYOUT_KEY] = self._lent_layout
        return result

    def _checked(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[dict[str, Saved], dict[str, list[StateSpec]]]:
        """A rank's shard of the moments loads only if every other rank's does."""
        self._connect()
        is_shard = self._has_shards() and _resharding.is_one_shard(state_dict)
        with self._exchange.replicas.loading_together() if is_shard else contextlib.nullcontext():
            return super()._checked(state_dict, params)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().set_state_dict(state_dict)
        self._lent_layout = None

    load_state_dict = set_state_dict


def _norms_of_whole(bucket: Bucket, received: Tensor, work: Work) -> Stages:
    """Returns the `DecodedNorms` of a mean of which this rank has received one shard."""
    mesh, links = bucket.mesh, bucket.links

    def by_owner(parts: Tensor) -> Tensor:
        """They are sorted, so that tied weights get the same bits whoever owns their blocks."""
        return paddle.sort(paddle.cast(parts.reshape([mesh.world_size, -1]), "float64"), axis=0)

    norms, squares = bucket.squares(
        received, work, first_shard=bucket.owned.first, sources=mesh.nodes
    )
    if mesh.across:
        norms = yield from links.all_gather(norms, 4)
        norms = paddle.cast(by_owner(norms).square().sum(axis=0).sqrt(), "float32")
    if mesh.across and squares is not None:
        squares = by_owner((yield from links.all_to_all(squares, 4))).sum(axis=0)
        squares = yield from links.all_gather(paddle.cast(squares, "float32"), 4)
    return bucket.norms_from(work, norms, squares)
