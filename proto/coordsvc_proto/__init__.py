"""What the coordinator and its clients share: the protocol, its plain values and its limits.

`coordinator.proto` is the public interface. The Python modules here are internal to coordsvc.
This file imports nothing, so that the core can use the plain values without loading protobuf.
"""
