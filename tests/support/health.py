"""gRPC's standard health check."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.harness import PATIENCE


def serves(coordinator):
    with grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        status = check(health_pb2.HealthCheckRequest(), timeout=PATIENCE).status
    return {"SERVING": True, "NOT_SERVING": False}[
        health_pb2.HealthCheckResponse.ServingStatus.Name(status)
    ]
