"""`paddle-ext probe`. `make bench-probe` holds its predictions against real jobs."""

import argparse
import contextlib
import io
import re

import pytest

from paddle_ext._commands import cli, probe


def parsed(*arguments):
    probe.configure(parser := argparse.ArgumentParser())
    return parser.parse_args(arguments)


@pytest.mark.parametrize(
    "text", ["110M", "110m", "0.11B", "1.1e8", "110,000,000", "110_000_000", " 110 million"]
)
def test_a_count_as_people_write_it(text):
    assert parsed("--parameters", text).parameters == pytest.approx(110e6)


@pytest.mark.parametrize("text", ["0.5", ".5s", "500ms", "500 MS", "5e-1"])
def test_a_time_as_people_write_it(text):
    assert parsed("--step-time", text).step_time == pytest.approx(0.5)


@pytest.mark.parametrize("text", ["0", "0,5", "0,500", "1,5s", "nan", "1e999", "", "3M"])
def test_a_bad_time_is_named(text, capsys):
    with pytest.raises(SystemExit):
        parsed("--step-time", text)
    assert f"--step-time: {text!r} is not a positive amount" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dense", "overlaps", "times", "verdict"),
    [
        (10, False, "13.000 s dense, and 3.751 s", "will pay: 3.5 times"),
        (10, True, "11.000 s dense, and 3.751 s", "will pay: 2.9 times"),
        (
            1.5,
            True,
            "3.000 s dense, and 3.963 s",
            "won't pay on this link: a step would be 32%",
        ),
    ],
)
def test_the_verdict(dense, overlaps, times, verdict):
    options = parsed("--parameters", "1M", "--step-time", "3")
    _, predicted, last = probe.report(options, dense / 1e6, 1 / 1e6, overlaps)
    assert times in predicted
    assert verdict in last


def test_one_process_is_told_to_use_the_launcher():
    with pytest.raises(SystemExit, match=r"paddle\.distributed\.launch"):
        cli.main(["probe"])


def printed():
    with contextlib.redirect_stdout(io.StringIO()) as out:
        cli.main(["probe", "--parameters", "300k", "--step-time", "100s"])
    return out.getvalue()


def test_rank_0_prints_the_link_and_a_verdict(ranks):
    first, second = ranks(2).run(printed)
    assert second == ""
    assert re.match(r"2 ranks on (gloo|nccl) all-reduce at [\d,]+ Mbit/s\.\nFor 300,000 par", first)
    assert "won't pay" in first
