"""The fuzzer's inputs, through real gRPC to a real coordinator that is serving another job."""

from collections import Counter

import grpc
import pytest

from coordsvc_client import connect
from tests.integration.fuzz.server import play_bytes, play_frames
from tests.integration.fuzz.targets import TARGETS
from tests.support.harness import NEVER


@pytest.mark.parametrize(
    ("name", "play", "reached"),
    [
        ("server_bytes", play_bytes, "INVALID_ARGUMENT"),
        pytest.param("server_frames", play_frames, "Released", marks=pytest.mark.slow),
    ],
)
async def test_bad_input_fails_its_sender_alone(serve, name, play, reached):
    coordinator = serve("--reconnect-grace", 0, "--join-timeout", 0, "--heartbeat-timeout", NEVER)
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    heard = Counter()
    async with grpc.aio.insecure_channel(coordinator.address, options) as channel:
        for seed in range(15):
            print("seed", seed)
            heard += await play(TARGETS[name].sample(seed), channel)
    assert heard.keys() >= {reached, "INVALID_REQUEST"}
    assert "Traceback" not in coordinator.process.err
    async with connect(coordinator.address, job="a", task_id=0, num_tasks=1) as client:
        assert (await client.begin_loop()).number == 1
