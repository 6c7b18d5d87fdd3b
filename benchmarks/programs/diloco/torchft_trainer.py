"""The same under torchft's `DiLoCo`, until it is killed: DIRECTORY PLAN LIGHTHOUSE TASK."""

import json
import socket
import sys
from datetime import timedelta
from importlib import import_module
from itertools import count
from typing import Any

from benchmarks.programs.diloco.plan import LEAF_SHAPE, MEMBERS, Accelerator, Plan
from benchmarks.slow_link import address_of


def main(directory: str, plan: Plan, lighthouse: str, task: int) -> None:
    host = address_of(task)
    socket.gethostname = lambda: host  # Its HTTP transport has no other way to be told.
    torch, torchft = import_module("torch"), import_module("torchft")
    torch.manual_seed(0)
    model = torch.nn.ModuleList(
        torch.nn.ParameterList(
            torch.randn(LEAF_SHAPE) for _ in range(plan.leaves // plan.fragments)
        )
        for _ in range(plan.fragments)
    )
    moments = [torch.ones(LEAF_SHAPE) for _ in range(plan.moments * plan.leaves)]

    def load_state_dict(state: Any) -> None:
        model.load_state_dict(state["model"])
        moments[:] = state["moments"]

    store = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        # A survivor may wait in Gloo until this has passed. It must outlast a joiner's copy.
        torchft.ProcessGroupGloo(timedelta(seconds=20)),
        load_state_dict,
        lambda: {"model": model.state_dict(), "moments": moments},
        min_replica_size=MEMBERS - 1,
        use_async_quorum=False,
        init_sync=False,  # All start alike.
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=str(task),
        hostname=host,
    )
    inner = torch.optim.SGD(model.parameters())
    diloco = import_module("torchft.local_sgd").DiLoCo(
        manager,
        list(model),
        inner,
        [torch.optim.SGD(x.parameters(), 0.7, momentum=0.9, nesterov=True) for x in model],
        plan.window * plan.fragments,
        fragment_sync_delay=plan.delay,
        use_bucketization=True,  # Quicker than a sum for each leaf.
    )
    accelerator, target = Accelerator(directory, task, plan), torch.tensor(float(task))
    print("ready")
    input()  # Two would otherwise begin without the third.
    with diloco, torch.no_grad():
        for turn in count():
            # A window that is not committed comes again under the same numbers.
            index = manager.current_step() * plan.window + turn % plan.window
            with accelerator.step(index, manager.num_participants() or MEMBERS):
                for each in model.parameters():
                    each.lerp_(target, 0.01)
            inner.step()  # There are no gradients, so it only runs DiLoCo's hooks.


if __name__ == "__main__":
    main(sys.argv[1], Plan(*json.loads(sys.argv[2])), sys.argv[3], int(sys.argv[4]))
