"""What Windows needs in place of process groups and SIGHUP."""

import ctypes
import signal
import struct
import time
from functools import cache
from typing import Any

_ctypes: Any = ctypes  # Some of its names exist only on Windows.
_CTRL_CLOSE_EVENT, _SECONDS_THAT_WINDOWS_ALLOWS = 2, 5
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x0101


@cache
def _kernel() -> Any:
    return _ctypes.WinDLL("kernel32")


class JobObject:
    """A process and all that it starts. They end at `close`, or when this process does."""

    def __init__(self, pid: int) -> None:
        kernel = _kernel()
        self._handle = kernel.CreateJobObjectW(None, None)  # A handle always fits in 32 bits.
        # A JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with only its flags set.
        limits = struct.pack("<16xI124x", _KILL_ON_JOB_CLOSE)
        kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, limits, len(limits))
        process = kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        kernel.AssignProcessToJobObject(self._handle, process)
        kernel.CloseHandle(process)

    def close(self) -> None:
        _kernel().TerminateJobObject(self._handle, 1)
        _kernel().CloseHandle(self._handle)


@cache
def treat_closing_as_a_signal() -> Any:
    """Returns the handler, which the cache keeps alive."""

    def handle(event: int) -> bool:
        if event == _CTRL_CLOSE_EVENT:
            signal.raise_signal(signal.SIGINT)
            time.sleep(_SECONDS_THAT_WINDOWS_ALLOWS)  # The process is ended once this returns.
        return event == _CTRL_CLOSE_EVENT

    handler = _ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(handle)
    _kernel().SetConsoleCtrlHandler(handler, True)
    return handler
