"""A step's tensors in buckets, which travel several at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from paddle_ext._paddle.modes import Tensor
from paddle_ext.distributed import layout
from paddle_ext.distributed.channel import Pending
from paddle_ext.distributed.placement import Encoding, Placement
from paddle_ext.distributed.side_info import SideInfo, SideInfoLayout
from paddle_ext.distributed.stats import Counters, Traffic
from paddle_ext.distributed.topology import Route
from paddle_ext.distributed.transfer import Stages, Transfer


class Plan:
    def __init__(
        self,
        placements: Sequence[Placement],
        states: Sequence[Mapping[str, Tensor]],
        sketched: int,
        bucket_numel: int,
        seed: int,
        counters: Counters,
    ) -> None:
        """The first `sketched` tensors get a sketch."""
        self._counters = counters
        self._side = SideInfoLayout(placements, sketched)
        # Whether any tensor's mean is over several ranks.
        self.is_shared = any(placement.route.across for placement in placements)
        kinds: dict[tuple[Encoding, Route], list[int]] = {}
        for position, placement in enumerate(placements):
            kinds.setdefault((placement.encoding, placement.route), []).append(position)
        self.transfers: list[Transfer] = []
        for (_, route), positions in kinds.items():
            numels = [placements[position].numel for position in positions]
            shards = [placements[position].first_shard for position in positions]
            for bucket in layout.split(numels, shards, route.world_size, bucket_numel):
                bucket.positions = [positions[i] for i in bucket.positions]
                self.transfers.append(Transfer(bucket, placements, states, self._side, seed))
        self._traffic = sum((transfer.traffic() for transfer in self.transfers), Traffic())

    def measure(self, grads: Sequence[Tensor], skip_update: Tensor | None) -> SideInfo:
        """Collective. Every rank gets the same result."""
        packed = self._side.room()
        if packed is None:
            return SideInfo(None, None)
        for transfer in self.transfers:
            packed = transfer.measure(grads, packed, skip_update)
        with self._counters.timing("wait"):
            side_info = self._side.share(packed)
        self._counters.add(self._side.traffic())
        self._counters.true_norms = side_info.true_norm
        return side_info

    def send(self, stages: Iterable[Stages]) -> None:
        """Collective. Starts a bucket, then moves each earlier one a stage on, so that work and
        travel overlap. The order never depends on timing, so all ranks start collectives alike."""
        waiting = list(stages)[::-1]
        under_way: list[tuple[Stages, Pending]] = []
        while waiting or under_way:
            if waiting:
                under_way.insert(0, (waiting.pop(), lambda: None))
            moved = []
            for bucket, pending in under_way:
                with self._counters.timing("wait"):
                    arrived = pending()
                try:
                    moved.append((bucket, bucket.send(arrived)))
                except StopIteration:
                    continue
            under_way = moved
        self._counters.add(self._traffic)
