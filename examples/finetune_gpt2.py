"""Fine-tunes a pretrained GPT-2 on a text file. It is a plain Paddle job, with no paddle-ext in it.

dense:       python -m paddle.distributed.launch finetune_gpt2.py book.txt
compressed:  paddle-ext run python -m paddle.distributed.launch finetune_gpt2.py book.txt
"""

import argparse
import json
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from huggingface_hub import snapshot_download
from paddle import nn
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import trange


class Block(nn.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.ln_1, self.ln_2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        attn = {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        mlp = {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        self.attn, self.mlp = nn.LayerDict(attn), nn.LayerDict(mlp)

    def forward(self, x: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
        mixed = self.attn["c_attn"](self.ln_1(x)).reshape([*x.shape[:2], 3, self.heads, -1])
        query, key, value = mixed.transpose([2, 0, 3, 1, 4]).unbind()
        scores = paddle.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
        attended = (F.softmax(scores + mask) @ value).transpose([0, 2, 1, 3])
        x = x + self.attn["c_proj"](attended.reshape(x.shape))
        return x + self.mlp["c_proj"](F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate=True))


class GPT2(nn.Layer):
    """Without dropout. The output layer is tied to the embedding."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = json.loads((folder / "config.json").read_bytes())
        width = config["n_embd"]
        self.wte, self.wpe = (nn.Embedding(config[n], width) for n in ("vocab_size", "n_positions"))
        self.h = nn.LayerList(Block(width, config["n_head"]) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(width)
        saved = load_file(folder / "model.safetensors")
        weights = {name.removeprefix("transformer."): array for name, array in saved.items()}
        self.set_state_dict({name: weights[name] for name in self.state_dict()})

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        length = tokens.shape[1]
        x = self.wte(tokens) + self.wpe(paddle.arange(length))
        mask = paddle.triu(paddle.full([length, length], -1e9), 1)
        for block in self.h:
            x = block(x, mask)
        return paddle.matmul(self.ln_f(x), self.wte.weight, transpose_y=True)


def model_folder(name: str) -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=100, help="of the optimizer")
    parser.add_argument("--batch-size", type=int, default=4, help="of each rank")
    parser.add_argument("--length", type=int, default=64, help="the tokens in one example")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="of AdamW")
    parser.add_argument("--output", default="finetuned.pdparams", help="for the weights")
    args = parser.parse_args()
    text, folder = args.text.read_text("utf-8-sig"), model_folder(args.model)
    tokens = np.array(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    longest = min(len(tokens) - 1, json.loads((folder / "config.json").read_bytes())["n_positions"])
    for name, most in (("steps", np.inf), ("batch-size", np.inf), ("length", longest)):
        if not 1 <= (value := getattr(args, name.replace("-", "_"))) <= most:
            parser.error(f"--{name} is {value}, but must be from 1 to {most}.")

    dist.init_parallel_env()
    model = paddle.DataParallel(GPT2(folder))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(args.learning_rate, args.steps)
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clip)
    random = np.random.default_rng(dist.get_rank())
    for _ in (progress := trange(args.steps, disable=dist.get_rank() > 0)):
        starts = random.integers(len(tokens) - args.length, size=(args.batch_size, 1))
        batch = tokens[starts + np.arange(args.length + 1)]
        logits = model(paddle.to_tensor(batch[:, :-1]))
        loss = F.cross_entropy(logits, paddle.to_tensor(batch[:, 1:]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    if dist.get_rank() == 0:
        paddle.save(model.state_dict(), args.output)


if __name__ == "__main__":
    main()
