"""`paddle-ext kpi`, on task folders as users write them."""

import contextlib
import json
import os
import time
from pathlib import Path

import paddle
import psutil
import pytest

from flows import Training, in_mode
from paddle_ext import ce
from paddle_ext._commands.cli import main
from paddle_ext.optimizer import Adam

needs_the_profiler = pytest.mark.skipif(
    paddle.is_compiled_with_cuda() and not paddle.device.cuda.device_count(),
    reason="a GPU wheel's profiler needs a GPU",
)
TRACKER = """
import os, sys
sys.path.append(os.environ["ceroot"])
from kpi import *
tracking_kpis = [{}]
"""
THREE = 'CostKpi("cost", 0.1, 1, True), AccKpi("acc", 0.1, 0, True), DurationKpi("ms", 0.1, 0)'
BASELINES = {"cost": "[9.0]\n[2.0]", "acc": "[0.5]", "ms": "[10.0]"}


def task(folder, script, kpis=THREE, baselines=BASELINES):
    (folder / "latest_kpis").mkdir(parents=True, exist_ok=True)
    (folder / "run.xsh").write_text(f"#!/bin/bash\n{script}\n")
    (folder / "_ce.py").write_text(TRACKER.format(kpis))
    for name, text in baselines.items():
        (folder / f"latest_kpis/{name}_factor.txt").write_bytes(text.encode())
    return folder


def prints(cost=2.0, acc=0.5, ms=10.0):
    records = [("cost", 100), ("cost", cost), ("acc", acc), ("ms", ms)]
    return "\n".join(f"printf 'kpis\\t{name}\\t{x}\\n'" for name, x in records if x is not None)


@pytest.fixture
def kpi(capsys):
    def run(*arguments):
        try:
            main(["kpi", *map(str, arguments)])
        except SystemExit as error:
            return False, capsys.readouterr().out + str(error.code)
        return True, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("script", "passes", "said"),
    [
        (prints(), True, "+0.00%"),
        (prints(cost=2.19, acc=0.46), True, "+9.50%"),
        (prints(cost=1.0, acc=0.9), True, "-50.00%"),
        (prints(cost=2.21), False, "REGRESSED"),
        (prints(acc=0.44), False, "REGRESSED"),
        ("printf ' 50%%|##  |' >&2\n" + prints(), True, "+0.00%"),
        (prints(ms=None) + "\nprintf '\\r9it/skpis\\tms\\t10\\r\\n' >&2", True, "+0.00%"),
        (prints(ms=None) + "\nprintf 'kpis\\tms\\t1'; printf 5 >&2; echo 0", True, "+0.00%"),
        ("echo out of disk >&2; exit 1", False, "error output:\nout of disk"),
        (prints(ms=50), True, "worse, not gated"),
        (prints(ms=None), False, "did not report it"),
        (prints(ms="nan"), False, "ms_factor.txt holds a NaN"),
        (prints(cost=None), False, "skip_head=1 leaves none"),
        (prints(acc="0,5"), False, "acc is no number"),
        (prints() + "\necho out of memory; exit 3", False, "status 3.\nThe end of its output"),
        ("echo No module named torch | cat", False, "No module named torch"),
    ],
)
def test_verdicts(kpi, tmp_path, script, passes, said):
    passed, output = kpi(task(tmp_path / "it's $my task", script))
    assert (passed, said in output) == (passes, True), output


@pytest.mark.parametrize(
    ("now", "passes"), [({"acc": -5}, False), ({"acc": -0.5}, True), ({"cost": -1}, False)]
)
def test_a_negative_baseline_is_judged_by_its_size(kpi, tmp_path, now, passes):
    negative = {"cost": "[9]\n[-2]", "acc": "[-1]"}
    script = prints(**{"cost": -2.1, "acc": -1.05} | now)
    assert kpi(task(tmp_path, script, baselines=BASELINES | negative))[0] == passes


def test_an_earlier_runs_files_are_never_judged(kpi, tmp_path):
    assert kpi(task(tmp_path, prints()))[0]
    assert not kpi(task(tmp_path, "true"))[0]


def baselines(folder):
    return {path.name: path.read_text() for path in (folder / "latest_kpis").iterdir()}


def test_baselines_change_only_when_asked_and_only_from_a_whole_run(kpi, tmp_path):
    before = baselines(task(tmp_path, prints(cost=0.1)))
    assert kpi(tmp_path)[0]
    assert not kpi(task(tmp_path, prints(cost=0.1, acc="inf")), "--update")[0]
    passed, output = kpi(task(tmp_path, prints(cost=0.1, acc=0)), "--update")
    assert (passed, "its mean is 0" in output) == (False, True)
    assert baselines(tmp_path) == before
    (tmp_path / "latest_kpis/ms_factor.txt").unlink()
    assert "--update writes it" in kpi(task(tmp_path, prints(cost=7), baselines={}))[1]
    assert kpi(tmp_path, "--update")[0]
    assert baselines(tmp_path) == before | {"cost_factor.txt": "[100.0]\n[7.0]"}


