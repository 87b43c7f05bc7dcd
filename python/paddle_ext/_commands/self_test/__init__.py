"""The checks of `doctor --self-test`: the GPU's kernels, and the ranks' exchange."""
