import signal

import pytest

from benchmarks.sockets import lasting_address
from tests.support.harness import Questions

_MAIN = "\nimport sys\nfrom coordsvc.cli import main\nsys.exit(main())"


class Relay(Questions):
    """It keeps its address when it is restarted."""

    def __init__(self, start):
        super().__init__(lasting_address())
        self._start = start
        self.start()

    def start(self):
        self.process = self._start(self.address)
        self.process.expect("listening on")

    def kill(self):
        self.process.signal(signal.SIGKILL)
        assert self.process.wait() == -signal.SIGKILL


@pytest.fixture
def patched_cli(python):
    """Runs some source in the command's process first."""
    return lambda source, *words, **variables: python("-c", source + _MAIN, *words, **variables)


@pytest.fixture
def relay(patched_cli):
    def start(*above, flags=(), patch="", **variables):
        words = ("relay", "--address", ",".join(each.address for each in above), *flags)
        return Relay(lambda listen: patched_cli(patch, *words, "--listen", listen, **variables))

    return start
