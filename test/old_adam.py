"""Adam as Paddle once built it: two `scale` ops advance each parameter's powers."""

import paddle


class AdamWithScaleOps(paddle.optimizer.Adam):
    def __init__(self, rate, style="use_global_beta_pow", factor=1.0):
        super().__init__(rate)
        self.style, self.factor, self.updates = style, factor, []

    def _append_optimize_op(self, block, pair):
        self.updates.append(op := super()._append_optimize_op(block, pair))
        op._set_attr("use_global_beta_pow", self.style in ("use_global_beta_pow", "shared"))
        for slot in ("Beta1Pow", "Beta2Pow"):
            if self.style == "spare outputs":
                op.desc.set_output(
                    f"{slot}Out", [block.create_var(dtype="float32", shape=[1]).name]
                )
            if self.style == "shared":
                op.desc.set_input(slot, self.updates[0].input(slot))
                op.desc.set_output(f"{slot}Out", self.updates[0].input(slot))
        return op

    def _finish_update(self, block, pairs):
        for op in self.updates:
            for slot, beta in (("Beta1Pow", self._beta1), ("Beta2Pow", self._beta2)):
                power = block.var(op.input(slot)[0])
                block.append_op(
                    type="scale",
                    inputs={"X": power},
                    outputs={"Out": power},
                    attrs={"scale": beta * self.factor},
                )
