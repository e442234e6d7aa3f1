"""The gRPC server that one Unity process calls."""

import os
import queue
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pipeline.envs.unity.messages import UnityMessage
from pipeline.errors import PipelineError

# Both are read on import. Builds are started with exec, which needs no handling of fork.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
import grpc

_GOODBYE: bytes = UnityMessage(header={"status": 400}).SerializeToString()
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The worker has its own limit, and can explain it.
    ("grpc.so_reuseport", 0),  # Otherwise two runs could share a port without a word.
]


class Server:
    """Hands each request to `deliver`, and holds the call open until `reply`."""

    def __init__(self, host: str | None, port: int, deliver: Callable[[bytes], None]) -> None:
        self._deliver, self._closed = deliver, False
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        methods = {"Exchange": grpc.unary_unary_rpc_method_handler(self._exchange)}
        handler = grpc.method_handlers_generic_handler(
            "communicator_objects.UnityToExternalProto", methods
        )
        self._threads = ThreadPoolExecutor(1)
        self._server = grpc.server(self._threads, [handler], options=_OPTIONS)
        try:
            # Unity dials "localhost", which can mean either.
            for address in [host] if host else ["127.0.0.1", *["[::1]"] * _has_ipv6_loopback()]:
                port = self._server.add_insecure_port(f"{address}:{port}")
        except RuntimeError:
            self._server.start()  # Only a server that has started lets go of its ports.
            self._server.stop(0).wait()
            raise PipelineError(
                f"Cannot listen on {address}:{port}. Another trainer may be using it: stop that "
                "one, or give another base_port. With none, builds get free ports."
            ) from None
        self.port = port
        self._server.start()

    def reply(self, data: bytes) -> None:
        self._replies.put(data)

    def say_goodbye(self) -> None:
        self._closed = True
        self._replies.put(_GOODBYE)

    def close(self) -> None:
        self._server.stop(grace=1).wait()
        self._threads.shutdown(wait=False)

    def _exchange(self, request: bytes, context: Any) -> bytes:
        if self._closed:
            return _GOODBYE
        self._deliver(request)
        return self._replies.get()


def _has_ipv6_loopback() -> bool:
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True
