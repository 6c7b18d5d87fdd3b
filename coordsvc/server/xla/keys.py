"""JAX's keys, which are paths, as the job's."""

import re

from grpc import StatusCode

from coordsvc.core.xla_requests import StandingGetKey
from coordsvc.server.xla.faults import Fault
from coordsvc.server.xla.process import Process, expect
from coordsvc_proto import messages as m
from coordsvc_proto import xla_pb2 as pb

# Every process waits for it from start to end.
_PREEMPTION_NOTICE = "RECEIVED_PREEMPTION_NOTICE"
_DEVICES = re.compile(r"\w+:(local|global)_topology/")


async def insert(
    _: object, process: Process, request: pb.InsertKeyValueRequest
) -> pb.InsertKeyValueResponse:
    key, value = _normal(request.kv.key), request.kv.value
    # A restarted process 0 publishes the devices again, and gives up if it is refused.
    if not (process.restarted and _read(process, key) == value):
        expect(process.step(m.SetKey(key, value, request.allow_overwrite)), m.Done)
    return pb.InsertKeyValueResponse()


async def get(
    _: object, process: Process, request: pb.GetKeyValueRequest
) -> pb.GetKeyValueResponse:
    key = _normal(request.key)
    kind = StandingGetKey if key == _PREEMPTION_NOTICE else m.GetKey
    found = await process.ask(kind(key, wait=True), m.KeyValues)
    return pb.GetKeyValueResponse(kv=pb.KeyValueEntry(key=request.key, value=found.items[key]))


async def try_get(
    _: object, process: Process, request: pb.TryGetKeyValueRequest
) -> pb.TryGetKeyValueResponse:
    if (value := _read(process, _normal(request.key))) is None:
        raise Fault(StatusCode.NOT_FOUND, f"the key {request.key!r} is not set")
    return pb.TryGetKeyValueResponse(kv=pb.KeyValueEntry(key=request.key, value=value))


async def increment(
    _: object, process: Process, request: pb.IncrementKeyValueRequest
) -> pb.IncrementKeyValueResponse:
    key = _normal(request.key)
    answer = process.step(m.IncrementKey(key, request.increment))
    if isinstance(answer, m.Error) and answer.code is m.ErrorCode.INVALID_REQUEST:
        raise Fault(StatusCode.FAILED_PRECONDITION, answer.message)
    total = expect(answer, m.KeyValues).items[key]
    return pb.IncrementKeyValueResponse(kv=pb.KeyValueEntry(key=request.key, value=total))


async def get_directory(
    _: object, process: Process, request: pb.GetKeyValueDirRequest
) -> pb.GetKeyValueDirResponse:
    found = _list(process, _normal(request.directory_key) + "/")
    entries = [pb.KeyValueEntry(key=key, value=found[key]) for key in sorted(found)]
    return pb.GetKeyValueDirResponse(directory_key=request.directory_key, kv=entries)


async def delete(
    _: object, process: Process, request: pb.DeleteKeyValueRequest
) -> pb.DeleteKeyValueResponse:
    key = _normal(request.key)
    expect(process.step(m.DeleteKey(key)), m.Done)
    for each in _list(process, key + "/"):
        expect(process.step(m.DeleteKey(each)), m.Done)
    return pb.DeleteKeyValueResponse()


def forget_last_run(process: Process, *, keep_devices: bool) -> None:
    """JAX's keys last for one run: it would take the dead processes' addresses for the new.

    Its backend does not start without the devices of every process, even of an absent one.
    """
    for key in _list(process, ""):
        if not (keep_devices and _DEVICES.match(key)):
            expect(process.step(m.DeleteKey(key)), m.Done)


def _read(process: Process, key: str) -> bytes | None:
    return expect(process.step(m.GetKey(key)), m.KeyValues).items.get(key)


def _list(process: Process, prefix: str) -> dict[str, bytes]:
    return expect(process.step(m.ListKeys(prefix)), m.KeyValues).items


def _normal(key: str) -> str:
    return "/".join(part for part in key.split("/") if part)
