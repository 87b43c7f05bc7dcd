"""Momentum with one bit an element on the wire."""

from paddle_ext.optimizer._compressed_sgd import CompressedSGD


class BinarySGD(CompressedSGD):
    r"""``Momentum`` that averages the ranks' gradients itself, in a thirtieth of the bytes.

    Each block of 256 elements is rotated at random and sent as its signs and one scale (Vargaftik
    et al., "DRIVE: One-bit Distributed Mean Estimation", 2021). What the codec :math:`Q` loses is
    sent in later steps. For rank :math:`k` of :math:`W`:

    .. math::

        p_k = Q(g_k + e_k), \quad e_k \leftarrow g_k + e_k - p_k \\
        u = \frac{1}{W} \sum_k p_k, \quad p = Q(u + r), \quad r \leftarrow u + r - p \\
        v \leftarrow \mu v + p + \lambda x, \quad x \leftarrow x - \eta v

    With one or two ranks, :math:`p = u`. Every rank of the group must make the optimizer and call
    ``step``. All start from the first rank's parameters. A non-finite gradient on any rank skips
    the step on all.

    Args:
        learning_rate: A number, a scheduler, or a tensor that is read at every step.
        momentum: :math:`\mu`.
        parameters: Tensors, or groups as dicts. A group may set ``learning_rate`` (a multiplier),
            ``momentum``, ``use_nesterov``, ``rescale_grad``, ``weight_decay``, ``grad_clip``, and
            ``"compress": False`` to travel as float32.
        use_nesterov: Use Nesterov's momentum.
        weight_decay: A number for L2 decay, or a regularizer.
        grad_clip: A clip by norm acts on the mean gradient, whose norm is estimated. Any other
            acts on each rank's own gradient.
        multi_precision: Keep float32 master weights for half parameters.
        rescale_grad: Multiplies the mean gradient.
        use_multi_tensor: Has no effect: the kernels always take many tensors at once.
        name: A prefix for the names of the state.
        group: The ranks to average over. By default Fleet's data-parallel group, or else all.
        ranks_per_node: How many consecutive ranks share a node. They average densely, and only
            their mean is compressed. By default it is taken from the launcher.
        bucket_numel: The most elements that travel together, unless one tensor has more. It does
            not change the results.
        seed: Seeds the rotations.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import BinarySGD
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = BinarySGD(0.01, momentum=0.9, parameters=model.parameters())
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.stats.steps
        1
    """

    _bits = 1
