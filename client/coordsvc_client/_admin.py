"""The operators' side of the protocol, for the command line and the launcher."""

from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from coordsvc_client._address import Address
from coordsvc_client._channel import open_channel, resolve
from coordsvc_client._errors import CoordinatorUnavailable, InvalidRequest
from coordsvc_proto import admin, wire

_R = TypeVar("_R")

_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)


class UnknownJob(InvalidRequest):
    pass


def ask(
    addresses: list[Address],
    command: admin.Command,
    kind: type[_R],
    timeout: float = 10,
    abandoned: Future[None] | None = None,
) -> _R:
    """Tries each address once, and blocks until one answers or `abandoned` is done."""
    method = f"/{wire.SERVICE}/{admin.METHODS[type(command)]}"
    failure = ""
    for named in addresses:
        try:
            candidates = resolve(named)
        except OSError as error:
            failure = f"cannot resolve {named.host}: {error}"
            continue
        for numeric in candidates:
            try:
                with open_channel(named, numeric) as channel:
                    call: Any = channel.unary_unary(method)
                    return wire.parse(kind, _reply(call, command, timeout, abandoned))
            except grpc.FutureCancelledError:
                raise CoordinatorUnavailable("the question was abandoned") from None
            except grpc.RpcError as error:
                failure = str(error.details())
                if error.code() is grpc.StatusCode.NOT_FOUND:
                    raise UnknownJob(failure) from None
                if error.code() in _REFUSALS:
                    raise InvalidRequest(failure) from None
    raise CoordinatorUnavailable(
        f"no coordinator answered at {','.join(map(str, addresses))} ({failure}); "
        "start one with coordsvc serve, or give its --address"
    )


def _reply(
    call: Any, command: admin.Command, timeout: float, abandoned: Future[None] | None
) -> Any:
    pending = call.future(wire.serialize(command), timeout=timeout)
    if abandoned is not None:
        abandoned.add_done_callback(lambda _: pending.cancel())
    return pending.result()
