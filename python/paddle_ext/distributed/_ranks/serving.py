"""Lets a rank fetch bytes from another that is busy elsewhere, and so takes no collective."""

from __future__ import annotations

import hmac
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable

from paddle_ext.distributed._ranks import groups
from paddle_ext.distributed._ranks.channel import Channel

_SILENT_SECONDS, _POLL_SECONDS = 600, 0.1
# A request is a server's secret, and then the number of what is wanted.
_SECRET_BYTES, _NUMBER_BYTES = 16, 4


class Server:
    def __init__(self, channel: Channel, answer: Callable[[int], bytes]) -> None:
        """Collective. Only the channel's ranks learn the secret, without which nothing is sent."""
        secret = secrets.token_bytes(_SECRET_BYTES)

        class Handler(socketserver.StreamRequestHandler):
            timeout = 10

            def handle(self) -> None:
                if hmac.compare_digest(self.rfile.read(_SECRET_BYTES), secret):
                    number = int.from_bytes(self.rfile.read(_NUMBER_BYTES), "little")
                    self.connection.settimeout(None)
                    self.wfile.write(answer(number))

        self._server = socketserver.TCPServer((groups.own_host(), 0), Handler)
        self._server.socket.listen(channel.size)
        self._ranks = channel.group.ranks
        self._others = channel.gather_json([*self._server.server_address, secret.hex()])
        serve = self._server.serve_forever
        threading.Thread(None, serve, "paddle_ext_server", (_POLL_SECONDS,), daemon=True).start()

    def fetch(self, rank: int, number: int, size: int) -> bytes:
        host, port, secret = self._others[rank]
        try:
            with socket.create_connection((host, port), _SILENT_SECONDS) as connection:
                connection.sendall(bytes.fromhex(secret) + number.to_bytes(_NUMBER_BYTES, "little"))
                with connection.makefile("rb") as stream:
                    found = stream.read(size)
            if len(found) < size:
                raise ConnectionResetError(f"{len(found)} of {size} bytes arrived")
        except OSError as error:
            raise RuntimeError(
                f"Rank {self._ranks[rank]} holds part of the exact weights, but does not answer at "
                f"{host}:{port}: {error}. It may have failed, or the link may be down."
            ) from error
        return found

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
