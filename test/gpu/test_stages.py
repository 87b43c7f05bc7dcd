"""The stages of the exchange, with the ranks of a job taking turns on one device."""

import numpy as np
import pytest
from devices import Emulated
from test_updates import TYPES, Model

import reference
from benchmarks.gpu.structs import CODECS, DOWN, PACKET_BYTES, UP
from reference import assert_close, randoms

SHAPES = [(3,), (0,), (31, 17), (2, 256), (3, 300), (100, 3), (0,)]
BETAS = {"beta1": 0.8, "beta2": 0.9, "epsilon": 0.3}
SEED = 2**40 + 1


def blocks_of(shape):
    return -(-int(np.prod(shape)) // 256)


class Job:
    def __init__(self, device, codec, adamw, world, types=TYPES[0], shapes=SHAPES):
        self.model = Model(device, types, shapes)
        self.device, self.codec, self.adamw, self.world = device, codec, adamw, world
        slots = np.cumsum([1, *map(blocks_of, shapes)])
        self.spans, offset = [], -(-slots[-1] // world) * PACKET_BYTES[codec]
        for shape, slot in zip(shapes, slots, strict=False):
            width = shape[1] if adamw and len(shape) == 2 and shape[1] % 256 else 0
            self.spans.append(
                {
                    "numel": np.prod(shape),
                    "first_slot": slot,
                    "step": device.zeros(1, "int64"),
                    "row_numel": width,
                    "mask_offset": offset,
                }
            )
            offset += 33 * blocks_of(shape) * bool(width)
        self.columns = -(-offset // PACKET_BYTES[codec])
        self.up = [[device.zeros(shape) for shape in shapes] for _ in range(world)]
        names = ("residual", "moment1", "moment2") if adamw else ("residual",)
        self.owned = [
            [
                {name: device.zeros(-(-blocks_of(s) // world) * 256) for name in names}
                for s in shapes
            ]
            for _ in range(world)
        ]
        self.velocity = [device.zeros(shape, self.model.math) for shape in shapes]

    def packets(self, rows, content=None, codec=None):
        codec = codec or self.codec
        content = (
            np.zeros((rows, self.columns, PACKET_BYTES[codec])) if content is None else content
        )
        data = self.device.put(content, "uint8", skew=0)
        return {"data": data, "rows": rows, "columns": self.columns, "codec": CODECS.index(codec)}

    def tensors(self, states):
        return [
            {"span": span}
            | state
            | ({"residual": None} if self.codec == "dense" and "residual" in state else {})
            for span, state in zip(self.spans, states, strict=True)
        ]

    def encode(self, grads, rank, op="encode", codec=None):
        packets = self.packets(self.world, codec=codec)
        states = [
            {"grad": self.device.put(g, self.model.grad_dtype), "residual": None if codec else up}
            for g, up in zip(grads, self.up[rank], strict=True)
        ]
        self.device.run(op, self.tensors(states), packets=packets, seed=SEED)
        return self.device.get(packets["data"])

    def reduce(self, received, rank):
        packets = self.packets(1)
        self.device.run(
            "moments" if self.adamw else "reduce",
            self.tensors(self.owned[rank]),
            received=self.packets(self.world, received),
            packets=packets,
            sources=self.world,
            first_row=rank,
            world_size=self.world,
            seed=SEED,
            **(BETAS if self.adamw else {}),
        )
        return self.device.get(packets["data"])[0]

    def apply(self, gathered, leg, op="descent", rate=0.1, weight_decay=0.1):
        weights, double = (
            [{"weights": t["weights"]} for t in self.model.tensors],
            self.model.math == "float64",
        )
        apply = {
            "packets": self.packets(self.world, gathered),
            "learning_rate": self.device.put([rate], self.model.math),
            "lr_scale": 1,
            "seed": SEED,
            "leg": leg,
        }
        if self.adamw:
            return self.device.run(
                op, self.tensors(weights), double, apply=apply, weight_decay=weight_decay
            )
        states = [w | {"velocity": v} for w, v in zip(weights, self.velocity, strict=True)]
        rule = {"mu": 0.9, "weight_decay": weight_decay, "rescale_grad": 0.5, "use_nesterov": True}
        return self.device.run("momentum", self.tensors(states), double, apply=apply, rule=rule)

    def grads(self, step, rank):
        """Scaled apart, so that no mean rotates to an exact 0. Half of the rows are silent."""
        rng = np.random.default_rng((step, rank))
        grads = randoms((step, rank, 1), self.model.shapes)
        grads = [g * (rng.random((len(g), 1)) < 0.5) if g.ndim == 2 else g for g in grads]
        return [reference.rounded(g / 7**rank, self.model.grad_dtype) for g in grads]

    def train_and_check(self, steps):
        options = BETAS if self.adamw else {"use_nesterov": True, "rescale_grad": 0.5}
        rule = reference.CompressedAdamW if self.adamw else reference.CompressedMomentum
        expected = [
            rule(x, self.codec, weight_decay=0.1, seed=SEED, **options) for x in self.model.start
        ]
        for step in range(steps):
            grads = [self.grads(step, rank) for rank in range(self.world)]
            sent = np.array([self.encode(own, rank) for rank, own in enumerate(grads)])
            if self.world == 1 and not self.adamw:
                self.apply(sent[0], UP)
            else:
                self.apply([self.reduce(sent[:, rank], rank) for rank in range(self.world)], DOWN)
            for one, *its_grads in zip(expected, *grads, strict=True):
                one.step_ranks(its_grads, 0.1)
        self.model.check(expected, 1e-6 if self.model.math == "float64" else 0)


@pytest.mark.parametrize("adamw", [False, True])
@pytest.mark.parametrize(
    ("codec", "world"), [("binary", 1), ("binary", 3), ("ternary", 2), ("dense", 3)]
)
def test_a_job_follows_the_reference(device, codec, world, adamw):
    Job(device, codec, adamw, world).train_and_check(3)


@pytest.mark.parametrize("adamw", [False, True])
@pytest.mark.parametrize("types", TYPES[1:], ids=str)
def test_every_type_and_alignment(device, types, adamw):
    Job(device, "binary", adamw, 1, types, [(2, 256), (3, 100), (0,)]).train_and_check(2)


def test_a_nodes_dense_packets_become_its_compressed_ones(device):
    job, alone = Job(device, "ternary", True, 2), Job(device, "ternary", True, 2)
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


@pytest.mark.parametrize("codec", ["binary", "ternary"])
@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_a_packet_from_either_device_decodes_to_the_same_bits_on_both(device, codec, magnitude):
    shapes, sides = (
        [(700,), (300, 1), (40, 24), (2, 700)],
        {"": device, "host_": Emulated(device.launchers)},
    )

    def job_on(side):
        job = Job(sides[side], codec, True, 2, shapes=shapes)
        for tensor, shape in zip(job.model.tensors, shapes, strict=True):
            tensor["weights"] = sides[side].weights(np.zeros(shape), "float32")
        return job

    packets = {}
    for sender in sides:
        job = job_on(sender)
        packets[sender] = job.encode([g * magnitude for g in job.grads(0, 0)], 0, f"{sender}encode")
        decoded = []
        for receiver, side in sides.items():
            job = job_on(receiver)
            job.apply(packets[sender], UP, f"{receiver}descent", rate=1, weight_decay=0)
            decoded.append(
                np.concatenate([side.get(t["weights"]["param"]) for t in job.model.tensors], None)
            )
        assert decoded[0].tobytes() == decoded[1].tobytes()
        assert 0.3 < np.std(decoded[0].astype(float) / magnitude) < 1.5
    # The sums behind a scale run in another order, so its last bit may differ.
    assert np.sum(packets[""] != packets["host_"]) <= 1


def test_a_vanishing_block_has_scale_zero_and_leaves_no_denormals(device):
    job = Job(device, "binary", False, 1, shapes=[(300,)])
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


def test_steps_are_counted(device):
    counters = device.zeros(3, "int64")
    for skip in (False, True, False, True, True):
        device.run(
            "count", [], counters=counters, skip_update=device.put([skip], "bool"), warn_every=2
        )
    assert_close([device.get(counters)], [[2, 3, 2]], 0)
