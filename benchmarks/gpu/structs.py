"""The structs of phi_kernels/funcs, as NumPy record types with C's alignment."""

from typing import Any

import numpy as np

DTYPES = ["float32", "float64", "float16", "bfloat16", "int8"]
CODECS = {"dense": 0, "binary": 1, "ternary": 2, "4-bit": 4}
PACKET_BYTES = {"dense": 1024, "binary": 34, "ternary": 66, "4-bit": 130}
UP, DOWN = 0, 1


def _struct(**fields: Any) -> Any:
    return np.dtype(list(fields.items()), align=True)


def _all(names: str, dtype: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), dtype)


_POINTER, _INT, _ENUM = np.uint64, np.int64, np.uint8
_ARRAY = _struct(data=_POINTER, dtype=_ENUM)
_WEIGHTS = _struct(param=_ARRAY, exact=_ARRAY)
_PACKETS = _struct(data=_POINTER, shards=_INT, length=_INT, codec=_ENUM)
_SPAN = _struct(
    **_all("numel first_slot", _INT),
    step=_POINTER,
    codes=_POINTER,
    columns=_INT,
)
_CORRECTIONS = _struct(
    **_all("clip_factor true_norm decoded_norm token_roots", _POINTER), uncorrected_steps=_INT
)
_ARRIVAL = _struct(
    packets=_PACKETS,
    skip_update=_POINTER,
    sources=_INT,
    seed=_INT,
    leg=_ENUM,
    is_direction=np.bool_,
)
_GRADIENT = _struct(grad=_ARRAY, numel=_INT)
_MARKED = _struct(x=_ARRAY, numel=_INT, **_all("marks counts", _POINTER))
_TILE = _struct(logits=_POINTER, **_all("rows columns diagonal", _INT))
_TOTALS = _struct(of_rows=_POINTER, of_columns=_POINTER)
_REDUCE = {"received": _PACKETS, "packets": _PACKETS, "skip_update": _POINTER}
_REDUCE |= _all("sources first_shard world_size seed", _INT)


