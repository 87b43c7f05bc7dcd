"""The launch of format 1's stages. test/collective/test_released.py checks their bits."""

import numpy as np

from benchmarks.gpu.structs import CODECS
from reference import assert_close, randoms

ENCODE, SGD = 0, 3


def test_what_is_sent_and_what_is_kept_make_up_the_gradient(device):
    (grad,) = randoms(0, [(90, 100)], "float32")
    grad[::3] = 0
    tensor = {"numel": grad.size, "step": device.zeros(1, "int64"), "grad": device.put(grad)}
    tensor |= {"row_numel": 100, "mask_offset": 36 * 34}
    tensor |= {name: device.zeros(grad.shape) for name in ("residual", "velocity")}
    tensor["weights"] = device.weights(np.zeros(grad.shape), "float32")
    packets = {"data": device.zeros(38 * 34, "uint8"), "shards": 1, "length": 38}
    packets["codec"] = CODECS["binary"]
    options = {"received": packets, "sent": packets, "world_size": 1}
    options |= {"learning_rate": device.put([1]), "lr_scale": 1, "rescale_grad": 1}
    for stage in (ENCODE, SGD):
        device.run("format1", [tensor], stage=stage, **options)
    sent, kept = -device.get(tensor["weights"]["param"]), device.get(tensor["residual"])
    assert_close([sent + kept], [grad], 1e-5)
    assert not sent[::3].any() and 0.2 < np.linalg.norm(kept) / np.linalg.norm(grad) < 0.9
    assert device.get(tensor["step"]).item() == 1
