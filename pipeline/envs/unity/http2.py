"""The server's side of unary gRPC calls on one HTTP/2 connection (RFC 9113), and no more.

grpcio's server passes each call among four threads, which takes as long as all the rest of a
tick. This one has no thread of its own. The tests call it with grpcio's client.
"""

import contextlib
import socket
import struct

import hpack

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _PRIORITY = 4, 8, 32
_INITIAL_WINDOW_SIZE = 4
_FIRST_WINDOW, _LARGEST_WINDOW, _FRAME_SIZE = 65_535, 2**31 - 1, 16_384
_FRAME = struct.Struct(">IBI")  # the length and the kind in one, the flags, the stream
_MESSAGE = struct.Struct(">BI")  # whether it is compressed, and its length


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _headers(*pairs: tuple[str, str]) -> bytes:
    """Never indexed, so that the same bytes serve for every reply."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*pair) for pair in pairs], False)


_OPENING = _headers((":status", "200"), ("content-type", "application/grpc"))
_CLOSING = _headers(("grpc-status", "0"))


class Connection:
    """A client that calls `method`, and waits for each reply before it calls again."""

    def __init__(self, client: socket.socket, method: str) -> None:
        self.socket, self._method = client, method
        self._received, self._message = bytearray(), bytearray()
        self._stream = 0  # of the latest call
        self._taken = 0  # of the window that we gave the client
        self._unsent = b""  # what the client's windows have not yet let through
        self._window = self._stream_window = self._initial_window = _FIRST_WINDOW

    def open(self) -> None:
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        settings = struct.pack(">HI", _INITIAL_WINDOW_SIZE, _LARGEST_WINDOW)
        self._send(
            _frame(_SETTINGS, 0, 0, settings) + _window_update(_LARGEST_WINDOW - _FIRST_WINDOW)
        )
        while len(self._received) < len(_PREFACE):
            self._received += self._read(len(_PREFACE) - len(self._received))
        if self._received != _PREFACE:
            raise ConnectionError("the client does not speak HTTP/2")
        self._received.clear()

    def receive(self) -> bytes | None:
        """Read once. Returns a call's message if that completes one.

        Raises OSError if the client has gone, or turns out to want something else.
        """
        received, request, answers = self._received, None, b""
        received += self._read(2**16)
        while len(received) >= _FRAME.size:
            both, flags, stream = _FRAME.unpack_from(received)
            kind, end = both & 0xFF, _FRAME.size + (both >> 8)
            if len(received) < end:
                break
            payload = bytes(received[_FRAME.size : end])
            del received[:end]
            try:
                answers += self._handle_frame(kind, flags, stream, payload)
            except (struct.error, hpack.HPACKError) as error:
                raise ConnectionError("the client sent a malformed frame") from error
            if kind == _DATA and flags & _END_STREAM:
                request = bytes(self._message[_MESSAGE.size :])
        self._send(answers)
        return request

    def reply(self, message: bytes) -> None:
        """Answer the latest call. What does not fit the client's windows goes with `receive`."""
        self._unsent = _MESSAGE.pack(False, len(message)) + message
        self._send(_frame(_HEADERS, _END_HEADERS, self._stream, _OPENING))

    def close(self) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, most: int) -> bytes:
        if data := self.socket.recv(most):
            return data
        raise ConnectionError("the client has gone")

    def _handle_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        """Act on a frame. Returns the frame that answers it, if any does."""
        if kind == _DATA:
            self._message += _unpadded(flags, payload)
            self._taken += len(payload)
            if self._taken > _LARGEST_WINDOW // 2:
                room, self._taken = self._taken, 0
                return _window_update(room)
        elif kind == _HEADERS:
            if not self._stream:  # Later calls only refer back to the first one's headers.
                block = _unpadded(flags, payload)[5 if flags & _PRIORITY else 0 :]
                headers = dict(hpack.Decoder().decode(block, raw=True))
                if headers.get(b":path") != self._method.encode():
                    raise ConnectionError("the client wants another method")
            self._stream, self._stream_window = stream, self._initial_window
            self._message, self._unsent = bytearray(), b""
        elif kind == _WINDOW_UPDATE:
            (more,) = struct.unpack(">I", payload)
            self._window += more if stream == 0 else 0
            self._stream_window += more if stream == self._stream else 0
        elif kind == _RESET and stream == self._stream:
            self._unsent = b""
        elif kind == _PING and not flags & _ACK:
            return _frame(_PING, _ACK, 0, payload)
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            size = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._stream_window += size - self._initial_window
            self._initial_window = size
            return _frame(_SETTINGS, _ACK, 0, b"")
        return b""

    def _send(self, frames: bytes) -> None:
        """Send these, and then as much of the reply as the client has room for."""
        while (size := min(len(self._unsent), self._window, self._stream_window, _FRAME_SIZE)) > 0:
            frames += _frame(_DATA, 0, self._stream, self._unsent[:size])
            self._unsent = self._unsent[size:]
            self._window -= size
            self._stream_window -= size
            if not self._unsent:
                frames += _frame(_HEADERS, _END_HEADERS | _END_STREAM, self._stream, _CLOSING)
        if frames:
            self.socket.sendall(frames)


def _window_update(size: int) -> bytes:
    return _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", size))


def _unpadded(flags: int, payload: bytes) -> bytes:
    return payload[1 : len(payload) - sum(payload[:1])] if flags & _PADDED else payload
