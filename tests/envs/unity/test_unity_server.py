"""Our gRPC server, called by grpcio's client."""

import queue
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest

from helpers import WINE
from pipeline.envs.unity.http2 import Connection
from pipeline.envs.unity.messages import UnityMessage
from pipeline.envs.unity.server import METHOD, RequestQueue, Server

OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
SMALL_WINDOWS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


@pytest.fixture
def served():
    board = RequestQueue()
    with closing(Server(None, 0, board, board.put)) as server:
        yield server, board


def dial(server, *options):
    unlimited = ("grpc.max_receive_message_length", -1)
    return grpc.insecure_channel(f"127.0.0.1:{server.port}", [*OWN_CONNECTION, unlimited, *options])


def wait_for(board, ready):
    """Keep reading the sockets, as the pool does."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and not ready():
        try:
            return board.get(timeout=0.01)
        except queue.Empty:
            continue
    return None


def exchange(served, channel, request, reply):
    server, board = served
    call = channel.unary_unary(METHOD).future(request, timeout=30)
    heard = wait_for(board, call.done)
    server.reply(reply)
    assert wait_for(board, call.done) is None
    return heard, call.result()


@pytest.mark.parametrize("options", [[], SMALL_WINDOWS])
def test_messages_of_any_size_arrive_whole_in_both_directions(served, options):
    rng = np.random.default_rng(0)
    with dial(served[0], *options) as channel:
        # Wine sends megabytes in parts, which aborts grpcio.
        for size in (0, 1, 16_379, 16_380, 65_530, 65_531, 200_000, 5_000_000 * (not WINE), 7):
            request, reply = rng.bytes(size), rng.bytes(size)
            assert exchange(served, channel, request, reply) == (request, reply)


def test_the_client_is_given_more_room_as_it_uses_it_up(monkeypatch):
    monkeypatch.setattr("pipeline.envs.unity.http2._LARGEST_WINDOW", 100_000)
    board = RequestQueue()
    with closing(Server(None, 0, board, board.put)) as server, dial(server) as channel:
        for _ in range(20):
            assert exchange((server, board), channel, bytes(30_000), b"") == (bytes(30_000), b"")


def test_the_first_call_is_taken_while_the_trainer_is_busy(served):
    server, board = served
    with dial(server) as channel:
        call = channel.unary_unary(METHOD).future(b"hello", timeout=30)
        assert queue.SimpleQueue.get(board, timeout=30) == b"hello"  # This reads no socket.
        server.reply(b"welcome")
        assert call.result() == b"welcome"


def test_strangers_are_turned_away_and_the_game_plays_on(served):
    server, _ = served
    address = ("127.0.0.1", server.port)
    with socket.create_connection(address), socket.create_connection(address, 30) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"[:24])
        while browser.recv(1024):
            pass
        with dial(server) as other, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            other.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)
        with dial(server) as game:
            assert exchange(served, game, b"1", b"a") == (b"1", b"a")
            with dial(server) as second, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                second.unary_unary(METHOD)(b"2", timeout=30)
            assert exchange(served, game, b"3", b"b") == (b"3", b"b")


def test_a_game_in_mid_step_is_told_to_quit_at_its_next_call(served):
    server, _ = served
    with dial(server) as channel, ThreadPoolExecutor(1) as game:
        exchange(served, channel, b"1", b"a")
        last = game.submit(lambda: time.sleep(0.2) or channel.unary_unary(METHOD)(b"2", timeout=30))
        server.request_quit(patience=30)
        server.close()
        assert UnityMessage.FromString(last.result()).header.status == 400


def test_the_port_is_free_again_after_closing(served):
    server, board = served
    with dial(server) as channel:
        exchange(served, channel, b"1", b"a")
        server.close()
    with closing(Server(None, server.port, board, board.put)) as again, dial(again) as channel:
        assert exchange((again, board), channel, b"2", b"b") == (b"2", b"b")


def test_padded_frames_may_come_a_byte_at_a_time():
    def frame(kind, flags, payload):
        return struct.pack(">IBI", len(payload) << 8 | kind, flags, 1) + payload

    headers = frame(1, 4 | 8 | 32, b"\x02" + bytes(5) + b"\x04\x02/m" + bytes(2))
    data = frame(0, 8, b"\x01\0\0\0\0\x02h\0") + frame(0, 1, b"i")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        connection, heard = Connection(ours, "/m"), []
        for byte in headers + frame(0x42, 0, b"unknown") + data:
            theirs.send(bytes([byte]))
            heard.append(connection.receive())
    assert heard[-1] == b"hi" and not any(heard[:-1])
