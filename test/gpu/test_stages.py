"""The stages of the exchange, with the ranks of a job taking turns on one device."""

import numpy as np
import pytest
from devices import Emulated
from test_marks import marks_of
from test_updates import TYPES, Model

import reference
from benchmarks.gpu.structs import CODECS, DOWN, PACKET_BYTES, UP
from reference import assert_close, randoms

SHAPES = [(3,), (0,), (31, 17), (2, 256), (3, 300), (100, 3), (0,)]
BETAS = {"beta1": 0.8, "beta2": 0.9, "epsilon": 0.3}
SEED = 2**40 + 1
CLIP_FACTOR = 0.75


def blocks_of(shape):
    return -(-int(np.prod(shape)) // 256)


class Job:
    """`rule` is "momentum", "adamw" or "sharded"."""

    def __init__(self, device, codec, rule, world, types=TYPES[0], shapes=SHAPES):
        self.model, self.shapes = Model(device, types, shapes), shapes
        self.device, self.codec, self.rule, self.world = device, codec, rule, world
        self.slots = np.cumsum([1, *map(blocks_of, shapes)])
        self.spans, self.length = [], -(-self.slots[-1] // world)
        for shape, slot in zip(shapes, self.slots, strict=False):
            span = {"numel": np.prod(shape), "first_slot": slot, "step": device.zeros(1, "int64")}
            if len(shape) == 2 and rule != "momentum" and codec != "dense":
                span |= {"columns": shape[1], "codes": device.put([128] * sum(shape), "uint8")}
            self.spans.append(span)
        self.up = [[device.zeros(shape) for shape in shapes] for _ in range(world)]
        sizes = [-(-blocks_of(shape) // world) * 256 for shape in shapes]
        self.owned = [
            [{name: device.zeros(n) for name in ("residual", "moment1", "moment2")} for n in sizes]
            for _ in range(world)
        ]
        math = self.model.math
        self.whole = [
            {name: device.zeros(shape, math) for name in ("moment1", "moment2")}
            | {f"{beta}_pow": device.put([BETAS[beta]], math) for beta in ("beta1", "beta2")}
            for shape in shapes
        ]
        self.corrections = [{"clip_factor": device.put([CLIP_FACTOR])} for _ in shapes]

    def packets(self, shards, content=None, codec=None):
        codec = codec or self.codec
        shape = shards, self.length, PACKET_BYTES[codec]
        content = np.zeros(shape) if content is None else np.reshape(content, shape)
        data = self.device.put(content, "uint8", skew=0)
        return {"data": data, "shards": shards, "length": self.length, "codec": CODECS[codec]}

    def tensors(self, states):
        dense = {"residual": None} if self.codec == "dense" else {}
        return [
            {"span": span} | state | (dense if "residual" in state else {})
            for span, state in zip(self.spans, states, strict=True)
        ]

    def grads(self, step, rank):
        """Scaled apart, so that no mean rotates to an exact 0. Half of short rows are silent."""
        rng = np.random.default_rng((step, rank))
        grads = randoms((step, rank, 1), self.shapes)
        short = [g.ndim == 2 and g.shape[1] < 256 for g in grads]
        grads = [
            g * (rng.random((len(g), 1)) < 0.5) if s else g
            for g, s in zip(grads, short, strict=True)
        ]
        return [reference.rounded(g / 7**rank, self.model.grad_dtype) for g in grads]

    def measure(self, grads, rank, sums=64):
        """Each tensor's sketch and codes, as 16-bit words."""
        device, states = self.device, []
        for grad, up, owned in zip(grads, self.up[rank], self.owned[rank], strict=True):
            states.append(
                {
                    "grad": device.put(grad, self.model.grad_dtype),
                    "up_residual": up,
                    "down_residual": owned["residual"] if self.rule == "adamw" else None,
                    "sketch": device.put(np.zeros(64), "uint16"),
                    "folds": [64, 32, 16].index(sums),
                    "workspace": device.zeros(grad.size + 64),
                }
            )
        device.run(
            "measure", self.tensors(states), own_shard=rank, world_size=self.world, seed=SEED
        )
        codes = [device.get(span["codes"]) if "codes" in span else [] for span in self.spans]
        return [
            np.append(
                device.get(state["sketch"]), np.uint8([*own, *[0] * (len(own) % 2)]).view("u2")
            )
            for state, own in zip(states, codes, strict=True)
        ]

    def share_side_info(self, grads):
        device = self.device
        by_tensor = zip(*(self.measure(own, rank) for rank, own in enumerate(grads)), strict=True)
        for span, corrections, words in zip(self.spans, self.corrections, by_tensor, strict=True):
            size = len(words[0])
            both = {
                "received": device.put(words, "uint16"),
                "combined": device.zeros(size, "uint16"),
            }
            device.run("combine", [both | {"words": size}], sources=self.world, sketch_words=64)
            corrections["true_norm"] = device.zeros(1)
            sketch = {"sketch": both["combined"], "norm": corrections["true_norm"], "sums": 64}
            device.run("sketch_norm", [sketch], ranks=self.world)
            if "codes" in span:
                codes = device.get(both["combined"])[64:].view("u1")
                span["codes"] = device.put(codes[: len(device.get(span["codes"]))], "uint8")

    def encode(self, grads, rank, op="encode", codec=None):
        packets = self.packets(self.world, codec=codec)
        states = [
            {"grad": self.device.put(g, self.model.grad_dtype), "residual": None if codec else up}
            for g, up in zip(grads, self.up[rank], strict=True)
        ]
        self.device.run(op, self.tensors(states), packets=packets, seed=SEED)
        return self.device.get(packets["data"])

    def arrival(self, content, leg, sources=1):
        packets = self.packets(int(np.prod(np.shape(content)[:-2])), content)
        return {"packets": packets, "sources": sources, "seed": SEED, "leg": leg}

    def decode(self, arrival, dtype=None, first_shard=0, op="decode", marks=None):
        """The norms, and with a type the gradients."""
        device = self.device
        states = [
            {
                "norm": device.zeros(1),
                "squares": device.zeros(-(-blocks_of(shape) // 32), "float64"),
            }
            | ({"grad": device.zeros(shape, dtype)} if dtype else {})
            for shape in self.shapes
        ]
        for state, own in zip(states, marks or (), strict=False):
            state["marks"] = device.put(own, "int32", 0)
        options = {"arrival": arrival, "first_shard": first_shard, "world_size": self.world}
        device.run(op, self.tensors(states), **options)
        return [
            [device.get(one[key]) for one in states] for key in ("norm", "grad") if key in states[0]
        ]

    def set_decoded_norms(self, norms):
        for corrections, norm in zip(self.corrections, norms, strict=True):
            corrections["decoded_norm"] = self.device.put(norm * (self.codec != "dense"))

    def reduce(self, received, rank):
        packets, states = self.packets(1), self.owned[rank]
        if self.rule == "sharded":
            states = [s | {"corrections": c} for s, c in zip(states, self.corrections, strict=True)]
        self.device.run(
            "moments" if self.rule == "sharded" else "reduce",
            self.tensors(
                s if self.rule == "sharded" else {"residual": s["residual"]} for s in states
            ),
            received=self.packets(self.world, received),
            packets=packets,
            sources=self.world,
            first_shard=rank,
            world_size=self.world,
            seed=SEED,
            **(BETAS if self.rule == "sharded" else {}),
        )
        return self.device.get(packets["data"])[0]

    def apply(self, arrival):
        rate = {"learning_rate": self.device.put([0.1], self.model.math), "lr_scale": 1}
        arrival["is_direction"] = self.rule == "sharded"
        states = [{"weights": t["weights"]} for t in self.model.tensors]
        op, options = "descent", {"weight_decay": 0.1}
        for state, whole, corrections in zip(states, self.whole, self.corrections, strict=True):
            if self.rule == "adamw":
                op, options = "adamw", options | BETAS
                state |= whole | {"corrections": corrections}
            elif self.rule == "momentum":
                rule = {"mu": 0.9, "weight_decay": 0.1, "rescale_grad": 0.5, "use_nesterov": True}
                op, options = "momentum", {"rule": rule}
                state |= {"velocity": whole["moment1"], "clip_factor": corrections["clip_factor"]}
        double = self.model.math == "float64"
        self.device.run(
            op, self.tensors(states), double, apply=rate | {"arrival": arrival}, **options
        )

    def step(self, grads):
        ranks = range(self.world)
        if self.rule != "momentum":
            self.share_side_info(grads)
        sent = np.array([self.encode(own, rank) for rank, own in enumerate(grads)])
        if self.rule == "sharded":
            arrivals = [self.arrival(sent[:, rank], UP, self.world) for rank in ranks]
            norms = [self.decode(arrivals[rank], first_shard=rank)[0] for rank in ranks]
            self.set_decoded_norms(np.linalg.norm(norms, axis=0))
        if self.rule == "sharded" or self.world > 2:
            arrival = self.arrival([self.reduce(sent[:, rank], rank) for rank in ranks], DOWN)
        else:
            arrival = self.arrival(sent, UP, self.world)
        if self.rule == "adamw":
            self.set_decoded_norms(*self.decode(arrival))
        self.apply(arrival)

    def train_and_check(self, steps):
        rule, options = reference.CompressedAdamW, BETAS | {"shard_moments": self.rule == "sharded"}
        if self.rule == "momentum":
            rule, options = (
                reference.CompressedMomentum,
                {"use_nesterov": True, "rescale_grad": 0.5},
            )
        expected = [
            rule(x, self.codec, weight_decay=0.1, seed=SEED, first_shard=slot, **options)
            for x, slot in zip(self.model.start, self.slots, strict=False)
        ]
        for one, corrections in zip(expected, self.corrections, strict=True):
            one.uncorrected = corrections["uncorrected_steps"] = 1
        for step in range(steps):
            self.step(grads := [self.grads(step, rank) for rank in range(self.world)])
            for one, *its_grads in zip(expected, *grads, strict=True):
                one.step_ranks(its_grads, 0.1, CLIP_FACTOR)
        self.model.check(expected, 1e-6 if self.model.math == "float64" else 0)


RULES = ["momentum", "adamw", "sharded"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("codec", "world"), [("binary", 3), ("ternary", 2), ("dense", 3)])
def test_a_job_follows_the_reference(device, codec, world, rule):
    Job(device, codec, rule, world, shapes=[(3,), (0,), (31, 17), (3, 330)]).train_and_check(2)


def test_four_bits(device):
    Job(device, "4-bit", "momentum", 3).train_and_check(2)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("types", TYPES[1:], ids=str)
def test_every_type_and_alignment(device, types, rule):
    Job(device, "binary", rule, 1, types, [(2, 256), (3, 100), (0,)]).train_and_check(2)


# Several pieces and chunks, of rows that fill blocks, straddle them, or share them.
MATRICES = [(70, 256), (66, 516), (65, 301), (130, 129), (200, 100), (2100, 8), (5500, 3), (900, 1)]


@pytest.mark.parametrize("shape", MATRICES, ids=str)
def test_units_and_sketches(device, shape):
    job = Job(device, "binary", "adamw", 3, shapes=[shape])
    grad, up, down, rows, columns = randoms(0, [shape] * 3 + [(shape[0], 1), shape[1:]], "float32")
    grad = reference.rounded(grad * np.exp(2 * rows + columns), "float32")
    for x in (grad, up, down):
        x[::5] = 0
    # The tensor starts at slot 1, so rank 2 owns blocks 1, 4, 7 and so on.
    blocks, held = reference.blocks(down), np.zeros(-(-blocks_of(shape) // 3) * 256)
    held[: blocks[1::3].size] = blocks[1::3].ravel()
    job.up[2][0], job.owned[2][0]["residual"] = device.put(up), device.put(held)
    (words,) = job.measure([grad], 2, reference.sums_for(grad))

    sums = (words[: reference.sums_for(grad)].astype(np.uint32) << 16).view(np.float32)
    assert_close([sums], [reference.sketch(grad, SEED, 0, len(sums))], 2**-7)
    codes = words[64:].view("u1").astype(np.uint32)[: sum(shape)]
    units = np.where(codes, ((codes << 22) + (63 << 23)).view(np.float32), 0)
    is_held = np.arange(grad.size).reshape(shape) // 256 % 3 == 1
    squares = (grad + up) ** 2 + 3 * is_held * down**2
    assert_close([units], [reference.row_and_column_units(squares)], 0)


@pytest.mark.parametrize("rule", ["adamw", "momentum"])
def test_a_nodes_dense_packets_become_its_compressed_ones(device, rule):
    job, alone = Job(device, "ternary", rule, 2), Job(device, "ternary", rule, 2)
    grads = [[np.round(g * 64) for g in job.grads(0, rank)] for rank in range(2)]
    received = np.concatenate([job.encode(own, 0, codec="dense") for own in grads])
    packets = job.packets(2)
    states = [{"residual": device.zeros(2 * -(-blocks_of(s) // 2) * 256)} for s in SHAPES]
    device.run(
        "reduce",
        job.tensors(states),
        received=job.packets(4, received, "dense"),
        packets=packets,
        sources=2,
        world_size=2,
        seed=SEED,
    )
    expected = alone.encode([(a + b) / 2 for a, b in zip(*grads, strict=True)], 0)
    np.testing.assert_array_equal(device.get(packets["data"]), expected)


@pytest.mark.parametrize(
    ("codec", "rule", "magnitude"),
    [
        ("binary", "momentum", 1e-30),
        ("ternary", "momentum", 1e30),
        ("binary", "adamw", 1.0),
        ("4-bit", "adamw", 1e-6),
        ("4-bit", "momentum", 1e30),
    ],
)
def test_a_packet_from_either_device_decodes_to_the_same_bits_on_both(
    device, codec, rule, magnitude
):
    shapes = [(700,), (300, 1), (40, 24), (2, 700)]
    sides = {"": device, "host_": Emulated(device.launchers)}
    packets = {}
    for sender in sides:
        job = Job(sides[sender], codec, rule, 2, shapes=shapes)
        packets[sender] = job.encode([g * magnitude for g in job.grads(0, 0)], 0, f"{sender}encode")
        decoded = []
        for receiver, side in sides.items():
            job = Job(side, codec, rule, 2, shapes=shapes)
            _, grads = job.decode(
                job.arrival(packets[sender], UP), "float32", op=f"{receiver}decode"
            )
            decoded.append(np.concatenate(grads, None))
        assert decoded[0].tobytes() == decoded[1].tobytes()
        assert 0.3 < np.std(decoded[0].astype(float) / magnitude) < 1.5
    # The sums behind a scale run in another order, so its last bit may differ.
    assert np.sum(packets[""] != packets["host_"]) <= 1


@pytest.mark.parametrize("shape", [(35, 516), (6000, 3), (2200, 8)], ids=str)
def test_decoding_several_chunks_gives_the_cpus_bits_and_their_norm(device, shape):
    results, sent = [], None
    for op, side in (("host_decode", Emulated(device.launchers)), ("decode", device)):
        job = Job(side, "4-bit", "adamw", 3, shapes=[shape])
        codes = np.random.default_rng(0).integers(120, 136, sum(shape))
        job.spans[0]["codes"] = side.put(codes * (np.arange(sum(shape)) % 7 != 2), "uint8")
        sent = job.encode(job.grads(0, 0), 0, "host_encode") if sent is None else sent
        (norm,), (grad,) = job.decode(job.arrival(sent, UP), "float32", op=op)
        results.append(grad)
    assert results[0].tobytes() == results[1].tobytes()
    assert norm.item() == pytest.approx(np.linalg.norm(grad.astype(float)), 1e-6)
    assert norm.item() > 10


def test_decoding_keeps_only_the_marked_elements_also_in_the_norm(device):
    job, is_marked = Job(device, "binary", "momentum", 1, shapes=[(9000,)]), np.arange(9000) % 7 > 2
    arrival = job.arrival(job.encode(job.grads(0, 0), 0), UP)
    _, (plain,) = job.decode(arrival, "float32")
    # Decoding has counted the step.
    job.spans[0]["step"] = device.zeros(1, "int64")
    (norm,), (grad,) = job.decode(arrival, "float32", marks=[marks_of(is_marked)])
    np.testing.assert_array_equal(grad, plain * is_marked)
    assert norm.item() == pytest.approx(np.linalg.norm(grad), 1e-5)
    assert norm.item() > 10


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("world", "sources"), [(3, 1), (2, 2)])
@pytest.mark.parametrize(
    ("codec", "rule"), [("binary", "momentum"), ("binary", "adamw"), ("ternary", "adamw")]
)
def test_decoding_whole_aligned_blocks_gives_the_cpus_bits(
    device, monkeypatch, codec, rule, world, sources, dtype
):
    """A warp takes a shorter path through such blocks."""
    monkeypatch.setattr(device, "skew", 0)
    shapes, results, sent = [(9, 512), (290, 16)], [], None
    for op, side in (("host_decode", Emulated(device.launchers)), ("decode", device)):
        job = Job(side, codec, rule, world, shapes=shapes)
        for span, shape in zip(job.spans, shapes, strict=True):
            if "codes" in span:
                span["codes"] = side.put(120 + np.arange(sum(shape)) % 13, "uint8")
        if sent is None:
            sent = [job.encode(job.grads(0, rank), rank, "host_encode") for rank in range(sources)]
        arrival = job.arrival(np.stack(sent, 1), UP, sources)
        results.append(np.concatenate(job.decode(arrival, dtype, op=op)[1], axis=None))
    assert results[0].tobytes() == results[1].tobytes()
    assert np.std(results[0]) > 0.1


@pytest.mark.parametrize("op", ["encode", "host_encode"])
@pytest.mark.parametrize(
    ("codec", "rule"), [("binary", "momentum"), ("ternary", "adamw"), ("4-bit", "adamw")]
)
def test_an_encode_in_two_halves_gives_the_same_bits(device, op, codec, rule):
    device = Emulated(device.launchers) if op == "host_encode" else device
    results = []
    for halves in ([{}], [{"omits_residual": True}, {"omits_packets": True}]):
        job = Job(device, codec, rule, 2)
        for span in job.spans:
            if "codes" in span:
                span["codes"] = device.put(125 + np.arange(span["codes"].owner[3][0]) % 7, "uint8")
        before, packets = randoms(1, SHAPES, "float32"), job.packets(2)
        before[4][0], grads = 0, job.grads(0, 0)
        grads[4][0] = 1e-40
        states = [
            {"grad": device.put(g), "residual": device.put(x)}
            for g, x in zip(grads, before, strict=True)
        ]
        for half in halves:
            assert_close([device.get(state["residual"]) for state in states], before, 0)
            device.run(op, job.tensors(states), packets=packets, seed=SEED, **half)
        written = [packets["data"], *(state["residual"] for state in states)]
        results.append([device.get(one).tobytes() for one in written])
    assert results[0] == results[1]


@pytest.mark.parametrize("side", ["", "host_"])
def test_a_residual_may_be_bfloat16_or_absent(device, side):
    device = Emulated(device.launchers) if side else device
    before, found = randoms(1, SHAPES, "bfloat16"), {}
    for dtype, start in (("float32", 1), ("bfloat16", 1), ("float32", 0), (None, 0)):
        job = Job(device, "binary", "adamw", 2)
        states = [
            {"grad": device.put(g), "residual": dtype and device.put(start * x, dtype)}
            for g, x in zip(job.grads(0, 0), before, strict=True)
        ]
        packets = job.packets(2)
        device.run(f"{side}encode", job.tensors(states), packets=packets, omits_residual=not dtype)
        kept = [
            reference.rounded(device.get(one["residual"]), "bfloat16") for one in states if dtype
        ]
        found[dtype, start] = [device.get(packets["data"]), *kept]
    assert_close(found["bfloat16", 1], found["float32", 1], 0)
    assert_close(found[None, 0], found["float32", 0][:1], 0)


def test_a_bfloat16_residual_is_measured_like_a_float32_one(device):
    (grad, residual), found = randoms(0, [(9, 300)] * 2, "bfloat16"), []
    for up in (device.put(9 * grad), device.put(residual), device.put(residual, "bfloat16")):
        codes = device.zeros(309, "uint8")
        span = {"numel": 2700, "step": device.zeros(1, "int64"), "codes": codes, "columns": 300}
        tensor = {"span": span, "grad": device.put(grad), "workspace": device.zeros(400)}
        device.run("measure", [tensor | {"up_residual": up}], world_size=1)
        found.append(device.get(codes).tolist())
    assert found[0] != found[1] == found[2]


@pytest.mark.parametrize("side", ["", "host_"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_decode_may_keep_part_of_what_was_there(device, side, dtype):
    device = Emulated(device.launchers) if side else device
    job = Job(device, "binary", "momentum", 1, shapes=[(700,)])
    arrival = job.arrival(job.encode(randoms(0, [(700,)]), 0), UP)
    (old,), found = randoms(1, [(700,)], dtype), []
    for grad, keep in ((device.zeros(700), 0), (device.put(old, dtype), 0.25)):
        span = job.spans[0] | {"step": device.zeros(1, "int64")}
        device.run(
            f"{side}decode",
            [{"span": span, "grad": grad}],
            arrival=arrival,
            world_size=1,
            keep=keep,
        )
        found.append(device.get(grad))
    assert_close(found[1:], [reference.rounded(found[0] + np.float32(old / 4), dtype)], 0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_difference(device, dtype):
    (x, y), out = randoms(0, [(1300,)] * 2, dtype), device.zeros(1300, "bfloat16")
    tensor = {"x": device.put(x, dtype), "y": device.put(y, dtype), "out": out, "numel": 1300}
    device.run("difference", [tensor])
    assert_close([device.get(out)], [reference.rounded(np.float32(x - y), "bfloat16")], 0)


def test_a_difference_of_float64_keeps_its_precision(device):
    x, y = randoms(0, [(1300,)] * 2)
    y, out = reference.rounded(1e-10 * y, "bfloat16"), device.zeros(1300, "float64")
    tensor = {"x": device.put(x, "float64"), "y": device.put(y, "bfloat16"), "numel": 1300}
    device.run("difference", [tensor | {"out": out}])
    assert_close([device.get(out)], [x - y], 0)


def test_a_decoded_float16_gradient_stays_finite(device):
    job = Job(device, "binary", "momentum", 1, shapes=[(300,)])
    sent = job.encode([6e4 * np.sign(*randoms(0, [(300,)]))], 0)
    _, (grad,) = job.decode(job.arrival(sent, UP), "float16")
    assert np.abs(grad).max() == 65504


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(("root", "decay"), [(0.5, 0), (0.01, 0.7), (3, 0.7)])
def test_rescale(device, dtype, root, decay):
    x, v, w = randoms(0, [(600,)] * 3, dtype)
    tensor = {"x": device.put(x, dtype), "moment2": device.put(v), "numel": 600}
    tables = {"factor": device.put([3]), "root": device.put([root])}
    tensor["param"] = device.put(w, dtype) if decay else None
    device.run("rescale", [tensor | tables], gain=0.25, weight_decay=decay)
    x = reference.rounded(3 * x, dtype)
    expected = x, v - reference.noise_in_square(x, root, decay * w) / 4
    assert_close([device.get(tensor["x"]), device.get(tensor["moment2"])], expected, 1e-6)


def test_a_vanishing_block_has_scale_zero_and_leaves_no_denormals(device):
    job = Job(device, "binary", "momentum", 1, shapes=[(300,)])
    assert not reference.unpack(job.encode([np.full(300, 1e-40)], 0)[0])[1].any()
    assert not device.get(job.up[0][0]).any()


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 2000.0, 1000.0])
def test_the_check_finds_one_bad_value_anywhere(device, dtype, bad):
    for index in (0, 1023, 2304):
        grads, found = randoms(0, [(5,), (2305,), (0,)]), device.zeros(1, "bool")
        grads[1][index] = bad
        tensors = [{"grad": device.put(g, dtype), "numel": g.size} for g in grads]
        device.run("check", tensors, limit=1000, found=found)
        assert device.get(found).item() == (bad != 1000)
        found, step = device.zeros(1, "bool"), device.zeros(1, "int64")
        rooms = {"sketch": device.zeros(64, "uint16"), "workspace": device.zeros(64)}
        measured = [{"span": {"numel": 2305, "step": step}, "grad": tensors[1]["grad"]} | rooms]
        device.run("measure", measured, world_size=1, limit=1000, found=found)
        assert device.get(found).item() == (bad != 1000)


def test_steps_are_counted(device):
    counters = device.zeros(3, "int64")
    for skip in (False, True, False, True, True):
        device.run(
            "count", [], counters=counters, skip_update=device.put([skip], "bool"), warn_every=2
        )
    assert_close([device.get(counters)], [[2, 3, 2]], 0)
