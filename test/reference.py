"""The algorithms in plain float64 NumPy, sharing no code with the kernels."""

import functools

import numpy as np

BLOCK = 256
HADAMARD = functools.reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * 8)
UP, DOWN = 0, 1
SHAPES = [(3,), (17, 31), (1,), (5, 2, 256), (2500,), ()]


def to_bfloat16(x):
    mantissa, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.rint(mantissa * 256), exponent - 8)


def rounded(x, dtype):
    return to_bfloat16(x) if dtype == "bfloat16" else np.asarray(x).astype(dtype).astype(np.float64)


def randoms(seed, shapes=SHAPES, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [np.asarray(rounded(rng.normal(size=shape), dtype)) for shape in shapes]


def stored(array, dtype):
    """As Paddle takes it from NumPy, where bfloat16 is uint16."""
    if dtype != "bfloat16":
        return np.asarray(array, dtype)
    bits = np.asarray(to_bfloat16(array), np.float32).view(np.uint32)
    return np.asarray(bits >> 16, np.uint16)


def assert_close(actual, expected, tolerance=1e-5):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def blocks(x):
    flat = np.asarray(x, np.float64).reshape(-1)
    return np.pad(flat, (0, -flat.size % BLOCK)).reshape(-1, BLOCK)


def unblock(x, like):
    return x.reshape(-1)[: like.size].reshape(like.shape)


def to_int8(x):
    x_blocks = blocks(x)
    scale = np.abs(x_blocks).max(axis=1, keepdims=True, initial=0) / 127
    return unblock(np.rint(x_blocks / np.where(scale, scale, 1)) * scale, x)


def _mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def diagonal(seed, step, leg, count):
    key = _mix(_mix(seed + 0x9E3779B97F4A7C15) + 2 * step + leg) % 2**32
    x = np.arange(16 * count, dtype=np.uint32) * np.uint32(0x9E3779B1) + np.uint32(key)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    x ^= x >> 16
    bits = x.reshape(count, 1, 16) >> (31 - np.arange(16)).reshape(1, 16, 1) & 1
    return 1.0 - 2.0 * bits.reshape(count, BLOCK)


def quantise(codec, x, seed, step, leg):
    """Returns each block's q and scale."""
    x = blocks(x)
    y = (x * diagonal(seed, step, leg, len(x))) @ HADAMARD / 16
    # Terms that cancel must give 0, in whatever order this machine's BLAS adds them.
    y[np.abs(y) < 1e-13 * np.abs(y).max(axis=1, keepdims=True)] = 0
    q = np.where(y < 0, -1.0, 1.0)
    if codec == "ternary":
        q *= np.abs(y) > 0.75 * np.abs(y).mean(axis=1, keepdims=True)
    alignment = (y * q).sum(axis=1)
    scale = (y * y).sum(axis=1) / np.where(alignment, alignment, 1)
    return q, np.where(scale < 2.0**-120, 0, to_bfloat16(scale))


def decode(q, scale, seed, step, leg):
    return (q * scale[:, None]) @ HADAMARD / 16 * diagonal(seed, step, leg, len(q))


def unpack(packets):
    """Reads q and the scale from [blocks, 34 or 66] bytes."""
    bits = np.unpackbits(packets[:, :-2], axis=1, bitorder="little").reshape(
        len(packets), -1, BLOCK
    )
    scale = (packets[:, -2:].copy().view("<u2").astype(np.uint32) << 16).view(np.float32)
    return (1.0 - 2.0 * bits).mean(axis=1), scale[:, 0].astype(np.float64)


def send(codec, x, seed, step, leg):
    """Returns what arrives, and the residual."""
    if codec == "dense":
        return x, np.zeros_like(x)
    q, scale = quantise(codec, x, seed, step, leg)
    sent = decode(q, scale, seed, step, leg)
    return unblock(sent, x), unblock((blocks(x) - sent) * (scale > 0)[:, None], x)


def summary(x, bounds):
    """A row of the statistics op."""
    x = np.asarray(x, np.float64).ravel()
    known = x[~np.isnan(x)]
    head = [known.max(initial=-np.inf), known.min(initial=np.inf), np.sum(x * x)]
    masks = [np.isnan(x), np.isinf(x), x == 0, *(x <= np.float32(bound) for bound in bounds)]
    return head + [mask.sum() for mask in masks]


def awkward(seed, dtype):
    """Tensors of odd sizes with zeros, ties with a bound, only one sign, infinities and NaNs."""
    arrays = [
        np.round(x * 4) / 4
        for x in randoms(seed, [(0,), (1,), (17,), (1500,), (2500,), (2053,), (30,)])
    ]
    arrays[2], arrays[3] = (
        -np.abs(arrays[2]) - 1,
        np.abs(arrays[3]) * (1 if dtype == "float16" else 2.0**100) + 1,
    )
    arrays[4][[0, 2499]], arrays[5][[5, 2048, 2052]] = (np.inf, -np.inf), (np.inf, np.nan, np.nan)
    return [rounded(x, dtype) for x in arrays]


class Sag:
    """One parameter. It keeps no running sum, so it can't drift."""

    def __init__(self, x, batch_num, weight_decay=0.0, store=lambda g: g):
        self.x = np.array(x, np.float64)
        self.history, self.steps = {}, 0
        self.batch_num, self.weight_decay, self.store = batch_num, weight_decay, store

    def step(self, grad, rate, slot=None):
        if grad is None:
            return
        slot = self.steps % self.batch_num if slot is None else slot
        self.history[slot] = self.store(grad + self.weight_decay * self.x)
        self.steps += 1
        self.x = self.x - rate * np.mean(list(self.history.values()), axis=0)


class Adam:
    """One parameter, with its own step count."""

    def __init__(self, x, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.0, amsgrad=False):
        self.x = np.array(x, np.float64)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.weight_decay, self.amsgrad = weight_decay, amsgrad
        self.m = self.v = self.largest = self.steps = 0

    def direction(self, grad):
        self.steps += 1
        self.m = self.beta1 * self.m + (1 - self.beta1) * grad
        self.v = self.beta2 * self.v + (1 - self.beta2) * grad**2
        self.largest = np.maximum(self.largest, self.v) if self.amsgrad else self.v
        root = np.sqrt(self.largest / (1 - self.beta2**self.steps))
        return self.m / (1 - self.beta1**self.steps) / (root + self.epsilon)

    def step(self, grad, rate):
        if grad is not None:
            self.x = self.x - rate * self.direction(grad + self.weight_decay * self.x)


class AdamW(Adam):
    def __init__(self, x, weight_decay=0.01, **options):
        super().__init__(x, weight_decay=weight_decay, **options)

    def step(self, grad, rate):
        if grad is not None:
            self.x = self.x * (1 - rate * self.weight_decay) - rate * self.direction(grad)


def send_live_rows(codec, x, residual, seed, step, leg):
    """Like `send`, but a matrix's rows of zeros, within each block, arrive as zeros and keep their
    residual."""
    live = np.ones(x.shape, bool)
    if x.ndim == 2 and len(x) > 1 and x.shape[1] % BLOCK:
        index = np.arange(x.size)
        _, piece = np.unique(index // BLOCK + index // x.shape[1], return_inverse=True)
        live = (np.bincount(piece, x.ravel() != 0) > 0)[piece].reshape(x.shape)
    sent, left = send(codec, (x + residual) * live, seed, step, leg)
    return sent * live, np.where(live, left, residual)


class Compressed:
    """One parameter, on all ranks of a job."""

    def __init__(self, x, codec, weight_decay=0.0, seed=0, ranks_per_node=1):
        self.x = np.array(x, np.float64)
        self.codec, self.seed, self.ranks_per_node = codec, seed, ranks_per_node
        self.weight_decay, self.down = weight_decay, np.zeros_like(self.x)
        self.up, self.steps = {}, 0

    def send(self, x, residual, leg):
        return send(self.codec, x + residual, self.seed, self.steps, leg)

    def step(self, grad, rate):
        self.step_ranks([grad], rate)

    def step_ranks(self, grads, rate):
        if all(grad is None for grad in grads):
            return
        grads = np.array([np.zeros_like(self.x) if g is None else g for g in grads], np.float64)
        nodes = grads.reshape(len(grads) // self.ranks_per_node, self.ranks_per_node, *self.x.shape)
        arrived = []
        for node, grad in enumerate(nodes.mean(axis=1)):
            sent, self.up[node] = self.send(grad, self.up.get(node, 0), UP)
            arrived.append(sent)
        self.x = self.x - rate * self.direction(np.mean(arrived, axis=0), len(arrived))
        self.steps += 1


class CompressedMomentum(Compressed):
    def __init__(self, x, codec, momentum=0.9, use_nesterov=False, rescale_grad=1.0, **options):
        super().__init__(x, codec, **options)
        self.momentum, self.use_nesterov, self.rescale_grad = momentum, use_nesterov, rescale_grad
        self.velocity = 0

    def direction(self, mean, nodes):
        if nodes > 1:
            mean, self.down = self.send(mean, self.down, DOWN)
        grad = mean * self.rescale_grad + self.weight_decay * self.x
        self.velocity = self.momentum * self.velocity + grad
        return grad + self.momentum * self.velocity if self.use_nesterov else self.velocity


class CompressedAdamW(Compressed):
    def __init__(
        self, x, codec, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.01, **options
    ):
        super().__init__(x, codec, weight_decay, **options)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.m = self.v = 0

    def send(self, x, residual, leg):
        return send_live_rows(self.codec, np.asarray(x), residual, self.seed, self.steps, leg)

    def direction(self, mean, nodes):
        b1, b2, t = self.beta1, self.beta2, self.steps + 1
        self.m = b1 * self.m + (1 - b1) * mean
        # What m's variance would be, for independent gradients of variance 1.
        variance = sum(((1 - b1) * b1**age) ** 2 for age in range(t))
        self.v = b2 * self.v + (1 - b2) * (
            mean**2 if self.codec == "dense" else self.m**2 / variance
        )
        adam = self.m / (1 - b1**t) / (np.sqrt(self.v / (1 - b2**t)) + self.epsilon)
        sent, self.down = self.send(adam, self.down, DOWN)
        return sent + self.weight_decay * self.x


def clip_loss(image, text, scale):
    """The loss of the whole batch, and its gradients by the three arguments."""
    similarity = image @ text.T
    logits, loss, slope = scale * similarity, 0, 0
    for axis in (0, 1):
        totals = np.logaddexp.reduce(logits, axis, keepdims=True)
        loss += np.mean(totals.ravel() - np.diag(logits)) / 2
        slope += (np.exp(logits - totals) - np.eye(len(image))) / (2 * len(image))
    return loss, scale * slope @ text, scale * slope.T @ image, np.sum(slope * similarity)


def pairs(seed, count, width, dtype="float32", noise=1.0):
    """Unit features, each text near its image."""
    image, other = np.random.default_rng(seed).standard_normal((2, count, width))
    both = image, image + noise * other
    return [rounded(x / np.linalg.norm(x, axis=1, keepdims=True), dtype) for x in both]


def negatives(logits, diagonal):
    return np.where(np.eye(*logits.shape, diagonal, bool), -np.inf, logits)


def assert_near(actual, expected, tolerance=1e-5):
    """Relative to each array's largest element."""
    for found, wanted in zip(actual, expected, strict=True):
        slack = tolerance * np.abs(wanted).max(initial=0) + 1e-12
        np.testing.assert_allclose(found, wanted, 0, slack, equal_nan=False)
