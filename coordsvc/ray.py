"""`coordsvc run --ray`, as a function."""

import os
from collections.abc import Mapping, Sequence
from typing import NoReturn

from coordsvc.cli import run as command_line
from coordsvc.cli.parser import Parser
from coordsvc.launch import StartError
from coordsvc.server import ListenError
from coordsvc.text import flag
from coordsvc_client import CoordinationError, InvalidRequest
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.channel import start_grpc

__all__ = ["run"]


def run(
    command: Sequence[str | os.PathLike[str]],
    workers: int,
    *,
    ray: str = "auto",
    resources: Mapping[str, float] | None = None,
    **flags: str | float | os.PathLike[str] | None,
) -> int:
    """Runs `workers` copies of `command` on a Ray cluster, and restarts those that fail.

    `ray` is the cluster's address, and `resources` what each worker needs, such as `{"GPU": 1}`.
    `flags` are the other flags of `coordsvc run`, as in `max_restarts=3`. It returns that command's
    exit status, which is 0 exactly when the job has finished. It raises `InvalidRequest` for a bad
    argument, and another `CoordinationError` if the job cannot be started.
    """
    is_list = isinstance(command, Sequence) and not isinstance(command, str)
    if not (is_list and all(isinstance(word, str | os.PathLike) for word in command)):
        raise InvalidRequest("command must be a list of words, as in ['python', 'train.py', '10']")
    if not isinstance(resources, Mapping | None):
        raise InvalidRequest("resources must map names to amounts, as in {'CPU': 4, 'GPU': 1}")
    words = [f"-n={workers}", f"--ray={ray}"]
    if resources:
        entries = ",".join(f"{name}={amount}" for name, amount in resources.items())
        words.append(f"--ray-resources={entries}")
    for name, value in flags.items():
        if value is not None and value is not False:
            words.append(flag(name) if value is True else f"{flag(name)}={value}")
    parser = _Parser(add_help=False)
    command_line.add_arguments(parser)
    arguments = parser.parse_args([*words, "--", *(os.fspath(word) for word in command)])
    start_grpc()
    try:
        return command_line.launch(arguments)
    except Invalid as error:
        raise InvalidRequest(str(error)) from None
    except (ListenError, StartError) as error:
        raise CoordinationError(str(error)) from None


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        raise InvalidRequest(f"{message}; see coordsvc run --help")
