"""`paddle-ext doctor --self-test`. With no GPU, the CPU plays both parts."""

from pathlib import Path

import pytest

from codegen.schema import parse
from paddle_ext._commands import self_test
from paddle_ext._commands.cli import main
from paddle_ext._paddle import direct

OPS = {op.kernel for op in parse(Path(__file__).parents[2] / "ops.yaml")}


def test_it_runs_every_op_and_fails_where_one_device_skips_any(dynamic, monkeypatch):
    called, devices, call, set_device = set(), [], direct.call, self_test.paddle.set_device

    def switch(device):
        devices.append(device)
        set_device("cpu")

    def faulty(op, *arguments):
        called.add(name := op.name.removeprefix("paddle_ext_"))
        if not (devices[-1] == "gpu" and name == broken):
            call(op, *arguments)

    monkeypatch.setattr(self_test.paddle, "set_device", switch)
    monkeypatch.setattr(self_test, "_TOLERANCES", {"float32": 1e-5})
    monkeypatch.setattr(direct, "call", faulty)
    broken = None
    assert all(passed for _, passed in self_test.kernels("gpu"))
    assert called == OPS
    for broken in sorted(OPS):
        assert not all(passed for _, passed in self_test.kernels("gpu")), broken


def test_every_type_passes(dynamic):
    assert dict(self_test.kernels("cpu"))["TernaryAdamW, bfloat16"]


def test_it_says_what_it_could_not_check_and_fails_loudly(dynamic, capsys, monkeypatch):
    main(["doctor", "--self-test"])
    assert capsys.readouterr().out.count("not checked") == 2
    monkeypatch.setattr(self_test.paddle, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(self_test, "kernels", lambda _: [("ASGD", False)])
    with pytest.raises(SystemExit, match="1 check"):
        main(["doctor", "--self-test"])
