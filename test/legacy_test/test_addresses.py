"""Which address a node gives the others."""

import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from paddle_ext.distributed._comm import addresses

CARDS = {"lo": "127.0.0.1", "eth0": "198.18.0.2", "eth1": "198.19.0.2"}


class Route:
    """Stands in for the system's table of routes, so that no socket is opened."""

    def __init__(self, **_):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def connect(self, address):
        self._network = address[0].rpartition(".")[0]

    def getsockname(self):
        return next(one for one in CARDS.values() if one.startswith(self._network)), 0


@pytest.fixture
def node(monkeypatch):
    cards = {x: [SimpleNamespace(family=socket.AF_INET, address=at)] for x, at in CARDS.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: cards)
    monkeypatch.setattr(socket, "socket", Route)
    for name in ("GLOO_SOCKET_IFNAME", "MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PADDLE_MASTER", "198.19.0.1:29400")
    monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", "127.0.1.1:40000")
    return monkeypatch


def test_a_loopback_from_the_launcher_gives_way_to_the_route_to_the_master(node):
    assert addresses.own_address() == "198.19.0.2"
    with addresses.gloo_at_own_address():
        assert addresses.os.environ["GLOO_SOCKET_IFNAME"] == "eth1"


def test_what_the_user_has_named_comes_first(node):
    node.setenv("PADDLE_CURRENT_ENDPOINT", "198.18.0.2:40000")
    assert addresses.own_address() == "198.18.0.2"
    node.setenv("GLOO_SOCKET_IFNAME", "eth1")
    assert addresses.own_address() == "198.19.0.2"
    with (
        mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="ib0"),
        pytest.raises(ValueError, match="'ib0'"),
    ):
        addresses.own_address()


def test_a_node_that_the_others_cannot_reach_is_named_with_the_cure():
    addresses.check_reachable(["127.0.0.1", "127.0.1.1"], [0, 1])
    with pytest.raises(RuntimeError, match=r"Rank 8 .* 127\.0\.1\.1.* set GLOO_SOCKET_IFNAME"):
        addresses.check_reachable(["198.18.0.2", "127.0.1.1"], [4, 8])
