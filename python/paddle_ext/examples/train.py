"""Train a small model on real images over several ranks, and compare the optimizers."""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paddle

from paddle_ext import _arguments, _built_against, _launch
from paddle_ext.examples import data

# Momentum and AdamW are stock's.
OPTIMIZERS = ("Momentum", "ASGD", "BinarySGD", "TernarySGD", "AdamW", "AdamW+compress")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, but is {text}")
        return kind(text)

    return number


def _optimizer(text: str) -> str:
    spellings = {s.lower(): n for n in OPTIMIZERS for s in (n, n.replace("arySGD", "ary"))}
    return spellings.get(text.lower().replace("_", "").replace("-", ""), text)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=_arguments.path,
        metavar="DIR",
        help="Fashion-MNIST's four idx files (default: digits)",
    )
    add("--model", type=str.lower, choices=("resnet8", "resnet20", "mlp"), default="resnet8")
    add("--optimizer", type=_optimizer, choices=OPTIMIZERS, nargs="+", default=OPTIMIZERS)
    add("--ranks", type=_positive(int), default=2, help="processes to start (default: 2)")
    add(
        "--device",
        type=str.lower,
        choices=("cpu", "gpu"),
        help="default: gpu if there is one for each rank, and otherwise cpu",
    )
    add("--epochs", type=_positive(int), help="default: 8 on digits, 1 with --data")
    add("--batch-size", type=_positive(int), default=32, help="images a rank (default: 32)")
    add(
        "--learning-rate",
        type=_positive(float),
        default=0.05,
        help="the peak; AdamW takes a tenth of it (default: 0.05)",
    )
    add("--seed", type=int, default=0)
    parser.set_defaults(run=run)


def _device(asked: str | None, ranks: int) -> str:
    gpus = paddle.device.cuda.device_count()
    fault = None
    if gpus < ranks:
        fault = f"--ranks {ranks} needs as many GPUs, and Paddle sees {gpus}"
    elif not _built_against.CUDA.startswith("on"):
        fault = f"in this build of paddle-ext, CUDA is {_built_against.CUDA}"
    if fault and asked == "gpu":
        raise ValueError(f"--device is gpu, but {fault}.")
    if fault and gpus and not asked:
        print(f"Training on the CPU: {fault}.")
    return asked or ("cpu" if fault else "gpu")


def run(args: argparse.Namespace) -> None:
    # Here a bad file gets one line; in a rank it would get a traceback.
    train, test = data.load(args.data)
    if args.ranks * args.batch_size > len(train.labels):
        raise ValueError(
            f"--ranks {args.ranks} with --batch-size {args.batch_size} needs more than the "
            f"{len(train.labels)} training images."
        )
    sizes = ["{} x {}".format(*part.pixels.shape[2:]) for part in (train, test)]
    if args.model == "mlp" and sizes[0] != sizes[1]:
        raise ValueError(
            f"--model mlp needs images of one size, but {args.data} has training images of "
            f"{sizes[0]} and test images of {sizes[1]}."
        )
    if not 0 <= args.seed < 2**31:
        raise ValueError(f"--seed must be from 0 to {2**31 - 1}, but is {args.seed}.")
    args.device = _device(args.device, args.ranks)
    args.epochs = args.epochs or (1 if args.data else 8)
    print(
        f"{args.model} on {args.data or 'digits'} ({len(train.labels):,} training and "
        f"{len(test.labels):,} test images), {args.ranks} rank(s) on the {args.device.upper()}",
        flush=True,
    )
    results = []
    for event in _events({name: value for name, value in vars(args).items() if name != "run"}):
        if "accuracy" in event:
            results.append(event)
        else:
            line = "{optimizer:15} step {step:5}/{steps}  loss {loss:.4f}".format(**event)
            print(line, flush=True)
    print(f"\n{'optimizer':15}{'accuracy':>10}{'bytes sent':>14}{'saving':>9}{'step time':>12}")
    for result in results:
        row = "{optimizer:15}{accuracy:10.2%}{bytes_sent:14,}{saving:8.1f}x{step_ms:9.1f} ms"
        print(row.format(**result))
    print("\nBytes are one rank's payload; without compression, that of a ring all-reduce.")
    print("A saving above 1 marks a compressed run. On one machine, that saves no time.")


def _events(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Starts the ranks, and follows the lines of JSON that rank 0 writes."""
    with tempfile.TemporaryDirectory(prefix="paddle-ext-") as name:
        folder = Path(name)
        (folder / "options.json").write_text(json.dumps(options, default=str))
        script = Path(__file__).with_name("train_rank.py")
        command = _launch.command(options["ranks"], folder, on_gpus=options["device"] == "gpu")
        arguments = [*command, str(script), name]
        with (
            (folder / "events").open("w+") as events,
            _launch.started(arguments, folder / "launcher.log") as launcher,
        ):
            text, status = "", None
            while status is None:
                time.sleep(0.1)
                status = launcher.poll()
                *lines, text = (text + events.read()).split("\n")
                yield from map(json.loads, lines)
        if status:
            raise ChildProcessError(f"A rank failed:\n{_launch.log_tails(folder)}")
