"""The real suites on two hosts, dense and under `paddle-ext run`. `make test-suites` runs this."""

import contextlib
import functools
import json
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from matplotlib.image import imsave

from benchmarks import hosts
from paddle_ext import _launch as launch
from paddle_ext.examples import data

HERE = Path(__file__).parent
ENVIRONMENTS = HERE.parents[1] / "build/suites"
# A suite's name, and perhaps a variant of its job.
SUITES = ["paddleformers", "paddlenlp", "paddleclas", "paddleformers-sharded", "paddlenlp-sharded"]
SEEDS = (1, 2, 3)
STEPS = 300
TRAINER = (
    f"--device cpu --report_to none --max_steps {STEPS} --save_steps {STEPS // 2} "
    "--learning_rate 1e-3 --warmup_ratio 0.1 --per_device_train_batch_size 4 "
    "--gradient_accumulation_steps 2 --logging_steps 50 --disable_tqdm true"
)
RECOMPUTE = "--recompute_granularity full --recompute_method uniform --recompute_num_layers 1"
OWN_OPTIONS = {
    "paddleformers": f"--sharding_parallel_size 1 --amp_master_grad false {RECOMPUTE}",
    # Its defaults, which need AMP to be on. A CPU then still computes in float32.
    "paddleformers-sharded": f"--sharding stage1 --bf16 true {RECOMPUTE}",
    "paddleformers-averaged": f"--sharding stage1 --bf16 true {RECOMPUTE} --zcc_save_ema_coef 0.99",
    # Under its default sharding this optimizer fails in the dense job too.
    "paddleformers-custom": (
        f"--sharding_parallel_size 1 --amp_master_grad false {RECOMPUTE} --optim adamw_custom"
    ),
    "paddleformers-experts": (
        "--sharding stage1 --bf16 true --fp16_opt_level O2 --use_expert_parallel true "
        "--expert_model_parallel_size 2 --gradient_accumulation_steps 1"
    ),
    "paddlenlp": "--recompute true",
    "paddlenlp-custom": "--sharding stage1 --recompute true --optim adamw_custom",
    "paddlenlp-sharded": "--sharding stage1 --recompute true",
}


