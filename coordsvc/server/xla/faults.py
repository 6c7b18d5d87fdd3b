"""The core's errors, as the statuses that JAX's client knows."""

from grpc import StatusCode

from coordsvc_proto import xla_pb2
from coordsvc_proto.messages import Error, ErrorCode

_CODES = {
    ErrorCode.BARRIER_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    ErrorCode.KEY_EXISTS: StatusCode.ALREADY_EXISTS,
    ErrorCode.INVALID_REQUEST: StatusCode.INVALID_ARGUMENT,
    ErrorCode.CANCELLED: StatusCode.CANCELLED,
    ErrorCode.UNAVAILABLE: StatusCode.UNAVAILABLE,
}
# Remedies that name arguments which JAX's client lacks.
_REMEDIES = {
    "raise timeout, or pass on_timeout='exclude'": "raise its timeout",
    "or raise quorum_timeout": "or raise its timeout",
    "pass overwrite=True to replace it": "pass allow_overwrite=True to replace it",
}
_FINAL = xla_pb2.ErrorDetails(
    payloads={"type.googleapis.com/tensorflow.CoordinationServiceError": b""}
).SerializeToString()


class Fault(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    @staticmethod
    def of(error: Error) -> "Fault":
        message = error.message
        for ours, theirs in _REMEDIES.items():
            if message.endswith(ours):
                message = message.removesuffix(ours) + theirs
        return Fault(_CODES.get(error.code, StatusCode.FAILED_PRECONDITION), message)

    @property
    def trailers(self) -> tuple[tuple[str, bytes], ...]:
        """Without them the client goes on trying to register, as it should at a standby.

        They hold no BarrierError, which would make it count a barrier that failed as passed.
        """
        return () if self.code is StatusCode.UNAVAILABLE else (("grpc-status-details-bin", _FINAL),)
