"""The ops themselves: the wire format, instruction sets, threads and InferMeta."""

import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from flows import MODES, OPTIMIZERS, Replay, in_mode, snapshot
from paddle_ext import _built_against, _library, _ops
from paddle_ext._paddle.versions import HAS_PIR
from paddle_ext.optimizer import ASGD, BinarySGD
from reference import assert_close, randoms, stored

PACKET_BYTES = {"binary": 34, "ternary": 66, "4-bit": 130}


def encode(codec, grad, seed=0, step=0, shards=1):
    residual = paddle.zeros([grad.size])
    shape = [shards, -(-grad.size // (256 * shards)), PACKET_BYTES[codec]]
    packets, _ = _ops.encode_(
        bits=reference.BITS[codec],
        grad=[paddle.to_tensor(grad, "float32")],
        residual=[residual],
        step=[paddle.full([1], step, "int64")],
        packets=paddle.zeros(shape, "uint8"),
        first_slot=[0],
        seed=seed,
    )
    return packets, residual.numpy()


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(list(PACKET_BYTES)),
    st.integers(1, 1500),
    st.integers(-100, 100),
    st.integers(0, 2**63 - 1),
    st.integers(0, 10**6),
)
def test_a_packet_holds_the_references_bits_and_the_residual_the_rest(
    codec, numel, exponent, seed, step
):
    grad = randoms(seed, [(numel,)])[0] * 2.0**exponent
    packets, residual = encode(codec, grad, seed, step)
    q, scale = reference.unpack(packets.numpy()[0])
    expected_q, expected_scale = reference.quantise(codec, grad, seed, step, reference.UP)
    assert np.sum(q != expected_q) <= 1
    np.testing.assert_allclose(scale, expected_scale, rtol=2**-7)
    sent = reference.unblock(reference.decode(q, scale, seed, step, reference.UP), grad)
    np.testing.assert_allclose(sent + residual, grad, rtol=0, atol=2.0**exponent * 1e-6)


@pytest.mark.parametrize(
    ("codec", "noise"), [("binary", 0.57), ("ternary", 0.24), ("4-bit", 0.0114)]
)
def test_the_estimate_is_nearly_unbiased(codec, noise):
    grad = np.random.default_rng(0).standard_cauchy(256).clip(-20, 20)
    errors = np.array([encode(codec, grad, step=step)[1] for step in range(2000)])
    assert np.mean(errors**2) / np.mean(grad**2) == pytest.approx(noise, rel=0.05)
    assert np.linalg.norm(errors.mean(axis=0)) < 0.04 * np.linalg.norm(grad)


@pytest.mark.parametrize("codec", PACKET_BYTES)
@pytest.mark.parametrize("magnitude", [0.0, 1e-38, 1e-44])
def test_a_vanishing_block_has_scale_zero_and_leaves_no_denormals(codec, magnitude):
    packets, residual = encode(codec, np.full(300, magnitude))
    assert not reference.unpack(packets.numpy()[0])[1].any()
    assert not residual.any()


@pytest.mark.parametrize(
    ("codec", "largest"),
    [
        ("binary", 1e32),
        ("ternary", 1e32),
        ("binary_adamw", 1e19),
        ("ternary_adamw", 1e19),
        ("sharded_adamw", 1e19),
    ],
)
def test_the_largest_gradient_never_overflows(dynamic, codec, largest):
    replay = Replay(
        lambda params: OPTIMIZERS[codec][0](1e-30, parameters=params), [np.zeros((2, 257))]
    )
    for step in range(300):
        replay.step([np.sign(*randoms(step % 3, [(2, 257)])) * largest])
    assert replay.optimizer.stats.skipped_steps == 0
    assert np.isfinite(replay.values()[0]).all()
    assert all(np.isfinite(x).all() for x in snapshot(replay.optimizer.state_dict()).values())
    replay.step([np.full((2, 257), largest * 1.001)])
    assert replay.optimizer.stats.skipped_steps == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_converts_exactly(dtype):
    """Widens each bit pattern, then narrows each float32 between and at them."""
    bits = np.arange(2**16, dtype=np.uint16)
    wide = (
        bits.view("float16").astype("f4")
        if dtype == "float16"
        else (bits.astype("u4") << 16).view("f4")
    )
    packets = paddle.zeros([1, 256, 1024], "uint8")
    common = {"step": [paddle.zeros([1], "int64")], "packets": packets, "first_slot": [0]}
    _ops.encode_(
        grad=[paddle.to_tensor(bits.view("float16") if dtype == "float16" else bits)],
        bits=32,
        **common,
    )
    np.testing.assert_array_equal(packets.numpy().view("float32").reshape(-1), wide)
    normal = np.sort(wide[np.isfinite(wide) & ((np.abs(wide) > 1e-37) | (wide == 0))]).astype("f8")
    for targets in (
        normal,
        (normal[1:] + normal[:-1]) / 2,
        normal * (1 - 3e-4),
        [65520, 1e30, np.nan],
    ):
        targets = np.asarray(targets, "float32") + np.float32(0)
        param = paddle.zeros([targets.size], dtype)
        _ops.encode_(grad=[paddle.to_tensor(0 - targets)], bits=32, **common)
        _ops.binary_sgd_(
            param=[param],
            master_param=[paddle.zeros([targets.size])],
            velocity=[paddle.zeros([targets.size])],
            learning_rate=paddle.ones([]),
            reduced=True,
            momentum=0,
            **common,
        )
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(param.numpy(), stored(targets, dtype))


@functools.cache
def digest_of_everything():
    digest, shapes = hashlib.sha256(), [(3,), (70001,), (0 if HAS_PIR else 1,), (300, 401)]
    makers = [make for make, _ in OPTIMIZERS.values()]
    makers += [lambda *a, t=t, **k: ASGD(*a, 3, history_dtype=t, **k) for t in ("bfloat16", "int8")]
    for dtype in ("float32", "float64", "float16", "bfloat16"):
        for make in makers:
            replay = Replay(
                lambda p, m=make: m(0.1, parameters=p, weight_decay=0.1), randoms(50, shapes), dtype
            )
            for step in range(4):
                replay.step(randoms(step, shapes))
            digest.update(np.concatenate(replay.values(), axis=None).tobytes())
    for codec in PACKET_BYTES:
        received = paddle.concat([encode(codec, *randoms(k, [(200001,)]))[0] for k in range(3)])
        packets, _ = _ops.reduce_(
            bits=reference.BITS[codec],
            received=received,
            residual=[paddle.zeros([782 * 256])],
            step=[paddle.zeros([1], "int64")],
            packets=paddle.zeros_like(received[:1]),
            first_slot=[0],
            numel=[200001],
            first_shard=0,
            world_size=1,
        )
        digest.update(packets.numpy().tobytes())
    for dtype in ("float32", "float64"):
        tile = {"logits": paddle.to_tensor(20 * randoms(0, [(301, 1100)])[0], dtype), "diagonal": 7}
        rows, columns = (paddle.zeros([size], "float64") for size in (301, 1100))
        _ops.fold_tile_(**tile, row_totals=rows, column_totals=columns)
        _ops.weigh_tile_(**tile, row_totals=rows.astype(dtype), column_totals=columns.astype(dtype))
        digest.update(np.concatenate([rows, columns, tile["logits"]], axis=None).tobytes())
    for dtype in ("float16", "bfloat16"):
        test_every_half_value_converts_exactly(dtype)
    return digest.hexdigest()


def in_a_process(expression, **environment):
    script = f"import sys; sys.path += sys.argv[1:]; from test_ops import *; print({expression})"
    arguments = [sys.executable, "-c", script, *Path(__file__).parents[:2]]
    done = subprocess.run(
        arguments,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
    )
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "baseline"])
def test_each_instruction_set_on_three_threads_gives_the_same_bits(dynamic, instruction_set):
    if instruction_set not in _library.INSTRUCTION_SETS:
        pytest.skip(f"this CPU lacks {instruction_set}")
    theirs = in_a_process(
        "digest_of_everything()", PADDLE_EXT_ISA=instruction_set, OMP_NUM_THREADS="3"
    )
    assert theirs == digest_of_everything()


