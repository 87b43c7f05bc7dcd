"""Held-out loss against time, for distilgpt2 on two hosts with a link of 1 Gbit/s. Needs root."""

import time
from typing import Any

import numpy as np
import paddle.distributed as dist

from benchmarks import figures, hosts, ranks
from benchmarks.convergence import pretrained, training
from benchmarks.convergence.tasks import TASKS
from benchmarks.convergence.training import Run

EVERY = 10
# At this rank, PowerSGD sends about as many bytes as we do.
POWER_RANK = 22
LABELS = {
    "dense": "Paddle, dense",
    "1bit": "Paddle, under compress",
    "torch_powersgd": f"PyTorch, PowerSGD at rank {POWER_RANK}",
}
RUNS = [Run("gpt2_1e-4", method, 2, 0) for method in LABELS]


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

    schedule, timeline = training.schedule_of(task), [(0.0, held_out())]
    for examples in np.split(training.batches(run, task, targets), task.steps // EVERY):
        dist.barrier()
        start = time.perf_counter()
        for rows in examples:
            optimizer.param_groups[0]["lr"] = schedule()
            loss_of(model, inputs[rows], targets[rows]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm or np.inf)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        timeline.append((timeline[-1][0] + time.perf_counter() - start, held_out()))
    return {"timeline": timeline}


def measure(run: Run) -> dict[str, Any]:
    """The clock stops for evaluation. The bytes are all that the first host sent."""
    # The hosts can't reach the model hub.
    with pretrained.found_beforehand(), hosts.two_hosts() as pair, ranks.start(1, pair) as pool:
        pool.run(training.join)
        for host in pair:
            host.use_large_frames()
            host.limit("1gbit")
        job = (
            (_in_pytorch, run, pair[0].address)
            if "torch" in run.method
            else (training.train, run, EVERY)
        )
        timelines = np.array([part["timeline"] for part in pool.run(*job, timeout=3600)])
        return {
            "seconds": timelines[..., 0].max(axis=0).tolist(),
            "losses": timelines[..., 1].sum(axis=0).tolist(),
            "bytes": pair[0].bytes_sent(),
        }


def show(results: dict[Run, dict[str, Any]]) -> None:
    print("\n| method | seconds | held-out loss | MB sent |\n|---|--:|--:|--:|")
    with figures.panels("fine_tuning") as (axes,):
        for (run, one), style in zip(results.items(), ("ko--", "C0o-", "C1o-"), strict=True):
            label, seconds, losses = LABELS[run.method], one["seconds"], one["losses"]
            print(f"| {label} | {seconds[-1]:.0f} | {losses[-1]:.3f} | {one['bytes'] / 1e6:,.0f} |")
            axes.plot(seconds, losses, style, label=label, markersize=3)
        title = "Fine-tuning distilgpt2 on two CPU ranks, at 1 Gbit/s"
        axes.set(title=title, xlabel="seconds of training", ylabel="held-out loss")
        axes.legend(fontsize="small")
