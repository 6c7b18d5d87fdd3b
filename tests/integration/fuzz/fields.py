"""Fills any request from its descriptor, so a new field of the protocol is fuzzed unasked."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field

from coordsvc_proto import limits

_TEXTS = ["", "begin_loop", "-x", "\0\x1b[2J\n<b>'%s{}", "é\u202e\U0010ffff"]
_TEXTS += [
    letter * (limit // len(letter.encode()) + more)
    for letter in ("x", "\U0010ffff")
    for limit in (limits.MAX_NAME_BYTES, limits.MAX_ERROR_BYTES)
    for more in (0, 1)
]
_COUNTS = [4, limits.MAX_TASKS - 1, limits.MAX_TASKS, limits.MAX_TASKS + 1, 2**31, 2**32 - 1]
_BLOBS = [b"%d" % each for each in (2**63 - 1, -(2**63), 10**19)] + [b"\xff", b"1\n"]
_BLOBS += [bytes(limits.MAX_METADATA_BYTES + more) for more in (0, 1)]
# For each type: a few usual values, so that requests meet each other, and those at the edges.
_VALUES = {
    Field.TYPE_STRING: (["a", "a", "a", "b"], _TEXTS),
    Field.TYPE_BYTES: ([b"1", b"", b"x"], _BLOBS),
    Field.TYPE_BOOL: ([False, False, True], [True]),
    Field.TYPE_ENUM: ([0, 1, 1], [0, 2, 3, 4, -1, 2**31 - 1]),
    Field.TYPE_UINT32: ([0, 1, 2, 3], _COUNTS),
    Field.TYPE_UINT64: ([0, 0, 1, 2], [limits.MAX_STEP, limits.MAX_STEP + 1, 2**63, 2**64 - 1]),
    Field.TYPE_SINT64: ([1, -1], [0, 2**63 - 1, -(2**63)]),
    Field.TYPE_DOUBLE: (
        [0.5, 0.0, 3.0, 40.0],
        [math.nan, math.inf, -math.inf, -1.0, -0.0, 5e-324, 1.7e308, -1.7e308],
    ),
}


def value(choices, field_type):
    usual, edges = _VALUES[field_type]
    return choices.pick(edges if choices.one_in(12) else usual)


def at_each_edge(message):
    """Copies of `message`, each with one single field, at any depth, at one of the edges."""
    for field in message.DESCRIPTOR.fields:
        if field.message_type and field.has_presence and message.HasField(field.name):
            for inner in at_each_edge(getattr(message, field.name)):
                changed = type(message)()
                changed.CopyFrom(message)
                getattr(changed, field.name).CopyFrom(inner)
                yield changed
        elif not field.message_type and not hasattr(getattr(message, field.name), "extend"):
            for edge in _VALUES[field.type][1]:
                changed = type(message)()
                changed.CopyFrom(message)
                setattr(changed, field.name, edge)
                yield changed


def fill(message, choices):
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        if not field.has_presence or choices.one_in(3):
            fill_field(message, field, choices)


def fill_field(message, field, choices):
    present = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, item = field.message_type.fields
        for _ in range(choices.below(4)):
            present[value(choices, key.type)] = value(choices, item.type)
    elif hasattr(present, "add"):
        for _ in range(choices.below(4)):
            fill(present.add(), choices)
    elif field.message_type:
        fill(present, choices)
    elif hasattr(present, "extend"):
        items = [value(choices, field.type) for _ in range(choices.pick([2, 2, 2, 4, 1, 0]))]
        present.extend(items if choices.one_in(8) else sorted(set(items)))
    else:
        setattr(message, field.name, value(choices, field.type))