def step_after_fork():
    replay = Replay(lambda params: BinarySGD(parameters=params), [np.zeros(10**6)])
    replay.step([np.ones(10**6)])
    if (child := os.fork()) == 0:
        replay.step([np.ones(10**6)])
        os._exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    assert in_a_process("step_after_fork()", OMP_NUM_THREADS="2") == "7"


def test_the_kernels_are_in_phis_registry_beside_stocks():
    kernels = paddle.base.core._get_registered_phi_kernels()
    devices = 1 + _built_against.CUDA.startswith("on")
    assert (
        len(kernels["paddle_ext_asgd"]) == len(kernels["paddle_ext_binary_sgd_v2"]) == 4 * devices
    )
    assert "(CPU, Undefined(AnyLayout), float16)" in set(kernels["paddle_ext_adam"]) - set(
        kernels["adam"]
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("codec", ["binary", "ternary"])
def test_the_sgd_classes_run_their_own_ops(mode, codec):
    with in_mode(mode), mock.patch.object(_ops, "run_op", wraps=_ops.run_op) as run_op:
        replay = Replay(lambda params: OPTIMIZERS[codec][0](parameters=params), [np.zeros(3)])
        replay.step([np.ones(3)])
        assert replay.values()[0].any()
    assert f"paddle_ext_{codec}_sgd_v2" in [call.args[0].name for call in run_op.call_args_list]


IMPORT_UNDER = {
    "static mode": "paddle.enable_static()",
    "the legacy IR": "paddle.enable_static(); enter(paddle.pir_utils.OldIrGuard())",
    "dynamic guards": "enter(paddle.LazyGuard()); enter(paddle.no_grad()); "
    "enter(paddle.amp.auto_cast(dtype='bfloat16')); paddle.set_default_dtype('float64')",
}


@pytest.mark.parametrize("setting", IMPORT_UNDER if HAS_PIR else ["static mode"])
def test_importing_works_in_any_mode_and_leaves_it_as_it_was(setting):
    script = f"""
import contextlib, paddle
enter = (stack := contextlib.ExitStack()).enter_context
{IMPORT_UNDER[setting]}
mode = lambda: (paddle.in_dynamic_mode(), paddle.is_grad_enabled(), paddle.get_device())
before = mode()
import paddle_ext
assert mode() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def asgd_arguments():
    return {
        "param": [paddle.zeros([4]), paddle.zeros([2, 3])],
        "grad": [paddle.ones([4]), paddle.ones([2, 3])],
        "learning_rate": paddle.full([], 0.5),
        "d": [paddle.zeros([4]), paddle.zeros([2, 3])],
        "y": [paddle.zeros([2, 4]), paddle.zeros([2, 2, 3])],
        "m": [paddle.zeros([1], "int64"), paddle.zeros([1], "int64")],
    }


@pytest.mark.parametrize("dtype", ["float64", "float16", "int64"])
def test_the_rate_is_cast_as_ops_yaml_allows(dtype):
    arguments = asgd_arguments() | {"learning_rate": paddle.full([1], 2, dtype)}
    _ops.asgd_(**arguments)
    assert_close([arguments["param"][0].numpy()], [np.full(4, -2)], 0)


@pytest.mark.parametrize(
    ("name", "last", "message"),
    [
        (
            "grad",
            lambda: paddle.ones([3, 3]),
            r"grad\[1\] must hold 6 elements, but has the shape \[3, 3\]",
        ),
        (
            "grad",
            lambda: paddle.ones([2, 3], "float64"),
            r"grad\[1\] must be float32, but is float64",
        ),
        (
            "param",
            lambda: paddle.ones([2, 3], "float16"),
            r"param\[1\] must be float32, but is float16",
        ),
        ("d", lambda: paddle.ones([5]), r"d\[1\] must hold 6 elements"),
        ("y", lambda: paddle.ones([0, 2, 3]), r"y\[1\] needs at least one slot"),
        ("y", lambda: paddle.ones([2, 2, 3], "int8"), r"y\[1\] must be float32.*but is int8"),
        ("m", lambda: paddle.full([1], -1, "int64"), "m must not be negative, but is -1"),
        ("m", None, "m has 1 items, but param has 2"),
    ],
)
def test_a_bad_argument_is_named_before_any_tensor_changes(name, last, message):
    arguments = asgd_arguments()
    arguments[name][1:] = [last()] if last else []
    with pytest.raises(ValueError, match=message):
        _ops.asgd_(**arguments)
    assert not arguments["param"][0].numpy().any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first_slot": [1]}, r"first_slot\[0\] is 1, but its 2 blocks must lie in \[0, 2\)"),
        ({"first_slot": [-1]}, r"first_slot\[0\] is -1"),
        ({"first_slot": [0, 0]}, "first_slot has 2 items"),
        ({"bits": 3}, "bits must be 1, 2, 4 or 32, but is 3"),
        ({"columns": [7], "unit_offset": [0]}, r"columns\[0\] is 7.*divide the 300 elements"),
        ({"columns": [10], "unit_offset": [0]}, "its 40 codes must lie in side_info's 0"),
        ({"columns": [10]}, "unit_offset has 0 items"),
        ({"residual": [paddle.zeros([300], "float16")]}, "must be float32 or bfloat16"),
        ({"residual": []}, "residual must hold a tensor"),
        (
            {"packets": paddle.zeros([1, 2, 66], "uint8")},
            r"\[shards, length, 34\], but has \[1, 2, 66\]",
        ),
    ],
)
def test_packets_are_never_overrun(change, message):
    arguments = {
        "grad": [paddle.ones([300])],
        "residual": [paddle.zeros([300])],
        "step": [paddle.zeros([1], "int64")],
        "packets": paddle.zeros([1, 2, 34], "uint8"),
        "first_slot": [0],
    }
    with pytest.raises(ValueError, match=message):
        _ops.encode_(**arguments | {"bits": 1} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"d": [np.zeros(4), np.zeros(6)]}, TypeError, "d must hold tensors, but has a.*ndarray"),
        ({"learning_rate": 0.5}, TypeError, "learning_rate must hold tensors"),
        ({"d": [paddle.Tensor()] * 2}, ValueError, "d"),
        ({"lr_scale": float("nan")}, ValueError, "lr_scale must be finite, but is nan"),
    ],
)
def test_only_real_tensors_and_numbers_reach_the_library(change, error, message):
    with pytest.raises(error, match=message):
        _ops.asgd_(**asgd_arguments() | change)


def test_a_program_warns_of_a_long_run_of_skips(capfd):
    with in_mode("pir"):
        replay = Replay(lambda params: BinarySGD(parameters=params), [np.zeros(3)])
        for _ in range(21):
            replay.step([np.full(3, np.nan)])
        assert replay.optimizer.stats.skipped_steps == 21
    assert capfd.readouterr().err.count("last 20 steps were all skipped") == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rescale_gives_each_token_its_root_and_spares_the_decay(dtype):
    shapes = [(300, 257), (256, 256), (3, 768), (2, 1025), (700,)]
    xs, vs, weights = (randoms(seed, shapes) for seed in range(3))
    roots = [abs(x) for x in randoms(3, [(300, 1), (256, 1), (768,), (1025,)])]
    flat = paddle.to_tensor(np.concatenate([[0.5], *roots], None), "float32")
    x, moments, params = ([paddle.to_tensor(x, dtype) for x in one] for one in (xs, vs, weights))
    given = {"x": x, "moment2": moments, "param": params, "index": [1, 1, 1, 1, 0], "gain": 0.5}
    given |= {"first_token": [1, 301, 557, 1325, -1], "factor": paddle.to_tensor([3.0, 2.0])}
    with pytest.raises(ValueError, match="root must hold at least 2350 elements"):
        _ops.rescale_(root=flat[1:], **given)
    _ops.rescale_(root=flat, weight_decay=0.3, **given)
    tensors = zip(xs, vs, weights, [2, 2, 2, 2, 3], [*roots, 0.5], strict=True)
    expected = [v - reference.noise_in_square(k * x, r, 0.3 * w) / 2 for x, v, w, k, r in tensors]
    reference.assert_close([moment.numpy() for moment in moments], expected, 1e-5)


@pytest.mark.parametrize("columns", [64, 256, 768, 4096])
@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[:, 5], np.s_[:, ::64], np.s_[:4]], ids=str)
def test_the_sketch_finds_the_norm_wherever_the_gradient_lies(columns, part):
    grad = np.zeros((500, columns), "float32")
    grad[part] = np.random.default_rng(0).normal(size=grad[part].shape)
    tensor, errors = paddle.to_tensor(grad), []
    for step in range(30):
        side_info, *_ = _ops.measure_(
            grad=[tensor],
            step=[paddle.full([1], step, "int64")],
            side_info=paddle.zeros([128], "uint8"),
            workspace=paddle.zeros([grad.size // 32]),
            first_slot=[0],
            index=[0],
        )
        (norm,) = _ops.sketch_norm_(side_info=side_info, true_norm=paddle.zeros([1]), ranks=1)
        errors.append(norm.item() / np.linalg.norm(grad) - 1)
    assert np.sqrt(np.mean(np.square(errors))) < 0.13


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([1, 3, 64, 257, 5000]), st.integers(2, 40_000), st.integers(0, 2**63 - 1))
def test_the_sketch_and_the_units_are_the_references(columns, numel, seed):
    shape = (2 + numel // columns, columns)
    grad, residual, loudness = randoms(seed, [shape, shape, (shape[0], 1)])
    grad, residual = (
        reference.rounded(x * np.exp(4 * loudness), "float32") for x in (grad, residual)
    )
    grad[1] = residual[1] = 0
    side_info, *_ = _ops.measure_(
        grad=[paddle.to_tensor(grad, "float32")],
        up_residual=[paddle.to_tensor(residual, "float32")],
        step=[paddle.full([1], 3, "int64")],
        side_info=paddle.zeros([128 + sum(shape)], "uint8"),
        workspace=paddle.zeros([grad.size // 32 + columns + 64]),
        first_slot=[0],
        index=[0],
        columns=[columns],
        unit_offset=[128],
        sketch_ends=[count := reference.sums_for(grad)],
        seed=seed,
    )
    sums = (side_info.numpy()[: 2 * count].view("<u2").astype("u4") << 16).view("f4")
    reference.assert_near([sums], [reference.sketch(grad, seed, 3, count)], 2**-7)
    codes = side_info.numpy()[128:].astype("u4")
    units = np.where(codes, ((codes << 22) + (63 << 23)).view("f4"), 0)
    assert np.sum(units != reference.row_and_column_units((grad + residual) ** 2)) <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": [1]}, r"index\[0\] is 1, but decoded_norm has room for 1"),
        ({"workspace": None}, "workspace must hold at least 1 elements, but holds 0"),
        ({"first_token": [0]}, r"first_token\[0\] is 0, which needs an index and 256 columns"),
        ({"sources": 3}, "1 shards, which can't come from sources=3"),
        ({"first_shard": 1}, "1 shards from shard 1 on must lie within world_size, 1"),
        ({"grad": [paddle.zeros([299])]}, r"grad\[0\] must hold 300 elements"),
    ],
)
def test_decoding_overruns_nothing(change, message):
    arguments = {
        "packets": paddle.zeros([1, 2, 34], "uint8"),
        "step": [paddle.zeros([1], "int64")],
        "decoded_norm": paddle.zeros([1]),
        "workspace": paddle.zeros([1], "float64"),
    }
    places = {"first_slot": [0], "numel": [300], "index": [0], "first_shard": 0, "world_size": 1}
    with pytest.raises(ValueError, match=message):
        _ops.decode_(bits=1, **arguments | places | change)
