"""AdamW with one bit an element on the wire."""

from paddle_ext.optimizer._compressed_adamw import CompressedAdamW


class BinaryAdamW(CompressedAdamW):
    r"""``AdamW`` that averages the ranks' gradients itself, in a thirtieth of the bytes.

    It follows the rule of :func:`paddle_ext.distributed.compress`, in one fused update that also
    runs in static programs. Gradients travel as in :class:`BinarySGD`, each matrix in the units of
    its rows and columns. The decoded mean :math:`u` is longer than the true mean :math:`\bar g`,
    whose norm is estimated from a sketch:

    .. math::

        \rho = \mathrm{clamp}(\lVert \bar g \rVert^2 / \lVert u \rVert^2, 1/20, 1) \\
        m \leftarrow \beta_1 m + (1 - \beta_1) u, \quad
        v \leftarrow \beta_2 v + (1 - \beta_2) \rho u^2 \\
        x \leftarrow x - \eta \left(
            \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon} + \lambda x \right)

    A matrix row that never gets a gradient moves only by its weight decay.

    Args:
        learning_rate: A number, a scheduler, or a tensor that is read at every step.
        beta1: :math:`\beta_1`.
        beta2: :math:`\beta_2`.
        epsilon: :math:`\epsilon`.
        parameters: Tensors, or groups as dicts. A group may set ``learning_rate`` (a multiplier),
            ``beta1``, ``beta2``, ``epsilon``, ``weight_decay``, ``grad_clip``, and
            ``"compress": False`` to travel as float32 and get plain AdamW.
        weight_decay: :math:`\lambda`.
        use_lowprecision_moment: Must be False.
        lr_ratio: Given a parameter, returns a multiplier of its rate.
        apply_decay_param_fun: Given a parameter's name, says whether it decays.
        grad_clip: A clip by norm acts on the mean gradient, whose norm is estimated. Any other
            acts on each rank's own gradient.
        lazy_mode: Must be False.
        multi_precision: Keep float32 master weights for half parameters.
        amsgrad: Must be False.
        name: A prefix for the names of the state.
        group: The ranks to average over. By default Fleet's data-parallel group, or else all.
        ranks_per_node: How many consecutive ranks share a node. They average densely, and only
            their mean is compressed. By default it is taken from the launcher.
        bucket_numel: The most elements that travel together, unless one tensor has more. It does
            not change the results.
        seed: Seeds the rotations.
        shard_moments: Keep only :math:`1/W` of the moments on each of :math:`W` ranks. Then save
            ``consolidated_state_dict()``, or every rank's ``state_dict()``.

    Examples:
        >>> import paddle
        >>> from paddle_ext.optimizer import BinaryAdamW
        >>> model = paddle.nn.Linear(4, 1)
        >>> optimizer = BinaryAdamW(0.001, parameters=model.parameters(), weight_decay=0.05)
        >>> model(paddle.randn([8, 4])).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.stats.steps
        1
    """

    _bits = 1
