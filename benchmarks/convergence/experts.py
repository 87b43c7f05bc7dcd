"""A small language model whose feed-forward layers are mixtures of stacked experts."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from benchmarks import fleet_on_cpu
from benchmarks.convergence.models import HEADS, WIDTH, LanguageModel

EXPERTS, CHOSEN, HIDDEN = 8, 2, 128


def _joined(x: Any, group: Any) -> Any:
    parts: list[Any] = []
    dist.all_gather(parts, x.contiguous(), group)
    return paddle.concat(parts)


def _own_sum(x: Any, group: Any) -> Any:
    dist.all_reduce(x := x.clone(), group=group)
    return x.chunk(group.nranks)[group.rank].clone()


class _Collective(paddle.autograd.PyLayer):
    """Gloo has no all-to-all, so every rank of the experts' group gets all its tokens."""

    @staticmethod
    def forward(context: Any, x: Any, group: Any, forward: Any, backward: Any) -> Any:
        context.group, context.back = group, backward
        return forward(x, group)

    @staticmethod
    def backward(context: Any, grad: Any) -> Any:
        return context.back(grad, context.group)


class Mixture(nn.Layer):
    """Each token goes to two experts. Under `ep_degree`, a rank has only some of them."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias_attr=False)
        self._group = fleet_on_cpu.expert_group()
        own = EXPERTS // (self._group.nranks if self._group else 1)
        self._first = own * (self._group.rank if self._group else 0)
        self.up, self.down = self._stack(own, WIDTH, HIDDEN), self._stack(own, HIDDEN, WIDTH)

    def _stack(self, own: int, inputs: int, outputs: int) -> Any:
        start = (paddle.randn([EXPERTS, inputs, outputs]) / inputs**0.5)[self._first :][:own]
        stack = self.create_parameter(start.shape, nn.initializer.Assign(start.numpy()))
        return fleet_on_cpu.as_expert(stack)

    def forward(self, tokens: Any) -> Any:
        x, group = tokens.reshape([-1, WIDTH]), self._group
        odds = nn.functional.softmax(self.router(x))
        gates = odds * (odds >= odds.detach().topk(CHOSEN)[0][:, -1:]).astype(odds.dtype)
        up, down = self.up, self.down
        if group:
            x, gates = (_Collective.apply(one, group, _joined, _own_sum) for one in (x, gates))
            # As PaddleFormers does, since these gradients are sums over so many ranks' batches.
            up, down = (w.detach() + (w - w.detach()) / group.nranks for w in (up, down))
        own_gates = gates.t()[self._first : self._first + up.shape[0]].unsqueeze(2)
        mixed = (own_gates * (nn.functional.relu(x @ up) @ down)).sum(axis=0)
        mixed = _Collective.apply(mixed, group, _own_sum, _joined) if group else mixed
        return mixed.reshape(tokens.shape)


class _Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiHeadAttention(WIDTH, HEADS, bias_attr=False)
        self.first, self.second, self.mixture = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), Mixture()

    def forward(self, x: Any, mask: Any) -> Any:
        x = x + self.attention(self.first(x), attn_mask=mask)
        return x + self.mixture(self.second(x))


def language_model(words: int, context: int) -> nn.Layer:
    model = LanguageModel(words, context, tied=False)
    model.layers = nn.LayerList(_Block() for _ in model.layers)
    return model
