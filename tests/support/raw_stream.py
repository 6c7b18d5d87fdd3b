"""A session on the coordinator's protocol, built from the .proto alone."""

import os
import queue

from coordsvc_proto import coordinator_pb2 as pb
from tests.support.harness import PATIENCE

SERVICE = "coordsvc.v1.Coordinator"


class Stream:
    def __init__(self, channel):
        self._outgoing = queue.SimpleQueue()
        self._frames = []
        method = channel.stream_stream(f"/{SERVICE}/Session", None, pb.ServerBatch.FromString)
        self.call = method(iter(self._outgoing.get, None), timeout=PATIENCE)

    def send(self, *frames):
        self.send_bytes(pb.ClientBatch(frames=frames).SerializeToString())

    def send_bytes(self, data):
        self._outgoing.put(data)

    def receive(self):
        while not self._frames:
            self._frames += next(self.call).frames
        return self._frames.pop(0)

    def join(self, task_ids, num_tasks, job="job"):
        self.send(*[hello(each, job=job, task_id=each, num_tasks=num_tasks) for each in task_ids])
        for _ in task_ids:
            welcome = self.receive().welcome
            assert (welcome.incarnation, welcome.revision) == (1, 4)


def hello(slot, **fields):
    return {"slot": slot, "hello": {"nonce": os.urandom(16), "attempt": 1, **fields}}


def call(slot, call_id, **request):
    return {"slot": slot, "call": {"id": call_id, **request}}
