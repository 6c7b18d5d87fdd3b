"""Shares SIGTERM between Python's handler and JAX's.

`jax.distributed.initialize` installs a handler in C, over Python's and without Python's knowledge,
and `shutdown` leaves it there.
"""

import signal
from collections.abc import Callable

from coordsvc_client._host.signals import NativeSigterm, in_main_thread, listen


class SharedSigterm:
    """Make it before JAX is initialized, and close it in the same thread."""

    def __init__(self, has_come: Callable[[], bool]) -> None:
        """`has_come` tells of a notice that came earlier, which JAX must hear too."""
        self._python_handles_it = callable(signal.getsignal(signal.SIGTERM))
        self._before = NativeSigterm.installed()
        self._of_jax: NativeSigterm | None = None
        self._came = False
        self._has_come = has_come
        self._stop_listening: Callable[[], None] | None = None
        if self._python_handles_it and in_main_thread():
            self._stop_listening = listen(signal.SIGTERM, self._pass_on, replaces_default=False)

    def take_back(self) -> None:
        """Call it as soon as JAX is initialized, from any thread."""
        if (installed := NativeSigterm.installed()) == self._before:
            return  # JAX's preemption service is off.
        self._of_jax = installed
        if self._python_handles_it:
            self._before.install()
            if self._came or self._has_come():
                installed.call()

    def close(self) -> None:
        if self._of_jax == NativeSigterm.installed():
            self._before.install()  # Or SIGTERM would do nothing from now on.
        self._of_jax = None
        if self._stop_listening is not None:
            self._stop_listening()

    def _pass_on(self) -> None:
        self._came = True
        if self._of_jax is not None:
            self._of_jax.call()
