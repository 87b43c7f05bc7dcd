"""The files that earlier releases wrote: see test/format*/write.py."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from jobs import assert_replicas

from flows import assign, in_mode, snapshot
from format1 import write
from format2 import write as write2
from format3 import write as write3
from paddle_ext.optimizer import binary_adamw

FOLDER, FOLDER2, FOLDER3 = (Path(module.__file__).parent for module in (write, write2, write3))
KINDS = [("BinarySGD", {}), ("BinaryAdamW", {}), ("BinaryAdamW", {"shard_moments": True})]


def by_parameter(state):
    """{a state's name: its arrays in the order of the parameters}."""
    found = {}
    # The parameters' numbers may have one digit or two.
    for key, array in sorted(snapshot(state).items(), key=lambda item: (len(item[0]), item[0])):
        if parts := re.fullmatch(r"create_parameter_\d+\.w_0_(.*)_0", key):
            found.setdefault(parts[1], []).append(array)
    return found


def resume(name, options, saved_size, file, stem=None):
    stem = stem or FOLDER / f"checkpoints/{name}-{saved_size}"
    with in_mode("dynamic"):
        params, optimizer = write.build(name, **options)
        for param, x in zip(params, np.load(f"{stem}.npz").values(), strict=False):
            assign(param, x)
        try:
            optimizer.set_state_dict(paddle.load(f"{stem}-{file.format(dist.get_rank())}.pdopt"))
        except ValueError as error:
            return str(error)
        whole = by_parameter(optimizer.consolidated_state_dict())
        return whole, write.train(params, optimizer, range(3, 6))


def resume_with_rho(*arguments):
    """Format 2's release corrected Adam's v from the first step on, and today's from the sixth."""
    with mock.patch.object(binary_adamw, "UNCORRECTED_STEPS", 0):
        return resume(*arguments)


def assert_opens_whole(results, name, options, saved_size, stem=None):
    stem = stem or FOLDER / f"checkpoints/{name}-{saved_size}"
    expected = by_parameter(paddle.load(f"{stem}-consolidated.pdopt", return_numpy=True))
    if "down_residual" in expected and not options.get("shard_moments"):
        # What the owners still owed of Adam's direction becomes the gradient that moves as far.
        owed = zip(expected.pop("down_residual"), expected["moment2"][1:], strict=True)
        for up, (direction, v) in zip(expected["up_residual"], owed, strict=True):
            up += direction * (np.sqrt(v / (1 - 0.999**3)) + 1e-8)
    for whole, _ in results:
        assert whole.keys() == expected.keys()
        for key, arrays in expected.items():
            for found, wanted in zip(whole[key], arrays, strict=True):
                np.testing.assert_allclose(found, wanted, 1e-5, 1e-6, err_msg=key)
    assert_replicas([values for _, values in results], results[0][1], 0)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_each_ranks_checkpoint_opens_whole(ranks, name, options, size):
    results = ranks(size).run(resume, name, options, size, "rank{}")
    assert_opens_whole(results, name, options, size)
    if name == "BinarySGD" and size % 2:
        # Its rule is the same, except between two nodes.
        later = list(np.load(FOLDER / f"checkpoints/{name}-{size}.npz").values())[3:]
        assert_replicas([values for _, values in results], later, 0)


@pytest.mark.parametrize(("name", "options"), KINDS)
@pytest.mark.parametrize(
    ("saved_size", "file", "size"),
    [(2, "consolidated", 3), (4, "consolidated", 1), (3, "consolidated", 4), (1, "rank0", 2)],
)
def test_a_whole_checkpoint_opens_at_another_size(ranks, name, options, saved_size, file, size):
    results = ranks(size).run(resume, name, options, saved_size, file)
    assert_opens_whole(results, name, options, saved_size)


def test_one_shard_of_the_moments_is_refused_on_every_rank(ranks):
    for message in ranks(2).run(resume, "BinaryAdamW", {}, 2, "rank0"):
        assert "1/2 of the moments" in message


@pytest.mark.parametrize("kind", write2.KINDS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_format_2_resumes_as_its_release_did(ranks, kind, size):
    stem = FOLDER2 / f"checkpoints/{kind}-{size}"
    arguments = *write2.KINDS[kind], size, "rank{}", stem
    results = ranks(size).run(resume, *arguments)
    assert_opens_whole(results, *write2.KINDS[kind], size, stem)
    start, later = np.split(np.concatenate([*np.load(f"{stem}.npz").values()], None), 2)
    found = np.concatenate(results[0][1], None)
    if "AdamW" in kind:
        # Today's fourth and fifth steps are shorter, and that is the only difference.
        moved, wanted = found - start, later - start
        assert 0.5 < moved @ wanted / (wanted @ wanted) < 0.92
        assert np.corrcoef(moved, wanted)[0, 1] > 0.93
        found = np.concatenate(ranks(size).run(resume_with_rho, *arguments)[0][1], None)
    np.testing.assert_array_equal(found, later)


def residuals_under_a_tight_clip(kind):
    """Returns their norm in the checkpoint, and after each of three steps."""
    stem, (name, _) = FOLDER2 / f"checkpoints/{kind}-2", write2.KINDS[kind]
    with in_mode("dynamic"):
        params, optimizer = write.build(name, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.05))
        optimizer.set_state_dict(paddle.load(f"{stem}-rank{dist.get_rank()}.pdopt"))
        norms = []
        for step in range(3, 7):
            held = by_parameter(optimizer.state_dict())["up_residual"]
            norms.append(np.linalg.norm(np.concatenate(held, None)))
            write.train(params, optimizer, [step])
        return norms


@pytest.mark.parametrize("kind", ["TernarySGD-clip", "BinaryAdamW-clip"])
def test_format_2s_residuals_shrink_with_the_first_gradient_and_only_with_that(ranks, kind):
    for saved, first, *later in ranks(2).run(residuals_under_a_tight_clip, kind):
        assert first < saved / 50
        assert later == pytest.approx([first] * 2, rel=0.2)


@pytest.mark.parametrize("kind", write2.KINDS)
@pytest.mark.parametrize(("saved_size", "file", "size"), [(3, "consolidated", 2), (1, "rank0", 4)])
def test_a_whole_checkpoint_of_format_2_opens_at_another_size(ranks, kind, saved_size, file, size):
    stem = FOLDER2 / f"checkpoints/{kind}-{saved_size}"
    results = ranks(size).run(resume, *write2.KINDS[kind], saved_size, file, stem)
    assert_opens_whole(results, *write2.KINDS[kind], saved_size, stem)


def resume_exchange(name, stem):
    with in_mode("dynamic"):
        layer, optimizer, exchange = write2.compressed(name)
        with exchange:
            exchange.set_state_dict(paddle.load(f"{stem}-rank{dist.get_rank()}.pdopt"))
            return write2.decoded(layer, optimizer, range(3, 6))


@pytest.mark.parametrize("name", write2.STOCK)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_an_exchange_of_format_2_resumes_with_the_bits_that_its_release_gave(ranks, name, size):
    stem = FOLDER2 / f"exchanges/{name}-{size}"
    results = ranks(size).run(resume_exchange, name, stem)
    assert_replicas(results, list(np.load(f"{stem}.npz").values()), 0)


@pytest.mark.parametrize("kind", write3.KINDS)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_format_3_resumes_with_the_bits_that_its_release_gave(ranks, kind, size):
    stem = FOLDER3 / f"checkpoints/{kind}-{size}"
    results = ranks(size).run(resume, *write3.KINDS[kind], size, "rank{}", stem)
    assert_opens_whole(results, *write3.KINDS[kind], size, stem)
    assert_replicas([values for _, values in results], [*np.load(f"{stem}.npz").values()][3:], 0)


@pytest.mark.parametrize("kind", write3.KINDS)
@pytest.mark.parametrize(("saved_size", "file", "size"), [(4, "consolidated", 2), (1, "rank0", 3)])
def test_a_whole_checkpoint_of_format_3_opens_at_another_size(ranks, kind, saved_size, file, size):
    stem = FOLDER3 / f"checkpoints/{kind}-{saved_size}"
    results = ranks(size).run(resume, *write3.KINDS[kind], saved_size, file, stem)
    assert_opens_whole(results, *write3.KINDS[kind], saved_size, stem)


@pytest.mark.parametrize("kind", write3.PLAIN)
def test_format_3_of_the_other_optimizers_resumes_with_the_same_bits(kind):
    stem = FOLDER3 / f"checkpoints/{kind}"
    arrays = list(np.load(f"{stem}.npz").values())
    with in_mode("dynamic"):
        params, optimizer = write3.plain(kind)
        for param, x in zip(params, arrays[:3], strict=True):
            param.set_value(x)
        optimizer.set_state_dict(paddle.load(f"{stem}.pdopt"))
        np.testing.assert_equal(write3.train_plain(params, optimizer, range(3, 6)), arrays[3:])


def resume_job(job, kind, stem, exchange_key="exchange"):
    """Returns the weights at the end, once the exchange has given all its tensors back."""
    with in_mode("dynamic"), job(kind) as (model, optimizer, exchange):
        saved = paddle.load(f"{stem}-rank{dist.get_rank()}.pdstate")
        model.set_state_dict(saved["model"])
        optimizer.set_state_dict(saved["optimizer"])
        exchange.set_state_dict(saved[exchange_key])
        is_own = exchange_key == "exchange"
        held = exchange.state_dict() if is_own else exchange.consolidated_state_dict()
        for key, tensor in saved[exchange_key].items():
            if not key.startswith("paddle_ext_"):
                found = np.reshape(held[key], tensor.shape)
                np.testing.assert_allclose(found, tensor, 0 if is_own else 1e-6, err_msg=key)
        return write3.train(model, optimizer, range(write3.SAVED_AT, write3.END))


@pytest.mark.parametrize("name", write3.STOCK)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_job_under_compress_of_format_3_resumes_as_its_release_did(ranks, name, size):
    stem = FOLDER3 / f"exchanges/{name}-{size}"
    results = ranks(size).run(resume_job, write3.replicated, name, stem)
    assert_replicas(results, list(np.load(f"{stem}.npz").values()))


@pytest.mark.parametrize("name", write3.STOCK)
def test_a_consolidated_exchange_of_format_3_opens_at_another_size(ranks, name):
    stem = FOLDER3 / f"exchanges/{name}-3"
    results = ranks(2).run(resume_job, write3.replicated, name, stem, "consolidated")
    assert_replicas(results, results[0], 0)


def run_saved_program(folder, name, mode):
    stem = folder / f"programs/{name}-{dist.get_world_size()}-rank{dist.get_rank()}-{mode}"
    with in_mode(mode):
        if mode == "pir":
            program = paddle.static.Program()
            paddle.base.core.deserialize_pir_program(f"{stem}.json", program, 1)
        else:
            program = paddle.load(f"{stem}.pdmodel")
        scope, executor = paddle.static.global_scope(), paddle.static.Executor()
        for suffix in ("pdparams", "pdopt"):
            for key, array in paddle.load(f"{stem}.{suffix}", return_numpy=True).items():
                scope.var(key).get_tensor().set(array, paddle.CPUPlace())
        for step in range(3, 6):
            executor.run(program, write.feed(step))
        for key, expected in np.load(f"{stem}.npz").items():
            np.testing.assert_array_equal(scope.find_var(key).get_tensor(), expected)


PROGRAMS = [
    (path.parents[1], *re.fullmatch(r"(.*)-(\d)-rank0-(\w+)", path.stem).groups())
    for folder in (FOLDER, FOLDER2, FOLDER3)
    for path in sorted(folder.glob("programs/*-rank0-*.npz"))
]


@pytest.mark.parametrize(
    ("folder", "name", "size", "mode"), PROGRAMS, ids=lambda x: getattr(x, "name", x)
)
def test_a_saved_program_runs_on_with_the_same_bits(ranks, folder, name, size, mode):
    ranks(int(size)).run(run_saved_program, folder, name, mode)
