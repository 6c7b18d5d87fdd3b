"""Trains each case with torchft's `DiLoCo`: DIRECTORY CASES TASK. Task 0 runs the Lighthouses."""

import json
import socket
import sys
from pathlib import Path

import torch
import torchft
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

from tests.slow.torchft import problem

LOOPBACK = "127.0.0.1"
# Every port is free in the test's namespace.
FIRST_PORT = 20_000


def train(directory, case, task, lighthouse_port):
    layers = [torch.nn.ParameterList(map(torch.tensor, x)) for x in problem.initial_layers()]
    model, size = torch.nn.ModuleList(layers), problem.LAYERS // case.fragments
    fragments = [model[start : start + size] for start in range(0, problem.LAYERS, size)]
    store = torch.distributed.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=problem.MEMBERS,
        use_async_quorum=False,
        # All start alike. This would give them one member's parameters in the first window.
        init_sync=False,
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=store.port,
        lighthouse_addr=f"http://{LOOPBACK}:{lighthouse_port}",
        replica_id=str(task),
        hostname=LOOPBACK,
    )
    inner = torch.optim.SGD(model.parameters(), problem.INNER_RATE, problem.INNER_MOMENTUM)
    outer = [
        torch.optim.SGD(x.parameters(), problem.OUTER_RATE, problem.OUTER_MOMENTUM, nesterov=True)
        for x in fragments
    ]
    options = {"fragment_sync_delay": case.delay, "fragment_update_alpha": case.alpha}
    local = []
    with DiLoCo(manager, fragments, inner, outer, problem.SYNC_EVERY, **options) as diloco:
        for index in range(problem.STEPS):
            local.append(problem.flat(each.detach().numpy() for each in model.parameters()))
            batch = map(torch.tensor, problem.batch(index * problem.MEMBERS + task))
            inner.zero_grad()
            problem.loss(layers, *batch, torch.tanh).backward()
            inner.step()
    windows = problem.STEPS * case.fragments // problem.SYNC_EVERY
    assert manager.batches_committed() == windows * problem.MEMBERS
    final = (x.numpy() for each in diloco._fragments for x in each.original_parameters.values())
    problem.report(directory, case, task, problem.flat(final), local)
    return manager, store


def main(directory, cases, task):
    socket.gethostname = lambda: LOOPBACK  # Its HTTP transport has no other way to be told.
    ports = range(FIRST_PORT, FIRST_PORT + len(cases))
    # A quorum needs every member, and nobody times out on a busy machine.
    in_use = [
        LighthouseServer(f"{LOOPBACK}:{port}", problem.MEMBERS, heartbeat_timeout_ms=600_000)
        for port in (ports if task == 0 else ())
    ]
    for case, port in zip(cases, ports, strict=True):
        in_use.append(train(directory, problem.Case(*case), task, port))
    print("trained")
    input()  # The others may still need its sockets.


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]), int(sys.argv[3]))
