"""A vocabulary matrix's sums by token, and the updates that take its rho."""

import numpy as np
import pytest
from test_stages import BETAS, CLIP_FACTOR, SEED, Job

import reference
from benchmarks.gpu.structs import UP
from reference import assert_close, randoms

# Tokens in rows and in columns, which straddle blocks.
SHAPES = [(270, 257), (11, 601)]


def spread(values, shape):
    return np.broadcast_to(values[:, None] if shape[0] >= shape[1] else values, shape)


def by_token(x):
    return x.sum(axis=int(x.shape[0] >= x.shape[1]))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_measuring_and_decoding_give_each_tokens_rho(device, shape):
    job, tokens = Job(device, "binary", "adamw", 1, shapes=[shape]), max(shape)
    grad, loudness = randoms(0, [shape, (tokens,)], "float32")
    grad = reference.rounded(grad * spread(np.exp(loudness), shape), "float32")
    own = {"grad": device.put(grad), "workspace": device.zeros(grad.size)}
    own["token_codes"] = device.zeros(tokens, "uint8")
    device.run("measure", job.tensors([own]), world_size=1, seed=SEED)
    mean = {"grad": device.zeros(shape), "token_squares": device.zeros(tokens)}
    arrival = job.arrival(job.encode([grad], 0), UP)
    device.run("decode", job.tensors([mean]), arrival=arrival, world_size=1)
    decoded = by_token(device.get(mean["grad"]).astype(float) ** 2)
    np.testing.assert_allclose(device.get(mean["token_squares"]), decoded, 1e-5)

    norm = np.linalg.norm(grad)
    given = {"codes": own["token_codes"], "values": mean["token_squares"], "tokens": tokens}
    device.run("token_rho", [given | {"true_norm": device.put([norm])}])
    squares = reference.nearest_unit(by_token(grad**2) / min(shape)) ** 2
    rho = (norm**2 * squares / squares.sum() / decoded).clip(1 / 20, 1)
    np.testing.assert_allclose(device.get(mean["token_squares"]) ** 2, rho, 1e-5)


@pytest.mark.parametrize("rule", ["adamw", "sharded"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_v_takes_each_tokens_rho(device, shape, rule):
    job = Job(device, "binary", rule, 1, shapes=[shape])
    roots = np.random.default_rng(0).uniform(0.3, 1, max(shape))
    job.corrections[0]["token_roots"] = device.put(roots)
    sent = job.encode(job.grads(0, 0), 0)
    job.apply(job.arrival(sent, UP)) if rule == "adamw" else job.reduce(sent, 0)
    v = device.get((job.whole if rule == "adamw" else job.owned[0])[0]["moment2"])
    _, (mean,) = job.decode(job.arrival(sent, UP), "float32") if rule == "sharded" else (0, [0])
    if rule == "adamw":
        mean = device.get(job.whole[0]["moment1"]) / (1 - BETAS["beta1"]) / CLIP_FACTOR
    wanted = (1 - BETAS["beta2"]) * (CLIP_FACTOR * mean * spread(roots, shape)) ** 2
    assert_close([v.ravel()[: mean.size]], [wanted.ravel()], 1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rescale_by_tokens(device, shape):
    x, v, roots = randoms(0, [shape, shape, (max(shape),)])
    tensor = {"x": device.put(x), "moment2": device.put(v), "numel": x.size, "columns": shape[1]}
    device.run("rescale", [tensor | {"factor": device.put([1]), "root": device.put(roots)}], gain=1)
    noise = reference.noise_in_square(x, spread(roots, shape))
    assert_close([device.get(tensor["moment2"])], [v - noise], 1e-5)
