"""What `compress` refuses, and that it leaves one process alone."""

import paddle
import pytest

from flows import Training, in_mode, mlp
from paddle_ext.distributed import GradientExchange, compress
from paddle_ext.optimizer import BinarySGD
from reference import assert_close


def adamw(params):
    return paddle.optimizer.AdamW(0.05, parameters=params)


def test_one_process_trains_as_it_would_without(dynamic):
    plain, training = Training(adamw), Training(adamw)
    with compress(training.model, training.optimizer) as exchange:
        assert_close(training.run(range(4)), plain.run(range(4)), 0)
        exchange.set_state_dict(exchange.state_dict())
    assert isinstance(exchange, GradientExchange)
    assert (exchange.stats.bytes_sent, exchange.stats.compression_ratio) == (0, 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda _: {"bits": 3}, ValueError, "bits must be 1, 2, 4, 32, 'auto' or None, but is 3"),
        (lambda _: {"dense": "0.wieght"}, ValueError, r"'0.wieght', which matches no.* 0\.weight"),
        (lambda _: {"dense": [0]}, TypeError, r"dense must be.*\[0\]"),
        (lambda _: {"bits": True}, ValueError, "bits.*True"),
        (lambda _: {"bits": "1"}, ValueError, "bits.*'1'"),
        (lambda _: {"seed": -1}, ValueError, "seed.*-1"),
        (lambda _: {"bucket_numel": 0}, ValueError, "bucket_numel.*0"),
        (lambda _: {"group": [0]}, TypeError, r"group.*\[0\]"),
        (lambda _: {"model": "mlp"}, TypeError, "model must be.*str"),
        (lambda _: {"model": mlp()}, ValueError, r"optimizer \(AdamW\) has none of the param"),
        (lambda _: {"optimizer": None}, TypeError, "optimizer must be.*NoneType"),
        (lambda _: {"optimizer": []}, ValueError, "optimizer must not be an empty list"),
        (lambda p: {"optimizer": [adamw(p), adamw(p[1:])]}, ValueError, "b_0 belongs to more"),
        (lambda p: {"optimizer": BinarySGD(parameters=p)}, ValueError, "BinarySGD.*itself"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_changes(dynamic, change, error, message):
    model = mlp()
    arguments = {"model": model, "optimizer": adamw(model.parameters())}
    with pytest.raises(error, match=message):
        compress(**arguments | change(model.parameters()))
    compress(**arguments).close()


def test_the_same_parameters_are_refused_until_the_first_exchange_is_closed(dynamic):
    model = mlp()
    with (
        compress(model, adamw(model.parameters())),
        pytest.raises(ValueError, match=r"linear_1.w_0 is compressed already"),
    ):
        compress(model, adamw(model[2].parameters()))
    compress(model, adamw(model.parameters())).close()


@pytest.mark.parametrize("mode", ["pir", "legacy"])
def test_static_mode_is_sent_to_the_compressed_classes(mode):
    with in_mode(mode), pytest.raises(RuntimeError, match=r"static mode.*BinaryAdamW"):
        model = mlp()
        compress(model, adamw(model.parameters()))