@pytest.mark.parametrize(
    "text", ["\ufeff[9.0]\r\n[2.0]\r\n", "\n9\n\n 2e0 \n\n", "[9, 9]\n[[1.5], [2.5]]"]
)
def test_a_baseline_is_read_as_people_save_it(kpi, tmp_path, text):
    passed, output = kpi(task(tmp_path, prints(), baselines=BASELINES | {"cost": text}))
    assert (passed, output.count("+0.00%")) == (True, 3)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("latest_kpis/acc_factor.txt", "accuracy\n[0.5]", "line 1 of latest_kpis/acc_factor.txt"),
        ("latest_kpis/acc_factor.txt", "[0]", "its baseline is 0"),
        ("run.xsh", "#!/bin/bash\r\ntrue\r\n", "Windows line endings"),
        ("run.xsh", "#!/no/such/shell\n", "/no/such/shell"),
        ("_ce.py", "import sys; sys.exit('no GPU')", "_ce.py raised SystemExit: no GPU"),
        ("_ce.py", "", "has no tracking_kpis"),
        ("_ce.py", TRACKER.format('CostKpi("../x", 1)'), "'../x', which is not a KPI"),
    ],
)
def test_a_broken_task_is_named_and_the_others_still_run(kpi, tmp_path, name, text, said):
    (task(tmp_path / "a", prints()) / name).write_bytes(text.encode())
    task(tmp_path / "b", prints())
    passed, output = kpi(tmp_path)
    assert (passed, said in output) == (False, True), output
    assert output.endswith("1 of 2 task(s) failed: a")


def test_a_job_that_hangs_is_ended_with_its_children(kpi, tmp_path):
    passed, output = kpi(task(tmp_path, "sleep 100 & echo $! > pid; wait"), "--timeout", "1")
    assert (passed, "stopped after 1 s" in output) == (False, True)
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 10
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline


def test_a_folder_with_no_task_is_named(kpi, tmp_path):
    assert f"{tmp_path} is not a folder with a run.xsh" in kpi(tmp_path)[1]


@needs_the_profiler
def test_the_op_profile_sees_our_ops_in_every_mode(mode, tmp_path):
    training = Training(lambda params: Adam(parameters=params))
    training.run([0])
    assert ce.profile_ops(lambda: training.run([1]), path=tmp_path / "ops.json") > 10
    ops = json.loads((tmp_path / "ops.json").read_text())["ops"]
    assert [op["count"] for name, op in ops.items() if "adam" in name] == [
        4 if mode == "legacy" else 1
    ]


OLD_REGRESSION = """
import sys, time, paddle
from flows import *
from old_adam import AdamWithScaleOps
from paddle_ext import ce, passes

with in_mode("legacy"):
    make = paddle.optimizer.Adam if sys.argv[1] == "stock" else AdamWithScaleOps
    replay = Replay(lambda _: make(0.1), start := randoms(0, [(4,)] * 183))
    if sys.argv[1] == "fused":
        passes.fuse_optimizer_ops(paddle.static.default_main_program())
    replay.step(start)
    ce.record("ops", ce.profile_ops(lambda: replay.step(start)))
"""


@needs_the_profiler
def test_the_old_regression_is_explained_and_is_gone_after_the_pass(kpi, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    (tmp_path / "job.py").write_text(OLD_REGRESSION)

    def run(program, *options):
        tracked = 'CostKpi("ops", 0.001, 0, True)'
        return kpi(task(tmp_path, f"python job.py {program}", tracked, {}), *options)

    assert run("stock", "--update")[0]
    passed, output = run("old")
    assert (passed, "scale: +366 ops (0 to 366)" in output) == (False, True), output
    passed, output = run("fused")
    assert (passed, "scale" in output) == (True, False), output


@needs_the_profiler
def test_a_time_that_is_not_gated_is_explained_too(kpi, tmp_path):
    with in_mode("dynamic"):
        x = paddle.ones([4])
        task(tmp_path, prints(ms=50) + "\nmv slow.json op_profile.json")
        ce.profile_ops(x.exp, path=tmp_path / "latest_kpis/op_profile.json")
        ce.profile_ops(lambda: x.tanh().tanh(), path=tmp_path / "slow.json")
    passed, output = kpi(tmp_path)
    assert passed
    assert output.index("tanh: +2 ops") < output.index("exp: -1 ops")


@pytest.mark.parametrize("start", ["sleep", "setsid sleep"])
def test_a_background_child_ends_with_its_job(kpi, tmp_path, start):
    passed, _ = kpi(task(tmp_path, f"{start} 30 &\necho $! > child\n{prints()}"))
    assert passed
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        time.sleep(0.2)
        assert child.status() == psutil.STATUS_ZOMBIE
