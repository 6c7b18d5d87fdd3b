"""Shares SIGTERM between Python's handler and JAX's.

`jax.distributed.initialize` installs a handler in C, over Python's and without Python's knowledge,
and `shutdown` leaves it there. Only the C API can see it, or call it.
"""

import ctypes
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from types import FrameType

_Native = ctypes.CFUNCTYPE(None, ctypes.c_int)
_get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class SharedSigterm:
    """Make it before JAX is initialized, and close it in the same thread."""

    def __init__(self, has_come: Callable[[], bool]) -> None:
        """`has_come` tells of a notice that came earlier, which JAX must hear too."""
        self._python = python = signal.getsignal(signal.SIGTERM)
        self._before = _get(signal.SIGTERM)
        self._jax: int | None = None
        self._came = False
        self._has_come = has_come
        self._both: Callable[[int, FrameType | None], None] | None = None
        if callable(python) and threading.current_thread() is threading.main_thread():

            @wraps(python, updated=())  # So that a forked child still finds the client's handler.
            def both(number: int, frame: FrameType | None) -> None:
                self._came = True
                self._tell_jax()
                python(number, frame)

            self._both = both
            signal.signal(signal.SIGTERM, both)

    def take_back(self) -> None:
        """Call it as soon as JAX is initialized, from any thread."""
        if (installed := _get(signal.SIGTERM)) == self._before:
            return  # JAX's preemption service is off.
        self._jax = installed
        if callable(self._python):
            _set(signal.SIGTERM, self._before)
            if self._came or self._has_come():
                self._tell_jax()

    def close(self) -> None:
        if self._jax is not None and _get(signal.SIGTERM) == self._jax:
            _set(signal.SIGTERM, self._before)  # Or SIGTERM would do nothing from now on.
        self._jax = None
        if self._both is not None and signal.getsignal(signal.SIGTERM) is self._both:
            with suppress(ValueError):  # Left in another thread, it just goes on passing it on.
                signal.signal(signal.SIGTERM, self._python)

    def _tell_jax(self) -> None:
        if self._jax is not None:
            _Native(self._jax)(signal.SIGTERM)
