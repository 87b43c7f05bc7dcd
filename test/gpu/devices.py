"""Memory and launches on a real GPU, or on the emulator."""

import os

import numpy as np

import reference
from benchmarks.gpu.launchers import Buffer

UNDER_ASAN = "libasan" in os.environ.get("LD_PRELOAD", "")
# AddressSanitizer's own guards also catch reads.
GUARD, FILLER = 0 if UNDER_ASAN else 64, 0xA5


class Emulated:
    def __init__(self, launchers):
        self.launchers, self.skew, self.stream = launchers, 0, 0

    def upload(self, raw):
        return raw, raw.ctypes.data

    def download(self, memory):
        return memory.copy()

    def put(self, values, dtype="float32", skew=None):
        """Between guard bytes, and `skew` elements past an aligned address."""
        array = np.ascontiguousarray(reference.stored(values, dtype))
        lead = GUARD + (self.skew if skew is None else skew) * array.itemsize
        raw = np.full(lead + array.nbytes + GUARD, FILLER, np.uint8)
        raw[lead : raw.size - GUARD] = array.reshape(-1).view(np.uint8)
        memory, address = self.upload(raw)
        return Buffer(address + lead, dtype, (memory, lead, array.dtype, np.shape(values)))

    def zeros(self, shape, dtype="float32"):
        return self.put(np.zeros(shape), dtype)

    def get(self, buffer):
        memory, lead, dtype, shape = buffer.owner
        raw = self.download(memory)
        end = raw.size - GUARD
        assert {*raw[:lead], *raw[end:]} <= {FILLER}, "a kernel wrote outside its tensor"
        array = raw[lead:end].view(dtype)
        if buffer.dtype == "bfloat16":
            array = (array.astype(np.uint32) << 16).view(np.float32)
        return array.reshape(shape)

    def weights(self, values, dtype, master=False):
        param = self.put(values, dtype)
        return {"param": param, "exact": self.put(values) if master else param}

    def run(self, op, tensors, double=False, **options):
        self.launchers.prepare(op, tensors, options, double=double, stream=self.stream)()


class Cuda(Emulated):
    """Launches go to a stream of their own, so one that ignored it would race with the copies."""

    def __init__(self, launchers):
        import torch

        super().__init__(launchers)
        self.torch, self._stream = torch, torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self.stream = self._stream.cuda_stream

    def upload(self, raw):
        memory = self.torch.from_numpy(raw).cuda()
        return memory, memory.data_ptr()

    def download(self, memory):
        return memory.cpu().numpy()
