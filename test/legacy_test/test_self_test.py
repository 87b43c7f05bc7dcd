"""`paddle-ext doctor --self-test`. The CPU plays the GPU, with a fault that it must find."""

import re
from pathlib import Path

import numpy as np
import paddle
import pytest

from codegen.schema import parse
from paddle_ext._commands.cli import main
from paddle_ext._commands.self_test import kernels
from paddle_ext._paddle import direct, storage

OPS = {op.kernel for op in parse(Path(__file__).parents[2] / "ops.yaml")}


@pytest.fixture
def outcomes(dynamic, monkeypatch):
    """outcomes(on_gpu, pattern) runs the checks that match. `on_gpu` gets each op's name, its
    inputs by name, and a function that runs it."""
    devices, call = ["cpu"], direct.call
    monkeypatch.setattr(paddle, "set_device", devices.append)

    def run(on_gpu, pattern):
        def intercepted(op, inputs, attrs):
            if devices[-1] != "gpu":
                return call(op, inputs, attrs)
            named = {slot.name: one for slot, one in zip(op.inputs, inputs, strict=True)}
            name = re.sub(r"^paddle_ext_|_v\d$", "", op.name)
            return on_gpu(name, named, lambda: call(op, inputs, attrs))

        monkeypatch.setattr(direct, "call", intercepted)
        checks = kernels.checks("gpu")
        return ((name, check()) for name, check in checks if re.search(pattern, name))

    return run


@pytest.mark.long
def test_it_runs_every_op_and_fails_where_one_is_skipped(outcomes):
    called = set()
    assert all(dict(outcomes(lambda op, _, run: (called.add(op), run()), "")).values())
    assert called == OPS
    for skipped in sorted(OPS):
        found = outcomes(lambda op, _, run, skipped=skipped: op == skipped or run(), "^[^61]*$")
        assert not all(passed for _, passed in found), skipped


@pytest.mark.parametrize("codec", ["binary", "ternary", "4-bit"])
def test_a_scale_that_is_one_step_off_in_every_packet_fails(outcomes, codec):
    def on_gpu(op, inputs, run):
        run()
        if op == "reduce":
            packets = inputs["packets"].numpy()
            packets[..., -2] ^= 1
            storage.write(inputs["packets"], packets)

    assert dict(outcomes(on_gpu, f"the {codec} mean")) == {f"the {codec} mean": False}


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_a_fault_in_one_types_last_block_fails_that_type_alone(outcomes, dtype):
    def on_gpu(op, inputs, run):
        run()
        if "param" in inputs and storage.dtype_of(param := inputs["param"][0]) == dtype:
            values = param.numpy()
            values[-40:] = 0
            storage.write(param, np.array(values))

    found = dict(outcomes(on_gpu, r"^(AdamW|BinarySGD), b?float"))
    assert len(found) == 8
    assert found == {name: not name.endswith(f" {dtype}") for name in found}


def test_it_ends_with_a_report_that_says_what_failed_and_what_was_not_checked(
    dynamic, capsys, monkeypatch
):
    main(["doctor", "--self-test"])
    assert capsys.readouterr().out.count("not checked") == 2
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    checks = [("ASGD", lambda: False), ("Adam", lambda: 1 / 0), ("AdamW", lambda: True)]
    monkeypatch.setattr(kernels, "checks", lambda _: checks)
    with pytest.raises(SystemExit, match="2 check"):
        main(["doctor", "--self-test"])
    report = re.search(r"```text\n(.*)```\n$", capsys.readouterr().out, re.DOTALL)[1]
    for line in (
        f"Paddle +{paddle.__version__}",
        "passed +1 of 3 checks",
        "FAILED +ASGD, on rank 0: wrong values",
        "FAILED +Adam, on rank 0: ZeroDivisionError",
        "not checked +the exchange",
    ):
        assert re.search(line, report)
