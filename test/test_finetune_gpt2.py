"""The fine-tuning example, on a tiny GPT-2 in the hub's format."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import finetune_gpt2
from flows import in_mode
from paddle_ext import _launch as launch

WORDS, WIDTH = 32, 64


@pytest.fixture
def job(tmp_path):
    """The script and its arguments. In the text, each word is always followed by the next."""
    config = {"vocab_size": WORDS, "n_positions": 16, "n_embd": WIDTH, "n_head": 2, "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    random = np.random.default_rng(0)
    linear = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    shapes = {"wte": (WORDS, WIDTH), "wpe": (16, WIDTH)}
    shapes |= {f"h.0.{name}": WIDTH * np.array(shape) for name, shape in linear.items()}
    layers = {name: random.normal(0, 0.02, shape) for name, shape in shapes.items()}
    layers |= dict.fromkeys(("h.0.ln_1", "h.0.ln_2", "ln_f"), np.ones(WIDTH))
    weights = {f"{name}.weight": weight for name, weight in layers.items()}
    weights |= {f"{name}.bias": np.zeros(weight.shape[-1]) for name, weight in layers.items()}
    saved = {f"transformer.{name}": weight.astype("float32") for name, weight in weights.items()}
    save_file(saved, tmp_path / "model.safetensors")
    (tmp_path / "book.txt").write_text(" ".join(f"w{i % WORDS}" for i in range(500)), "utf-8-sig")
    options = ["--length", "16", "--steps", "40", "--learning-rate", "0.01"]
    paths = [tmp_path / "book.txt", "--model", tmp_path, "--output", tmp_path / "out.pdparams"]
    return [finetune_gpt2.__file__, *map(str, paths), *options]


@pytest.mark.parametrize("compressed", [False, True])
def test_two_ranks_learn_the_text(job, compressed, tmp_path):
    run = [str(Path(sys.executable).with_name("paddle-ext")), "run"] if compressed else []
    command = [*launch.command(2, tmp_path), *run, *job]
    with launch.started(command, tmp_path / "launcher.log") as launcher:
        assert launcher.wait(200) == 0, launch.log_tails(tmp_path)
    said = (tmp_path / "workerlog.0").read_text()
    assert "40/40" in said
    assert ("in 40 exchanges" in said) == compressed
    with in_mode("dynamic"):
        model = finetune_gpt2.GPT2(tmp_path)
        model.set_state_dict(paddle.load(str(tmp_path / "out.pdparams")))
        tokens = paddle.arange(WORDS).reshape([2, 16])
        assert model(tokens).argmax(-1).tolist() == ((tokens + 1) % WORDS).tolist()


@pytest.mark.parametrize(
    ("option", "value"),
    [("--length", "17"), ("--length", "600"), ("--batch-size", "0"), ("--steps", "-1")],
)
def test_a_bad_option_is_named(job, option, value, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [*job, option, value])
    with pytest.raises(SystemExit):
        finetune_gpt2.main()
    assert f"{option} is {value}," in capsys.readouterr().err
