"""Averages exactly what a DataParallel model has beside the parameters that we compress."""

from __future__ import annotations

from dataclasses import replace

import paddle

from paddle_ext import _interrupts
from paddle_ext._paddle import all_reduce, gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.tensor_list import TensorList
from paddle_ext.distributed._core.codec import DENSE, LARGEST_GRADIENT, Encoding, Precision
from paddle_ext.distributed._core.entries import Entry
from paddle_ext.distributed._core.exchange import Exchange
from paddle_ext.distributed._core.vote import Flags
from paddle_ext.distributed._hooks.decoded import IntoGradients
from paddle_ext.distributed._options import Options
from paddle_ext.distributed._stats import Counters


class DenseClient(all_reduce.Client):
    """Both `compress` and a compressed optimizer do this, since Paddle's reducer no longer runs."""

    def __init__(self, options: Options, counters: Counters) -> None:
        self.options, self._counters = options, counters
        self._dense: Exchange | None = None

    def average_densely(self, params: list[Tensor]) -> None:
        if self._dense is None or self._dense.entries.params.words != TensorList(params).words:
            self._dense = self._dense_exchange(params)
        self._run_densely(self._dense)

    def count_dense(self, sent: int) -> None:
        self._counters.count_uncompressed(sent, "parameters that no compressed optimizer has")

    def _dense_exchange(self, params: list[Tensor]) -> Exchange:
        exchange = Exchange(replace(self.options, ranks_per_node=1, is_sharded=False))
        for position, param in enumerate(params):
            exchange.entries.put(position, Entry(param, Encoding(DENSE)))
        exchange.connect(dict)
        return exchange

    @paddle.no_grad()
    @modes.without_autocast()
    def _run_densely(self, exchange: Exchange, found_inf: bool = False) -> bool:
        """Returns whether some rank's gradients were bad, as all ranks' then are."""
        params, held = gradients.present(exchange.entries.params)
        positions, before = exchange.entries.params.find(params), exchange.counters.bytes_sent
        assert positions is not None
        with _interrupts.held():
            grads = gradients.plain(params, held)
            own = exchange.check(positions, grads, LARGEST_GRADIENT, Precision())
            while (step := exchange.vote(own, Flags(), found_inf, ())) is None:
                exchange.compare(dict)
                exchange.adopt(exchange.shared_params())
            decoded = IntoGradients(exchange, step)
            if not step.skipped:
                with exchange.sending(step):
                    for work in exchange.share_metadata(step):
                        exchange.all_reduce(work, decoded.consume)
                if exchange.is_audit_due:
                    exchange.audit(step.grads, exchange.shared_params())
            decoded.put_missing(held)
        self.count_dense(exchange.counters.bytes_sent - before)
        if step.skipped:
            gradients.fill(exchange.entries.params.take(step.positions))
        return step.skipped
