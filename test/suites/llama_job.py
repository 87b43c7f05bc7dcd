"""Trains a small Llama or mixture of experts on bytes with a suite's Trainer, without compression.

Usage: llama_job.py paddleformers|paddlenlp TEXT WIDTH [the Trainer's arguments]
"""

import atexit
import importlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import paddle

CONTEXT = 64

# The Trainers assume a GPU in these two calls.
paddle.device.synchronize = lambda *args: None
paddle.Tensor.cuda = lambda self, *args, **kwargs: self
if "--zcc_save_ema_coef" in sys.argv:
    # So does PaddleFormers' average of the weights, which also expects master weights.
    paddle.Tensor.pin_memory = paddle.Tensor.cpu = paddle.Tensor.clone
    os.environ["FLAGS_selected_gpus"] = os.environ["PADDLE_TRAINER_ID"]
    state_dict = paddle.optimizer.AdamW.state_dict
    paddle.optimizer.AdamW.state_dict = lambda self: {"master_weights": {}} | state_dict(self)

suite, text, width = *sys.argv[1:3], int(sys.argv[3])
if "--sharding" in sys.argv:
    sys.path.append(str(Path(__file__).parents[2]))
    fleet_on_cpu = importlib.import_module("benchmarks.fleet_on_cpu")
    fleet_on_cpu.use_a_store_for_each_group()
    (stand_ins := fleet_on_cpu.as_on_a_gpu()).__enter__()
    atexit.register(stand_ins.__exit__, None, None, None)
if has_experts := "--use_expert_parallel" in sys.argv:
    experts_on_cpu = importlib.import_module("experts_on_cpu")
    experts_on_cpu.prepare()
training = importlib.import_module(f"{suite}.trainer")
models = importlib.import_module(f"{suite}.transformers")


class Windows(paddle.io.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].astype("int64")
        return {"input_ids": row[:-1], "labels": row[1:]}


class SaveOnSigterm(training.TrainerCallback):
    """The ranks get the signal at different times, and must save in the same step."""

    def __init__(self):
        self.signals = paddle.zeros([1])
        signal.signal(signal.SIGTERM, lambda *_: self.signals.fill_(1))

    def on_step_end(self, args, state, control, **kwargs):
        paddle.distributed.all_reduce(anywhere := self.signals.clone())
        if anywhere.item():
            control.should_save = control.should_training_stop = True


(args,) = training.PdArgumentParser(training.TrainingArguments).parse_args_into_dataclasses(
    sys.argv[4:]
)
rows = np.lib.stride_tricks.sliding_window_view(np.fromfile(text, np.uint8), CONTEXT + 1)[::CONTEXT]
is_held_out = np.arange(len(rows)) % 100 == 0
paddle.seed(args.seed)
recompute = {"recompute_granularity": "full", "recompute_method": "uniform"}
config = models.LlamaConfig(
    vocab_size=256,
    hidden_size=width,
    intermediate_size=3 * width,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=CONTEXT,
    use_cache=False,
    fuse_rms_norm=False,
    **recompute | {"recompute_num_layers": 1} if suite == "paddleformers" else {},
)
model = (
    experts_on_cpu.build(models, width, CONTEXT) if has_experts else models.LlamaForCausalLM(config)
)
trainer = training.Trainer(model=model, args=args, train_dataset=Windows(rows[~is_held_out]))
if "--zcc_save_ema_coef" in sys.argv:
    trainer.add_callback(SaveOnSigterm())
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
assert not has_experts or model.lm_head.weight.dtype == paddle.bfloat16

model.eval()
held_out = paddle.to_tensor(rows[is_held_out].astype("int64"))
with paddle.no_grad():
    loss = model(input_ids=held_out[:, :-1], labels=held_out[:, 1:])[0].item()
state = trainer.optimizer.state_dict()
power = next(value for key, value in state.items() if "beta2_pow" in key).item()
result = {
    "loss": loss,
    # It counts the steps before a resume only if the optimizer's state was loaded.
    "steps": round(np.log(power) / np.log(args.adam_beta2)) - 1,
    "weights": sum(
        param.astype("float64").sum().item()
        for param in model.parameters()
        if not getattr(param, "no_sync", False)
    ),
}
Path(args.output_dir, f"result{args.process_index}.json").write_text(json.dumps(result))
