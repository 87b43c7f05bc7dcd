"""Programs stay right under the passes that `to_static` and CINN run.

Those merge equal ops, drop unused ones and turn copies into aliases. So an op of ours may write
only to state, to what another of ours has written, or to a new tensor that it is given directly.
"""

import jobs
import paddle
import pytest
from jobs import assert_replicas

from flows import OPTIMIZERS, in_mode
from paddle_ext import _ops
from paddle_ext._paddle import ops
from paddle_ext.nn import contrastive_loss

STATE = {"builtin.parameter", "pd_op.data"}
# The loss scales by 0, which CINN turns into a `full`.
NEW = {"pd_op.full", "pd_op.scale"}


def unsafe_writes(build):
    """The op, the input and the maker of each written value that is not safe."""
    found, append = [], ops._append_pir

    def watched(op, inputs, attrs):
        for slot, given in ((op.inputs[i], inputs[i]) for _, i in op.outputs):
            values = [] if given is None else given if slot.is_list else [given]
            for maker in (value.get_defining_op() for value in values):
                if maker.name() == "builtin.split":
                    maker = maker.operand_source(0).get_defining_op()
                is_new = maker.name() in NEW and not slot.is_list
                if not (is_new or maker.name() in STATE or maker.name().startswith("custom_op.")):
                    found.append((op.name, slot.name, maker.name()))
        return append(op, inputs, attrs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "_append_pir", watched)
        return build(), found


def train(kind, optimised):
    with in_mode("pir"):
        one, unsafe = unsafe_writes(
            lambda: jobs.replay(kind, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
        )
        if optimised:
            passes = paddle.pir.PassManager(2)
            for name in ("common_subexpression_elimination_pass", "dead_code_elimination_pass"):
                passes.add_pass(name, {})
            passes.run(paddle.static.default_main_program())
        return jobs.run(one, range(3)), unsafe


@pytest.mark.gloo_only
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_merging_and_dropping_ops_changes_no_bit(ranks, kind):
    for (plain, unsafe), (optimised, _) in zip(
        *(ranks(3).run(train, kind, optimised) for optimised in (False, True)), strict=True
    ):
        # The startup program's broadcast gives equal starting values equal results.
        assert {op for op, *_ in unsafe} <= {"paddle_ext_broadcast"}
        assert_replicas([optimised], plain, 0)


def test_the_loss_writes_only_new_tensors_and_a_copy_would_be_noticed():
    with in_mode("pir"):
        x, flag = paddle.static.data("x", [-1, 4]), paddle.static.data("flag", [1], "bool")
        assert unsafe_writes(lambda: contrastive_loss(x, x, 2.0))[1] == []
        _, unsafe = unsafe_writes(
            lambda: _ops.check_range_(grad=[x], found=paddle.assign(flag), limit=1.0)
        )
        assert unsafe == [("paddle_ext_check_range", "found", "pd_op.assign")]