@dataclass
class Outcome:
    loss: float
    steps: int
    bytes_sent: int
    checkpoint: Path
    log: str


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the data as the suites' users have it: a text, and image files with their lists."""
    folder = tmp_path_factory.mktemp("suites")
    (folder / "text").write_bytes(subprocess.check_output(["bible", "-f", "gen1:1-rev22:21"]))
    (folder / "images").mkdir()
    train, test = data.load(Path("/usr/share/datasets/fashion-mnist"))
    for name, images, count in (("train", train, STEPS // 2 * 128), ("test", test, 10_000)):
        lines = []
        for index in range(count):
            imsave(
                folder / f"images/{name}{index}.png", images.pixels[index].squeeze(), cmap="gray"
            )
            lines.append(f"{name}{index}.png {images.labels[index].item()}\n")
        (folder / f"images/{name}.txt").write_text("".join(lines))
    return folder


def programs(suite):
    return ENVIRONMENTS / suite.partition("-")[0] / "bin"


def script(suite, output, seed, checkpoint):
    if suite == "paddleclas":
        options = [f"Global.output_dir={output}", f"Global.seed={seed}"]
        options += [f"Global.checkpoints={checkpoint}"] * bool(checkpoint)
        return [HERE / "resnet_job.py", "-c", HERE / "resnet.yaml", *(f"-o{o}" for o in options)]
    options = [*f"{TRAINER} {OWN_OPTIONS[suite]} --seed {seed}".split(), "--output_dir", output]
    options += ["--resume_from_checkpoint", checkpoint] * bool(checkpoint)
    # At width 128, the scales and the messages' headers are a fifth of a step's bytes.
    width = 256 if suite == "paddleformers-averaged" else 128
    return [HERE / "llama_job.py", suite.partition("-")[0], "text", width, *options]


def launch_on_two_hosts(suite, output, run, command, per_host=1, stop_at=None):
    """The bytes that the two interfaces sent. SIGTERM is sent once the log has `stop_at`."""
    with hosts.two_hosts() as pair, contextlib.ExitStack() as stack:
        launchers = []
        for node, host in enumerate(pair):
            launcher = launch.command(per_host, output / f"node{node}", host.address)
            place = launcher.index(sys.executable)
            launcher[place : place + 1] = [*run, programs(suite) / "python"]
            job = ["--nnodes", "2", "--rank", node, "--master", f"{pair[0].address}:29400"]
            arguments = [*host.prefix, *launcher, *job]
            log = output / f"launcher{node}.log"
            started = launch.started([*map(str, arguments + command)], log, host.interface)
            launchers.append(stack.enter_context(started))
        while stop_at and stop_at not in (output / "launcher0.log").read_text():
            assert launchers[0].poll() is None
            time.sleep(0.1)
        for launcher in launchers if stop_at else ():
            launcher.terminate()
        for launcher in launchers:
            launcher.wait(1800)
        return sum(host.bytes_sent() for host in pair)


@pytest.fixture(scope="module")
def train(folder):
    @functools.cache
    def train(suite, way, seed, saved_by=None):
        checkpoint = saved_by and train(suite, saved_by, seed).checkpoint
        output = folder / f"{suite}-{way}-{seed}-{saved_by}"
        output.mkdir()
        # The experts' tokens then stay inside a host.
        per_host = 2 if suite == "paddleformers-experts" else 1
        run = [programs(suite) / "paddle-ext", "run"] * (way == "compressed")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            command = script(suite, output, seed, checkpoint)
            sent = launch_on_two_hosts(suite, output, run, command, per_host)
        # Not the exit status: a dense rank too sometimes aborts as Python exits.
        paths = sorted(output.glob("result*.json"))
        assert len(paths) == 2 * per_host, (output / "launcher0.log").read_text()[-4000:]
        results = [json.loads(path.read_text()) for path in paths]
        assert len({result["weights"] for result in results}) == 1
        saved = "ResNet8/epoch_1" if suite == "paddleclas" else f"checkpoint-{STEPS // 2}"
        log = (output / "launcher0.log").read_text()
        loss = statistics.mean(result["loss"] for result in results)
        print(f"\n{output.name}: held-out loss {loss:.4f}, {sent:,} bytes", end=" ")
        return Outcome(loss, results[0]["steps"], sent, output / saved, log)

    return train


def saving_in(log, steps):
    """From the last line of `run`."""
    return float(re.search(rf"in {steps} exchanges, ([\d.]+) times fewer than dense", log)[1])


def test_paddleseg_learns(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (output := folder / "paddleseg").mkdir()
    run = [programs("paddleseg") / "paddle-ext", "run"]
    launch_on_two_hosts("paddleseg", output, run, [HERE / "seg_job.py", output, STEPS])
    first, second = (json.loads((output / f"result{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"]
    assert first["loss"] < first["before"] / 4
    assert saving_in((output / "launcher0.log").read_text(), STEPS) >= 20


def test_paddleformers_cli_starts_ranks_that_are_compressed(folder, monkeypatch):
    (output := folder / "cli").mkdir()
    monkeypatch.chdir(output)
    monkeypatch.setenv("PATH", str(programs("paddleformers")), prepend=":")
    subprocess.check_call(["python", HERE / "cli/prepare.py", folder / "text", str(STEPS)])
    variables = [f"PYTHONPATH={HERE / 'cli'}", "CUDA_VISIBLE_DEVICES=0,1"]
    variables += ["PADDLE_DISTRI_BACKEND=gloo", "POD_IP=127.0.0.1"]
    command = ["env", *variables, "paddle-ext", "run", "paddleformers-cli", "train", "train.yaml"]
    # Its launcher listens at a fixed port.
    with (
        hosts.two_hosts() as (host, _),
        launch.started([*host.prefix, *command], output / "log") as cli,
    ):
        cli.wait(1800)
    log = (output / "log").read_text()
    losses = list(map(float, re.findall(r"- loss: ([\d.]+)", log)))
    assert losses[-1] < 0.8 * losses[0]
    # The command trains a LoRA of rank 8 by default, whose scales take a third of its bytes.
    assert saving_in(log, STEPS) >= 16


@pytest.mark.parametrize("suite", SUITES)
def test_the_interface_carries_a_twentieth_of_the_bytes(train, suite):
    dense, compressed = (train(suite, way, SEEDS[0]) for way in ("dense", "compressed"))
    assert dense.bytes_sent >= 20 * compressed.bytes_sent
    assert "to 1 bit, among 2 ranks" in compressed.log
    assert f"in {STEPS} exchanges" in compressed.log


@pytest.mark.parametrize("suite", SUITES)
def test_the_loss_is_that_of_dense(train, suite):
    dense, compressed = (
        statistics.mean(train(suite, way, seed).loss for seed in SEEDS)
        for way in ("dense", "compressed")
    )
    assert compressed <= 1.015 * dense


@pytest.mark.parametrize(
    ("saved_by", "way"),
    [("compressed", "compressed"), ("compressed", "dense"), ("dense", "compressed")],
)
@pytest.mark.parametrize("suite", SUITES)
def test_a_job_resumes_from_the_default_checkpoint(train, suite, saved_by, way):
    whole, resumed = train(suite, saved_by, SEEDS[0]), train(suite, way, SEEDS[0], saved_by)
    assert resumed.steps == whole.steps == STEPS
    assert resumed.loss == pytest.approx(whole.loss, rel=0.015)
    assert (f"in {STEPS // 2} exchanges" in resumed.log) == (way == "compressed")


@pytest.mark.parametrize("suite", ["paddleformers-custom", "paddlenlp-custom"])
def test_the_suites_own_adamw_trains_at_1_bit_as_it_does_densely(train, suite):
    dense, compressed = (train(suite, way, SEEDS[0]) for way in ("dense", "compressed"))
    assert "(AdamWCustom) to 1 bit" in compressed.log
    assert dense.bytes_sent >= 20 * compressed.bytes_sent
    assert compressed.loss <= 1.015 * dense.loss


def test_paddleformers_with_an_average_is_stopped_saves_and_resumes(train, folder, monkeypatch):
    suite, seed = "paddleformers-averaged", SEEDS[0]
    dense, whole = (train(suite, way, seed) for way in ("dense", "compressed"))
    assert dense.bytes_sent >= 25 * whole.bytes_sent
    monkeypatch.chdir(folder)
    (output := folder / "stopped").mkdir()
    run = [programs(suite) / "paddle-ext", "run"]
    command = script(suite, output, seed, None)
    launch_on_two_hosts(suite, output, run, command, stop_at="global_step: 50,")
    (checkpoint,) = output.glob("checkpoint-*")
    assert any((checkpoint / "ema_state").iterdir())
    (output := folder / "resumed").mkdir()
    launch_on_two_hosts(suite, output, run, script(suite, output, seed, checkpoint))
    first, second = (json.loads((output / f"result{rank}.json").read_text()) for rank in (0, 1))
    print(f"\nresumed from {checkpoint.name}: held-out loss {first['loss']:.4f}", end=" ")
    assert first["weights"] == second["weights"]
    assert first["steps"] == STEPS
    assert first["loss"] == pytest.approx(whole.loss, rel=0.005)


def test_paddleformers_trains_and_resumes_a_mixture_of_experts_in_bfloat16(train):
    suite, seed = "paddleformers-experts", SEEDS[0]
    dense, whole = (train(suite, way, seed) for way in ("dense", "compressed"))
    assert whole.loss <= 1.015 * dense.loss
    assert dense.bytes_sent >= 15 * whole.bytes_sent
    assert f"after exchange {STEPS}: " in whole.log
    resumed = train(suite, "compressed", seed, "compressed")
    assert resumed.steps == STEPS
    assert resumed.loss == pytest.approx(whole.loss, rel=0.005)


def test_a_sharded_job_resumes_on_more_ranks(train, folder, monkeypatch):
    whole = train(suite := "paddleformers-sharded", "compressed", SEEDS[0])
    monkeypatch.chdir(folder)
    (output := folder / "more-ranks").mkdir()
    # With the same examples in a step.
    command = [
        *script(suite, output, SEEDS[0], whole.checkpoint),
        "--gradient_accumulation_steps=1",
    ]
    launch_on_two_hosts(suite, output, [programs(suite) / "paddle-ext", "run"], command, per_host=2)
    results = [json.loads((output / f"result{rank}.json").read_text()) for rank in range(4)]
    assert {(one["weights"], one["steps"]) for one in results} == {(results[0]["weights"], STEPS)}
    assert results[0]["loss"] == pytest.approx(whole.loss, rel=0.015)
