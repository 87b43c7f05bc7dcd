"""Averages sparse gradients for Adam's `lazy_mode`, exactly, as the dense job does.

A residual would arrive in later steps, and so would move rows that those steps have not used.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_ext._paddle import gradients, sparse_embeddings, storage
from paddle_ext._paddle.modes import Pairs, Tensor
from paddle_ext.distributed._comm.replicas import Replicas


class LazyRows:
    def __init__(self) -> None:
        # Of the parameters that have had a sparse gradient, which is dense once it is averaged.
        self.ids: set[int] = set()

    def average(self, replicas: Replicas, params: Sequence[Tensor]) -> None:
        """All ranks call this with the same parameters."""
        own: dict[str, Any] = {}
        known = self.ids | sparse_embeddings.diverted_ids()
        for i, (param, grad) in enumerate(zip(params, gradients.of(params), strict=True)):
            if grad is not None and (id(param) in known or grad.is_selected_rows()):
                (grad,) = gradients.plain([param], [grad])
                rows = sparse_embeddings.used_rows(grad)
                own |= {f"{i}": rows.numpy(), f"{i} values": grad[rows].astype(_wide(grad)).numpy()}
        np.savez(message := io.BytesIO(), **own)
        before = replicas.counters.bytes_sent
        by_rank = [np.load(io.BytesIO(one)) for one in replicas.gather_bytes(message.getvalue())]
        replicas.counters.count_dense(replicas.counters.bytes_sent - before)
        for i in {int(key) for one in by_rank for key in one if key.isdigit()}:
            like = gradients.zeros(params[i])
            mean = like.astype(_wide(like))
            for one in (one for one in by_rank if len(one.get(f"{i}", ()))):
                values = storage.upload(one[f"{i} values"] / len(by_rank))
                mean.index_add_(storage.upload(one[f"{i}"]), 0, values)
            gradients.put(params[i], mean.astype(like.dtype))
            self.ids.add(id(params[i]))

    def sparse_again(self, pairs: Pairs) -> Pairs:
        """The update needs sparse gradients, to know which rows to leave alone."""
        return [
            (param, sparse_embeddings.as_sparse(grad) if self._has(param, grad) else grad)
            for param, grad in pairs
        ]

    def _has(self, param: Tensor, grad: Tensor | None) -> bool:
        return id(param) in self.ids and grad is not None and not grad.is_selected_rows()


def _wide(tensor: Tensor) -> str:
    return "float64" if tensor.dtype == paddle.float64 else "float32"
