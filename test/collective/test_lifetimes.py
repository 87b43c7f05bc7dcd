"""Exchanges that are copied, dropped and made again."""

import copy
import gc
import socket
import time
from unittest import mock

import jobs
import numpy as np
import paddle
import paddle.distributed as dist
import psutil
import pytest
from jobs import assert_replicas

from benchmarks import ranks as rank_pool
from flows import Training, assign, in_mode, value
from paddle_ext.distributed import compress
from paddle_ext.optimizer import BinaryAdamW
from reference import assert_close, stored


def copied(options):
    with in_mode("dynamic"):
        original = Training(lambda params: BinaryAdamW(0.05, parameters=params, **options))
        seeds = [(step, dist.get_rank()) for step in range(5)]
        original.run(seeds[:2])
        twin = copy.deepcopy(original)
        assert_close(twin.run(seeds[2:]), original.run(seeds[2:]), 0)
        assert twin.optimizer.stats == original.optimizer.stats
        return twin.values()


@pytest.mark.parametrize("options", [{}, {"shard_moments": True, "ranks_per_node": 2}])
def test_a_deep_copy_trains_like_its_original_with_the_same_ranks(ranks, options):
    results = ranks(4).run(copied, options)
    assert_replicas(results, results[0], 0)


def copied_under_compress():
    with in_mode("dynamic"):
        training = Training(lambda params: paddle.optimizer.Momentum(0.05, parameters=params))
        with compress(training.model, training.optimizer) as exchange:
            with pytest.raises(TypeError, match="state_dict"):
                copy.deepcopy(training)
            # As for a moving average of the weights.
            copy.deepcopy(training.model)(paddle.ones([1, 6])).sum().backward()
            assert exchange.stats.steps == 0
            training.run([dist.get_rank()])
        assert "__deepcopy__" not in vars(training.optimizer)
        return training.values()


def test_under_compress_a_model_can_be_copied_and_an_optimizer_is_refused(ranks):
    results = ranks(2).run(copied_under_compress)
    assert_replicas(results, results[0], 0)


def masters_from_before_compress():
    with in_mode("dynamic"):
        model = paddle.nn.Linear(2, 2, bias_attr=False)
        model.to(dtype="bfloat16")
        assign(model.weight, stored(np.full((2, 2), 1.0 + dist.get_rank()), "bfloat16"))
        optimizer = paddle.optimizer.SGD(parameters=model.parameters(), multi_precision=True)
        master = optimizer._create_master_weight(model.weight)
        with compress(model, optimizer):
            return [value(model.weight), value(master)]


def test_a_master_follows_a_weight_that_compress_has_overwritten(ranks):
    assert_replicas(ranks(2).run(masters_from_before_compress), [np.ones((2, 2))] * 2, 0)


def many_two_level_optimizers():
    def held():
        dist.barrier()
        # A thread that has ended is listed for a moment longer.
        time.sleep(0.2)
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    def trained(per_node):
        jobs.run(one := jobs.replay(ranks_per_node=per_node), [0])
        return one

    jobs.join()
    # Paddle keeps a part of the last group that was made.
    trained(2)
    gc.collect()
    start, kept = held(), [trained(2)]
    with_one = held()
    kept += [trained(2) for _ in range(3)]
    assert held() == with_one > start
    # One rank's collector may run long before the others'.
    if dist.get_rank() == 1:
        kept.clear()
        gc.collect()
    trained(2)
    kept.clear()
    gc.collect()
    assert held() == start

    def after_a_rival(host, port, is_leader, *others, make=paddle.base.core.TCPStore):
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):
            rival.bind((host, port))
        return make(host, port, is_leader, *others)

    with mock.patch.object(paddle.base.core, "TCPStore", after_a_rival):
        return trained(2).values()


@pytest.mark.long
def test_two_level_optimizers_share_their_groups_free_them_and_hold_their_ports():
    with rank_pool.start(4) as pool:
        results = pool.run(many_two_level_optimizers)
    assert_replicas(results, jobs.follow(jobs.references(ranks_per_node=2), [0], 4))
