"""`paddle-ext run` around a command that starts the ranks itself."""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_ext import _launch as launch

RUN = [str(Path(sys.executable).with_name("paddle-ext")), "run"]
SCRIPT = """
import os, sys, paddle

def train():
    network = paddle.nn.Linear(512, 512, bias_attr=False)
    optimizer = paddle.optimizer.Momentum(parameters=network.parameters())
    paddle.distributed.init_parallel_env()
    assert "PADDLE_EXT_RUN" not in os.environ
    model = paddle.DataParallel(network)
    for _ in range(3):
        model(paddle.randn([2, 512])).mean().backward()
        optimizer.step()

if __name__ == "__main__" and sys.argv[1:]:
    options = {"backend": "gloo", "ips": "127.0.0.1", "start_method": sys.argv[1]}
    paddle.distributed.spawn(train, nprocs=2, **options)
elif __name__ == "__main__":
    train()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


def last_line(folder, *command):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PADDLE_DISTRI_BACKEND": "gloo"}
    done = subprocess.run(
        [*RUN, *command], cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr.splitlines()[-1]


def test_a_shell_script_starts_the_launcher_and_then_spawns_from_a_module(folder):
    launcher = shlex.join([*map(str, launch.command(2, folder)), "train.py"])
    module = shlex.join([sys.executable, "-m", "train", "spawn"])
    (folder / "job.sh").write_text(f"set -e\n{launcher}\n{module}\n")
    line = last_line(folder, "--bits", "2", "job.sh")
    assert re.match(r"paddle-ext: rank 0 sent 66\d,\d+ bytes in 6 exchanges, 9\.4 times", line)


def test_a_script_forks_its_ranks(folder):
    line = last_line(folder, "--dense", "weight", "train.py", "fork")
    assert "in 3 exchanges, 1.0 times fewer" in line


@pytest.mark.parametrize(
    ("other", "message"),
    [
        pytest.param(
            [sys.executable],
            "Only 1 of the job's 2 ranks were started under paddle-ext run",
            marks=pytest.mark.long,
        ),
        ([*RUN, "--bits", "4"], "this one's options of paddle-ext run (none)"),
    ],
)
def test_machines_that_were_started_differently_stop(folder, other, message):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoints = [f"127.0.0.1:{port + rank}" for rank in range(2)]
    common = {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    common |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [*start, "train.py"],
            cwd=folder,
            env=os.environ
            | common
            | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoints[rank]},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, start in enumerate([RUN, other])
    ]
    try:
        errors = [process.communicate(timeout=100)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert message in errors[0]
    assert all(process.returncode for process in processes)


@pytest.mark.parametrize(("seconds", "counts"), [("1e-9", "123"), ("300", "3"), ("0", "")])
def test_rank_0_logs_its_figures_into_the_jobs_own_log(folder, seconds, counts):
    last_line(folder, "--log-every", seconds, *map(str, launch.command(2, folder)), "train.py")
    first, second = ((folder / f"workerlog.{rank}").read_text() for rank in range(2))
    figures = r"[\d.]+ times fewer bytes than dense, [\d.]+ s waiting for the link, [\d.]+ s in"
    found = re.findall(rf"after exchange (\d): {figures} the codec, now at (\d) bit", first)
    assert list(dict.fromkeys(found)) == [(count, "1" if count == "3" else "4") for count in counts]
    assert "after exchange" not in second
