"""Goes round the loop until it reads a line, and prints what it sees. Any error ends it."""

import json
import os
import select
import sys

import coordsvc_client
from coordsvc_proto.net import channel

# Without pings, only a standby's word can take it away from a frozen leader.
channel._OPTIONS = tuple(each for each in channel._OPTIONS if "keepalive" not in each[0])

with coordsvc_client.connect_sync() as client:
    client.barrier("ready")
    for rnd in client.loop():
        count = client.kv.increment("steps")
        told_to_stop = bool(select.select([sys.stdin], [], [], 0)[0])
        # In turns none, one, two and all of the three tasks end the round in one trip.
        end = rnd.end if client.task_id < rnd.step % 4 else client.barrier
        done = end("end_loop", ok=not told_to_stop, payload=os.urandom(4))
        saved = rnd.side_barrier("saved", payload=os.urandom(4))
        seen = {
            "round": [rnd.number, rnd.step],
            "members": [rnd.members, done.members, saved.members],
            "payloads": [
                each.payloads[id_].hex() for each in (done, saved) for id_ in each.members
            ],
        }
        print(json.dumps([seen, count]), flush=True)
        if done.objected:
            break
