"""Held-out loss against time and bytes, for distilgpt2 on two hosts at 1 Gbit/s. Needs root."""

import time
from typing import Any

import numpy as np
import paddle.distributed as dist

from benchmarks import figures, hosts, ranks
from benchmarks.convergence import pretrained, training
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.training import Run

# At this rank, PowerSGD sends about as many bytes as we do.
POWER_RANK = 22
LABELS = {
    "1bit": "Paddle, under compress",
    "torch_powersgd": f"PyTorch, PowerSGD at rank {POWER_RANK}",
}
RUNS = [Run("timed", method, 2, 0) for method in LABELS]
# On the link it would take over ten minutes, and its bytes are known without that.
DENSE = Run("timed", "dense", 1, 0)


def _in_pytorch(run: Run, first_address: str) -> dict[str, Any]:
    """The same model, batches, schedule and clip as `training.train` has."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    task, rank = TASKS[run.task], dist.get_rank()
    (inputs, targets), test = task.load()
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"tcp://{first_address}:29500", rank=rank, world_size=run.ranks
    )
    bare = pretrained.torch_gpt2()
    # PowerSGD's chained calls would cross between buckets on Gloo, so it gets only one. It can't
    # start before the third step.
    model = torch.nn.parallel.DistributedDataParallel(bare, bucket_cap_mb=1000)
    state = powerSGD_hook.PowerSGDState(None, POWER_RANK, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **task.options)

    def loss_of(network: Any, x: Any, y: Any) -> Any:
        logits = network(torch.tensor(x), use_cache=False).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, torch.tensor(y).flatten())

    @torch.no_grad()
    def held_out() -> float:
        parts = training.own_parts(len(test[0]))
        return sum(share * loss_of(bare, test[0][i], test[1][i]).item() for i, share in parts)

    schedule, timeline = training.schedule_of(task), [(0.0, 0, held_out())]
    assert task.evaluated_every
    for examples in np.split(
        training.batches(run, task, targets), task.steps // task.evaluated_every
    ):
        dist.barrier()
        start, before = time.perf_counter(), hosts.own_bytes_sent()
        for rows in examples:
            optimizer.param_groups[0]["lr"] = schedule()
            loss_of(model, inputs[rows], targets[rows]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm or np.inf)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        seconds, on_wire, _ = timeline[-1]
        seconds += time.perf_counter() - start
        timeline.append((seconds, on_wire + hosts.own_bytes_sent() - before, held_out()))
    return {"timeline": timeline}


def measure(run: Run) -> dict[str, Any]:
    """The clock stops for evaluation. The bytes are all that the first host sent in the steps."""
    # The hosts can't reach the model hub.
    with pretrained.found_beforehand(), hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        pool.run(training.join)
        for host in pair:
            host.use_large_frames()
            host.limit("1gbit")
        job = (
            (_in_pytorch, run, pair[0].address)
            if "torch" in run.method
            else (training.train, run, hosts.own_bytes_sent)
        )
        return training.joined(pool.run(*job, timeout=3600))


def show(results: dict[Run, dict[str, Any]]) -> None:
    timelines = {LABELS[run.method]: one["timeline"] for run, one in results.items() if run in RUNS}
    print("\n| method | seconds | held-out loss | MB sent |\n|---|--:|--:|--:|")
    for label, one in timelines.items():
        seconds, loss, sent = (one[key][-1] for key in ("seconds", "losses", "bytes"))
        print(f"| {label} | {seconds:.0f} | {loss:.3f} | {sent / 1e6:,.0f} |")
    dense = results[DENSE]["timeline"]["losses"]
    sent = np.linspace(0, TASKS[DENSE.task].steps * results[DENSE]["payload"], len(dense))
    print(f"| dense | | {dense[-1]:.3f} | {sent[-1] / 1e6:,.0f} |")
    with figures.panels("fine_tuning") as (axes,):
        lines = {"Paddle, dense": {"bytes": sent, "losses": dense}} | timelines
        for (label, one), style in zip(lines.items(), ("ko--", "C0o-", "C1o-"), strict=True):
            megabytes = np.array(one["bytes"][1:]) / 1e6
            axes.semilogx(megabytes, one["losses"][1:], style, label=label, markersize=3)
        title = "Fine-tuning distilgpt2 on two ranks"
        axes.set(title=title, xlabel="megabytes that a rank has sent", ylabel="held-out loss")
        axes.margins(y=0.15)
        axes.legend(fontsize="x-small", loc="upper center", ncols=len(lines), columnspacing=0.8)
