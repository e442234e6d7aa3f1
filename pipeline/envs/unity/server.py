"""The gRPC server that one Unity process calls."""

import contextlib
import queue
import selectors
import socket
import threading
from collections.abc import Callable
from typing import Any

from pipeline.envs.unity.http2 import Connection
from pipeline.envs.unity.messages import UnityMessage
from pipeline.errors import PipelineError

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
_QUIT: bytes = UnityMessage(header={"status": 400}).SerializeToString()
#: So that a game that has frozen cannot hold the trainer.
_SECONDS_TO_TAKE_A_REPLY = 10


class RequestQueue(queue.SimpleQueue[Any]):
    """The calls of all the games. Whoever waits for one reads their sockets itself."""

    def __init__(self) -> None:
        self.sockets = selectors.DefaultSelector()  # Each has the function that reads it.

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if self.empty() and self.sockets.get_map():
            for ready, _ in self.sockets.select(timeout if block else 0):
                ready.data()
            block = False
        return super().get(block, timeout)


class Server:
    """Hands each request to `deliver`, and holds the call open until `reply`.

    Unity connects only once, so a thread takes its first call even while the trainer is busy. That
    caller is the game, and any other is turned away.
    """

    def __init__(
        self, host: str | None, port: int, requests: RequestQueue, deliver: Callable[[bytes], None]
    ) -> None:
        self._sockets, self._deliver = requests.sockets, deliver
        self._claimed = threading.Lock()  # Taken for good, by the game or by `close`.
        self._game: Connection | None = None
        self._waiting = False  # whether the game waits for a reply
        self.disconnected = False
        self._listeners: list[socket.socket] = []
        # Unity connects to "localhost", which can mean either.
        loopback = ["127.0.0.1", "[::1]"] if _has_ipv6_loopback() else ["127.0.0.1"]
        for address in [host] if host else loopback:
            try:
                self._listeners.append(_listen(address.strip("[]"), port))
            except (OSError, OverflowError) as error:
                self.close()
                raise PipelineError(
                    f"Cannot listen on {address}:{port} ({error}). If another trainer is using "
                    "it, stop that one or give another base_port. With none, builds get free ports."
                ) from None
            port = self._listeners[0].getsockname()[1]
        self.port = port
        for listener in self._listeners:
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def reply(self, data: bytes) -> None:
        if self._game is not None and self._waiting:
            self._waiting = False
            try:
                self._game.reply(data)
            except OSError:
                self._disconnect()

    def request_quit(self, patience: float) -> None:
        """Answer the game's call with the order to quit. It may first have a step to finish."""
        self._deliver = lambda request: None
        if self._game is not None and patience:
            self._game.socket.settimeout(patience)
            while self._game is not None and not self._waiting:
                self._read()
        self.reply(_QUIT)

    def close(self) -> None:
        self._claimed.acquire(blocking=False)
        for listener in self._listeners:
            with listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # On Linux, closing does not end an `accept`.
        self._disconnect()

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() != -1:
            with contextlib.suppress(OSError):
                client = Connection(listener.accept()[0], METHOD)
                threading.Thread(target=self._take_first_call, args=[client], daemon=True).start()

    def _take_first_call(self, client: Connection) -> None:
        request = None
        with contextlib.suppress(OSError):
            client.open()
            while request is None:
                request = client.receive()
        if request is None or not self._claimed.acquire(blocking=False):
            client.close()
            return
        client.socket.settimeout(_SECONDS_TO_TAKE_A_REPLY)
        self._sockets.register(client.socket, selectors.EVENT_READ, self._read)
        self._game, self._waiting = client, True
        self._deliver(request)

    def _read(self) -> None:
        try:
            request = None if self._game is None else self._game.receive()
        except OSError:
            self._disconnect()  # The worker says what became of the game.
            return
        if request is not None:
            self._waiting = True
            self._deliver(request)

    def _disconnect(self) -> None:
        game, self._game = self._game, None
        if game is not None:
            self._sockets.unregister(game.socket)
            game.close()
            self.disconnected = True


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")


def _has_ipv6_loopback() -> bool:
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True
