"""The algorithms in plain float64 NumPy, sharing no code with the kernels."""

import copy
import functools

import numpy as np

BLOCK = 256
HADAMARD = functools.reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * 8)
UP, DOWN = 0, 1
BITS = {"binary": 1, "ternary": 2, "4-bit": 4, "dense": 32}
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


def hashes(seed, step, leg, count):
    """Sixteen words for each block."""
    key = _mix(_mix(int(seed) + 0x9E3779B97F4A7C15) + 2 * step + leg) % 2**32
    x = np.arange(16 * count, dtype=np.uint32) * np.uint32(0x9E3779B1) + np.uint32(key)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x.reshape(count, 16)


def diagonal(seed, step, leg, count):
    bits = hashes(seed, step, leg, count)[:, None] >> (31 - np.arange(16)).reshape(1, 16, 1) & 1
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
    if codec == "4-bit":
        spacing = 0.3352 * np.sqrt((y * y).mean(axis=1, keepdims=True))
        q = 2 * np.ceil(y / np.where(spacing, spacing, 1)).clip(-7, 8) - 1
    alignment = (y * q).sum(axis=1)
    scale = (y * y).sum(axis=1) / np.where(alignment, alignment, 1)
    return q, np.where(scale < 2.0**-120, 0, to_bfloat16(scale))


def decode(q, scale, seed, step, leg):
    return (q * scale[:, None]) @ HADAMARD / 16 * diagonal(seed, step, leg, len(q))


def unpack(packets):
    """Reads q and the scale from [blocks, 34, 66 or 130] bytes."""
    bits = np.unpackbits(packets[:, :-2], axis=1, bitorder="little").reshape(
        len(packets), -1, BLOCK
    )
    scale = (packets[:, -2:].copy().view("<u2").astype(np.uint32) << 16).view(np.float32)
    weights = {1: [1], 2: [0.5, 0.5], 4: [1, 2, 4, 8]}[bits.shape[1]]
    return np.tensordot(1.0 - 2.0 * bits, weights, (1, 0)), scale[:, 0].astype(np.float64)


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


