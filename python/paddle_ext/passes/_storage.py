"""Which memory a PIR op may read or write. In-place ops and views make a value's name no guide."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from paddle_ext._paddle.modes import Tensor

Places = frozenset[Hashable]

# Their results may share their operands' memory.
_VIEWS = frozenset(
    [
        "combine",
        "split",
        "slice",
        "reshape",
        "squeeze",
        "unsqueeze",
        "flatten",
        "transpose",
        "unbind",
        "diagonal",
        "unfold",
        "tensor_unfold",
        "strided_slice",
        "as_strided",
        "as_real",
        "as_complex",
        "view_shape",
        "view_dtype",
        "view_slice",
        "share_data",
        "shadow_feed",
        "depend",
        "coalesce_tensor",
    ]
)
_NAME_ATTRS = {
    "pd_op.data": "name",
    "builtin.parameter": "parameter_name",
    "builtin.set_parameter": "parameter_name",
    "builtin.shadow_output": "output_name",
}


def is_given(value: Tensor) -> bool:
    return value.initialized()


class Storage:
    """Is shown a block's ops in order."""

    def __init__(self) -> None:
        self._places: dict[int, Places] = {}
        self._last_write: dict[Hashable, int] = {}
        self._index: dict[int, int] = {}

    def of(self, values: Iterable[Tensor]) -> Places:
        keys = [value.hash() for value in values if is_given(value)]
        return frozenset().union(*(self._places.get(key, {key}) for key in keys))

    def effects(self, op: Any) -> tuple[Places, Places]:
        """All that the op may touch, and all that it may write."""
        attr = _NAME_ATTRS.get(op.name())
        named = frozenset([op.attrs()[attr]] if attr else [])
        touched = self.of(op.operands_source()) | named
        if op.name().endswith("_"):
            return touched, touched
        return touched, frozenset() if op.num_results() else named

    def record(self, op: Any, written: Places) -> None:
        self._index[op.id()] = len(self._index)
        self._last_write |= dict.fromkeys(written, len(self._index))
        name = op.name()
        if name in _NAME_ATTRS or name.endswith("_") or name.split(".")[-1] in _VIEWS:
            shared = self.effects(op)[0]
            for result in filter(is_given, op.results()):
                self._places[result.hash()] = shared | {result.hash()}

    def is_unchanged_since(self, op: Any, values: Iterable[Tensor]) -> bool:
        index = self._index[op.id()]
        return all(self._last_write.get(place, 0) <= index for place in self.of(values))

    def alias(self, result: Tensor, operand: Tensor) -> None:
        """Narrows what `record` assumed, where an op's result is known to be one operand."""
        self._places[result.hash()] = self.of([operand])
