"""What PaddleFormers' mixture of experts with bfloat16 weights lacks on CPU ranks."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_ext
from benchmarks import muon_stand_in
from paddle_ext._paddle import wrapped


def _all_to_all(out, given, out_split_sizes=None, in_split_sizes=None, group=None, **_):
    """Gloo has none, so every rank of the group gets all the tokens, and keeps its own."""
    sizes = np.cumsum(in_split_sizes)[:-1] if in_split_sizes else group.nranks
    by_rank = []
    dist.all_gather_object(by_rank, np.split(given.numpy(), sizes), group)
    own = np.concatenate([parts[group.rank] for parts in by_rank])
    if own.size:
        paddle.assign(paddle.to_tensor(own), out)
    return SimpleNamespace(wait=lambda: None)


def prepare():
    dist.alltoall_single = _all_to_all
    # The model's file imports these, which need a GPU, for classes that the job does not use.
    sys.modules["paddleformers.transformers.fused_a2a"] = mock.MagicMock()
    sys.modules["paddleformers.transformers.gpt_provider"] = SimpleNamespace(
        GPTModelProvider=object
    )
    # Its hybrid optimizer needs this class to exist, which no release of Paddle has yet.
    sys.modules[wrapped.MUON_MODULE] = muon_stand_in
    # The head asks this of its weight, and gets a float32 copy here.
    paddle.Tensor.is_distributed = False
    # Stock's has no half types on a CPU.
    paddle.optimizer.AdamW = paddle_ext.optimizer.AdamW


def build(models, width, context):
    config = models.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=width,
        moe_intermediate_size=width,
        num_experts=4,
        num_experts_per_tok=2,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=width // 4,
        max_position_embeddings=context,
        use_cache=False,
        fuse_rms_norm=False,
    )
    # The constructor would put its default back.
    config.moe_token_dispatcher_type = "alltoall"
    # The other class needs PaddleFleet, and so a GPU.
    model = models.Qwen3MoeForCausalLMDeprecated(config)
    forward = model.forward

    def in_float32(*args, **kwargs):
        """A CPU stores bfloat16, but can't compute in it."""
        with contextlib.ExitStack() as stack:
            for layer in model.sublayers(include_self=True):
                own = layer._parameters.items()
                wide = {name: x.astype("float32") for name, x in own if x is not None}
                stack.enter_context(mock.patch.dict(layer._parameters, wide))
            return forward(*args, **kwargs)

    vars(model)["forward"] = in_float32
    return model.to(dtype="bfloat16")
