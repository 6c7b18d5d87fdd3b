"""The same training under torchft's `DiLoCo`, until it is killed: DIRECTORY LIGHTHOUSE TASK."""

import os
import socket
import sys
from importlib import import_module
from itertools import count

from benchmarks.programs.diloco import plan
from benchmarks.slow_link import address_of


def main(directory: str, lighthouse: str, task: int) -> None:
    host = address_of(task)
    socket.gethostname = lambda: host  # Its HTTP transport has no other way to be told.
    torch, torchft = import_module("torch"), import_module("torchft")
    torch.manual_seed(0)
    model = torch.nn.ModuleList(
        torch.nn.ParameterList(
            torch.randn(plan.LEAF_SHAPE) for _ in range(plan.LEAVES // plan.FRAGMENTS)
        )
        for _ in range(plan.FRAGMENTS)
    )
    store = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=plan.MEMBERS,
        use_async_quorum=False,
        init_sync=False,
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
        plan.SYNC_EVERY,
        fragment_sync_delay=plan.DELAY,
        use_bucketization=bool(os.environ.get("BUCKET")),
    )
    accelerator, target = plan.Accelerator(directory, task), torch.tensor(float(task))
    with diloco, torch.no_grad():
        for turn in count():
            # A window that is not committed comes again under the same numbers.
            index = manager.current_step() * plan.WINDOW + turn % plan.WINDOW
            with accelerator.step(index, manager.num_participants() or plan.MEMBERS):
                for each in model.parameters():
                    each.lerp_(target, 0.01)
            inner.step()  # There are no gradients, so it only runs DiLoCo's hooks.


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
