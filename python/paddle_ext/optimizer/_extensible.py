"""Honours the private methods that subclasses of stock's optimizers override.

While none is overridden, a step is one op for many parameters. Otherwise it runs through stock's
pass, which calls them, and `_append_optimize_op` runs our kernel on one parameter.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from paddle_ext._paddle import any_optimizer, gradients, modes
from paddle_ext._paddle.modes import Tensor
from paddle_ext._paddle.stock_methods import STATE_METHODS, STOCK_METHODS, StockMethods
from paddle_ext.optimizer._base import KernelOptimizer
from paddle_ext.optimizer._checkpoint import Saved
from paddle_ext.optimizer._decay import Group
from paddle_ext.optimizer._groups import Batch
from paddle_ext.optimizer._state import StateSpec


class ExtensibleOptimizer(KernelOptimizer, StockMethods):
    """A subclass implements `_update` and `_update_batch`."""

    def _stays_sparse(self, param: Tensor) -> bool:
        return False

    def _update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        rate: Tensor,
        skip_update: Tensor | None,
    ) -> None:
        """Clips, regularizes and updates."""
        raise NotImplementedError

    def _update_batch(
        self, batch: Batch, grads: Sequence[Tensor], rate: Tensor, skip_update: Tensor | None
    ) -> None:
        """From gradients that have been clipped and regularized."""
        raise NotImplementedError

    def _optimize(self, params: Sequence[Tensor], grads: Sequence[Tensor], found_inf: Any) -> bool:
        skipped, skip_update = modes.known_now(found_inf)
        if skipped:
            return True
        grads, rates = gradients.densified(params, grads, self._stays_sparse), self._checked_rates()
        if any_optimizer.overridden(self, STOCK_METHODS):
            self._run_stock_pass(self._clipped_by_group(params, grads), skip_update)
        else:
            self._update(params, grads, self._rate_tensor(rates), skip_update)
        return False

    def _clipped_by_group(
        self, params: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> list[tuple[Group, list[tuple[Tensor, Tensor]]]]:
        self._groups.meet(params)
        clipped, by_group = self._groups.clipped(params, grads), []
        # A shared weight that is listed twice still takes one step.
        pairs = {param.name: (param, grad) for param, grad in zip(params, clipped, strict=True)}
        for group in self._groups.all():
            names = [param.name for param in group["params"]] if group else list(pairs)
            by_group.append((group, [pairs.pop(name) for name in names if name in pairs]))
        return by_group

    def _prepare_state(self, params: Sequence[Tensor]) -> None:
        if any_optimizer.overridden(self, STATE_METHODS) and modes.is_dynamic():
            any_optimizer.create_accumulators(self, list(params), {})
        self._create_state(params)

    def _checked(
        self, state_dict: Mapping[str, Any], params: Sequence[Tensor]
    ) -> tuple[dict[str, Saved], dict[str, list[StateSpec]]]:
        # A subclass's own state is known only once it has been made.
        if any_optimizer.overridden(self, STATE_METHODS):
            self._complete_state()
        return super()._checked(state_dict, params)

    # What stock's methods ask.

    def _create_state_of(self, owners: Sequence[Tensor]) -> None:
        self._follow_names()
        self._create_state(list(map(self._param_of, owners)))

    def _new_owners(self, params: Sequence[Tensor]) -> list[Tensor]:
        self._follow_names()
        self._groups.meet(params)
        new = itertools.filterfalse(self._state.of, params)
        return [self._create_master_weight(p) if self._state.wants_master(p) else p for p in new]

    def _add_state(self, owner: Tensor, name: str, shape: Any, dtype: str, start: float) -> Tensor:
        return self._state.add(self._param_of(owner), StateSpec(name, shape, dtype, start=start))

    def _param_of(self, owner: Tensor) -> Tensor:
        name, is_master = re.subn(r"_fp32_master_\d+$", "", owner.name)
        return self._groups.known.get(name, owner) if is_master else owner

    def _update_one(self, param: Tensor, grad: Tensor, rate: Tensor, skip: Tensor | None) -> None:
        self._create_state([param])
        self._update_batch(self._groups.alone(param, self._state), [grad], rate, skip)