def sums_for(x):
    """In a model of many small tensors."""
    return min(max(2 ** (np.size(x) // 128).bit_length() // 2, 16), 64)


def sketch(x, seed, step, count=64):
    x = blocks(x)
    sums = (hashes(~seed, step, UP, len(x))[:, :1] + np.arange(BLOCK)) % count
    signed = x * diagonal(~seed, step, UP, len(x))
    return to_bfloat16(np.bincount(sums.ravel(), signed.ravel(), count))


def nearest_unit(mean_square):
    """The nearest of ..., 1, 1.5, 2, 3, ... to the root."""
    mantissa, exponent = np.frexp(np.sqrt(mean_square))
    unit = np.ldexp(np.floor(4 * mantissa + 0.5) / 4, exponent)
    return np.where(unit < 2.0**-60, 0, unit)


def as_matrix(x):
    """None for a vector."""
    shape = x.shape[next((i for i, size in enumerate(x.shape) if size != 1), x.ndim) :]
    return x.reshape(shape[0], -1) if len(shape) > 1 and x.size else None


def bounded_square(x):
    return np.square(np.clip(x, -(2.0**48), 2.0**48))


def row_and_column_units(squares):
    rows = nearest_unit(squares.mean(axis=1))
    weights = np.divide(1, rows**2, out=np.zeros_like(rows), where=rows > 0)
    return np.append(rows, nearest_unit(weights @ squares / len(rows)))


class Exchange:
    """One parameter's gradient, on all ranks of a job. `first_shard` is where its first block
    lies, which decides who holds which part of the residuals when the units are measured."""

    def __init__(self, shape, codec, units=False, seed=0, ranks_per_node=1, first_shard=0):
        self.codec, self.seed, self.ranks_per_node = codec, seed, ranks_per_node
        self.has_units, self.first_shard = units, first_shard
        self.up, self.down, self.steps = {}, np.zeros(shape), 0
        self.sends_direction = False
        # Under `compress`: for how many more of the job's steps it is careful.
        self.careful, self.shrinks = 0, True

    def under_compress(self):
        self.careful, self.shrinks = 2, False
        return self

    def by_node(self, grads):
        grads = np.array([np.zeros_like(self.down) if g is None else g for g in grads], np.float64)
        return grads.reshape(
            len(grads) // self.ranks_per_node, self.ranks_per_node, *self.down.shape
        )

    def true_norm(self, grads):
        nodes = [[sketch(g, self.seed, self.steps) for g in node] for node in self.by_node(grads)]
        return np.linalg.norm(to_bfloat16(to_bfloat16(np.sum(nodes, 1)).sum(0))) / len(grads)

    def shown_norm(self, grads):
        if self.codec == "4-bit" or self.careful:
            return np.linalg.norm(copy.deepcopy(self).average(grads))
        return self.true_norm(grads)

    def units(self, nodes):
        if not self.has_units or self.codec == "dense" or as_matrix(self.down) is None:
            return np.ones_like(self.down)
        count, per_node = nodes.shape[:2]
        index = np.arange(self.down.size).reshape(self.down.shape)
        shard = (self.first_shard + index // BLOCK) % (count * per_node)

        def measured(node, rank):
            up = self.up.get(node, 0) * (shard // count == rank) * per_node**0.5
            down = self.down * (shard == rank * count + node) * (count * per_node) ** 0.5
            squares = bounded_square(nodes[node, rank] + up)
            return row_and_column_units(
                as_matrix(squares + (0 if self.sends_direction else bounded_square(down)))
            )

        def combined(parts):
            return nearest_unit(np.mean(bounded_square(parts), axis=0))

        both = combined([combined([measured(n, r) for r in range(per_node)]) for n in range(count)])
        rows = len(as_matrix(self.down))
        return np.outer(both[:rows], both[rows:]).reshape(self.down.shape)

    def send(self, owed, unit, leg):
        quotient = np.divide(owed, unit, out=np.zeros_like(unit), where=unit > 0)
        sent, left = send(self.codec, quotient, self.seed, self.steps, leg)
        return sent * unit, left * unit

    def average(self, grads, direction_of=None):
        """The decoded mean, or with `direction_of` what arrives of the owner's direction."""
        if self.careful:
            exact = copy.copy(self)
            exact.codec, exact.careful, exact.up, exact.down = "4-bit", 0, {}, 0 * self.down
            self.up, self.down, self.steps = {}, 0 * self.down, self.steps + 1
            return exact.average(grads)
        nodes, arrived = self.by_node(grads), []
        unit = self.units(nodes)
        for node, grad in enumerate(nodes.mean(axis=1)):
            sent, self.up[node] = self.send(grad + self.up.get(node, 0), unit, UP)
            arrived.append(sent)
        mean = np.mean(arrived, axis=0)
        if direction_of:
            owed = direction_of(mean) + self.down
            mean, left = self.send(owed, np.asarray(np.sign(unit)), DOWN)
            self.down = np.where(unit > 0, left, owed)
        elif len(nodes) > 2:
            mean, self.down = self.send(mean + self.down, unit, DOWN)
        self.steps += 1
        return mean


class Compressed(Exchange):
    """One parameter and its optimizer's state."""

    def __init__(self, x, codec, weight_decay=0.0, **options):
        self.x, self.weight_decay = np.array(x, np.float64), weight_decay
        super().__init__(self.x.shape, codec, **options)

    def step(self, grad, rate):
        self.step_ranks([grad], rate)

    def step_ranks(self, grads, rate, clip_factor=1.0):
        if any(grad is not None for grad in grads):
            self.x = self.x - rate * self.direction(grads, clip_factor)


class CompressedMomentum(Compressed):
    def __init__(self, x, codec, momentum=0.9, use_nesterov=False, rescale_grad=1.0, **options):
        super().__init__(x, codec, **options)
        self.momentum, self.use_nesterov, self.rescale_grad = momentum, use_nesterov, rescale_grad
        self.velocity = 0

    def direction(self, grads, clip_factor):
        grad = self.average(grads) * clip_factor * self.rescale_grad + self.weight_decay * self.x
        self.velocity = self.momentum * self.velocity + grad
        return grad + self.momentum * self.velocity if self.use_nesterov else self.velocity


def noise_in_square(u, root_of_rho, term=0.0):
    """What Adam's v must not get of (u + term)²."""
    seen, wanted = u + term, np.clip(root_of_rho, 20**-0.5, 1) * u + term
    return seen**2 - np.maximum(wanted**2, seen**2 / 20)


class CompressedAdamW(Compressed):
    def __init__(
        self,
        x,
        codec,
        beta1=0.9,
        beta2=0.999,
        epsilon=1e-8,
        weight_decay=0.01,
        shard_moments=False,
        **options,
    ):
        super().__init__(x, codec, weight_decay, units=True, **options)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.sends_direction, self.m, self.v = shard_moments, 0, 0
        # Adam's L2 decay, where AdamW has none.
        self.l2 = 0.0
        # The first steps, which have no rho, and the exchanges that no update has followed.
        self.uncorrected, self.skipped = 5, 0

    def direction(self, grads, clip_factor):
        b1, b2, t, true_norm = self.beta1, self.beta2, self.steps + 1, self.true_norm(grads)
        t -= self.skipped

        def adam(u):
            rho, norm = 1.0, np.linalg.norm(u)
            if (
                self.codec in ("binary", "ternary")
                and norm
                and t > self.uncorrected
                and not self.careful
            ):
                rho = np.clip((true_norm / norm) ** 2, 1 / 20, 1)
            seen, wanted = (gain * clip_factor * u + self.l2 * self.x for gain in (1, rho**0.5))
            self.m = b1 * self.m + (1 - b1) * seen
            self.v = b2 * self.v + (1 - b2) * np.maximum(wanted**2, seen**2 / 20)
            return self.m / (1 - b1**t) / (np.sqrt(self.v / (1 - b2**t)) + self.epsilon)

        direction = self.average(grads, adam) if self.sends_direction else adam(self.average(grads))
        return direction + self.weight_decay * self.x


def step_all(parameters, grads_by_rank, rate, clip_norm=None):
    """A whole model's step, clipped by the norm of the sketches, or at 4 bits of the mean. A
    compressed optimizer shrinks the gradients to four times the clip's norm before it encodes."""
    by_parameter = list(zip(parameters, zip(*grads_by_rank, strict=True), strict=True))
    norm = (
        np.linalg.norm([one.shown_norm(grads) for one, grads in by_parameter]) if clip_norm else 0
    )
    factor = clip_norm / max(norm, clip_norm) if clip_norm else 1.0
    for one, grads in by_parameter:
        early = min(4 * factor, 1.0) if one.shrinks else 1.0
        one.step_ranks([g if g is None else g * early for g in grads], rate, factor / early)
        one.careful = max(one.careful - 1, 0)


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