def of(op: str, math: Any) -> tuple[Any, Any]:
    """The types of an op's tensors and of its options."""
    rate = _all("learning_rate skip_update", _POINTER)
    apply = _struct(arrival=_ARRIVAL, lr_scale=math, learning_rate=_POINTER)
    rule = _struct(**_all("mu weight_decay rescale_grad", math), use_nesterov=np.bool_)
    return {
        "asgd": (
            _struct(
                weights=_WEIGHTS,
                grad=_ARRAY,
                d=_POINTER,
                y=_ARRAY,
                **_all("y_scale m filled", _POINTER),
                **_all("numel batch_num", _INT),
            ),
            _struct(
                **_all("learning_rate batch_index skip_update", _POINTER),
                **_all("lr_scale weight_decay", math),
            ),
        ),
        "adam": (
            _struct(
                weights=_WEIGHTS,
                **_all("grad moment1 moment2 moment2_max", _ARRAY),
                **_all("beta1_pow beta2_pow", _POINTER),
                numel=_INT,
            ),
            _struct(
                **rate, **_all("beta1 beta2 epsilon lr_scale gradient_decay weight_decay", math)
            ),
        ),
        "plain_momentum": (
            _struct(weights=_WEIGHTS, grad=_ARRAY, velocity=_POINTER, numel=_INT),
            _struct(**rate, lr_scale=math, rule=rule),
        ),
        "momentum": (
            _struct(span=_SPAN, weights=_WEIGHTS, clip_factor=_POINTER, velocity=_POINTER),
            _struct(apply=apply, rule=rule),
        ),
        "adamw": (
            _struct(
                span=_SPAN,
                weights=_WEIGHTS,
                corrections=_CORRECTIONS,
                **_all("moment1 moment2 beta1_pow beta2_pow", _POINTER),
            ),
            _struct(apply=apply, **_all("beta1 beta2 epsilon weight_decay", math)),
        ),
        "measure": (
            _struct(
                span=_SPAN,
                **_all("grad up_residual", _ARRAY),
                **_all("down_residual sketch workspace token_codes token_sums", _POINTER),
                is_fingerprint=np.bool_,
                folds=_ENUM,
            ),
            _struct(
                skip_update=_POINTER,
                **_all("own_shard node_shards world_size seed", _INT),
                found=_POINTER,
                limit=np.float32,
            ),
        ),
        "combine": (
            _struct(received=_POINTER, combined=_POINTER, words=_INT),
            _struct(skip_update=_POINTER, sources=_INT, sketch_words=_INT),
        ),
        "sketch_norm": (
            _struct(sketch=_POINTER, norm=_POINTER, sums=_INT),
            _struct(skip_update=_POINTER, ranks=_INT),
        ),
        "token_rho": (
            _struct(**_all("codes true_norm values", _POINTER), tokens=_INT),
            _struct(skip_update=_POINTER),
        ),
        "format1": (
            _struct(
                **_all("numel first_slot", _INT),
                step=_POINTER,
                **_all("row_numel mask_offset", _INT),
                grad=_ARRAY,
                weights=_WEIGHTS,
                **_all("residual velocity moment1 moment2", _POINTER),
            ),
            _struct(
                stage=_ENUM,
                **_all("received sent", _PACKETS),
                skip_update=_POINTER,
                **_all("first_shard world_size seed", _INT),
                received_leg=_ENUM,
                learning_rate=_POINTER,
                **_all("lr_scale mu weight_decay rescale_grad", np.float64),
                use_nesterov=np.uint64,
                **_all("beta1 beta2 epsilon", np.float32),
            ),
        ),
        "decode": (
            _struct(
                span=_SPAN,
                grad=_ARRAY,
                **_all("norm squares token_squares token_sums marks", _POINTER),
            ),
            _struct(arrival=_ARRIVAL, first_shard=_INT, world_size=_INT, keep=np.float32),
        ),
        "rescale": (
            _struct(
                **_all("x moment2 param", _ARRAY),
                **_all("factor root", _POINTER),
                **_all("numel columns", _INT),
            ),
            _struct(skip_update=_POINTER, **_all("gain weight_decay", np.float64)),
        ),
        "difference": (
            _struct(**_all("x y out", _ARRAY), numel=_INT),
            _struct(skip_update=_POINTER),
        ),
        "mark": (_MARKED, _struct(skip_update=_POINTER)),
        "keep": (_MARKED, _struct(skip_update=_POINTER)),
        "descent": (_struct(span=_SPAN, weights=_WEIGHTS), _struct(apply=apply, weight_decay=math)),
        "encode": (
            _struct(span=_SPAN, grad=_ARRAY, residual=_ARRAY),
            _struct(
                packets=_PACKETS,
                skip_update=_POINTER,
                seed=_INT,
                **_all("omits_packets omits_residual", np.bool_),
            ),
        ),
        "reduce": (_struct(span=_SPAN, residual=_POINTER), _struct(**_REDUCE)),
        "moments": (
            _struct(
                span=_SPAN,
                residual=_POINTER,
                corrections=_CORRECTIONS,
                **_all("moment1 moment2", _POINTER),
            ),
            _struct(**_REDUCE, **_all("beta1 beta2 epsilon", np.float32)),
        ),
        "summary": (
            _struct(x=_ARRAY, numel=_INT, row=_POINTER),
            _struct(bounds=_POINTER, bound_count=_INT),
        ),
        "fold": (_TILE, _TOTALS),
        "weigh": (_TILE, _TOTALS),
        "check": (_GRADIENT, _struct(limit=np.float32, found=_POINTER)),
        "count": (_GRADIENT, _struct(**_all("counters skip_update", _POINTER), warn_every=_INT)),
    }[op.removeprefix("host_")]
