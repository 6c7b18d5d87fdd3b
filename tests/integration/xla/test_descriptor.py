"""xla.proto against the descriptor inside the installed jaxlib."""

import mmap
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from coordsvc.server.xla.service import SERVICE
from coordsvc_proto import xla_pb2

pytestmark = pytest.mark.jax

START = rb"\n.xla/pjrt/distributed/coordination/coordination_service\.proto\x12"
OURS = descriptor_pb2.FileDescriptorProto.FromString(xla_pb2.DESCRIPTOR.serialized_pb)
# Errors that we never send.
UNUSED = {"BarrierError", "ServiceMismatchError"}


@pytest.fixture(scope="module")
def theirs():
    (library,) = Path(find_spec("jaxlib").origin).parent.glob("libjax_common.*")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        start = end = re.search(START, data, re.DOTALL).start()
        while data[end]:  # Each field is a tag, a length and that many bytes, and then comes a NUL.
            length = shift = 0
            while data[end := end + 1] & 0x80:
                length, shift = length | (data[end] & 0x7F) << shift, shift + 7
            end += 1 + (length | data[end] << shift)
        return descriptor_pb2.FileDescriptorProto.FromString(data[start:end])


def short(name):
    return name.rpartition(".")[2]


def messages(file):
    return {
        message.name: {
            (f.name, f.number, f.type, f.label, short(f.type_name)) for f in message.field
        }
        for message in file.message_type
        if message.name not in UNUSED
    }


def enums(file):
    return {enum.name: {each.name: each.number for each in enum.value} for enum in file.enum_type}


def methods(file):
    return {
        (m.name, short(m.input_type), short(m.output_type), m.client_streaming, m.server_streaming)
        for m in file.service[0].method
    }


def test_every_method_is_served_under_its_name(theirs):
    assert f"{theirs.package}.{theirs.service[0].name}" == SERVICE
    assert methods(theirs) <= methods(OURS)
    assert {name for name, *_ in methods(OURS) - methods(theirs)} <= {"ReportErrorToService"}


def test_every_message_has_the_same_fields(theirs):
    wanted, ours = messages(theirs), messages(OURS)
    assert {name: ours.get(name) for name in wanted} == wanted
    assert enums(OURS) == enums(theirs)


def test_both_fit_in_one_descriptor_pool(theirs):
    pool = descriptor_pool.DescriptorPool()
    for file in (OURS, theirs):
        pool.Add(file)
    found = [pool.FindMessageTypeByName(f"{f.package}.BarrierRequest") for f in (OURS, theirs)]
    assert [each.file.name for each in found] == [OURS.name, theirs.name]
