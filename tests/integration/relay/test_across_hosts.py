"""A worker that reaches its relay over loopback must still offer its peers a real address."""

import sys
from contextlib import closing

from tests.support.namespace import Namespace

SAY_HOST = "import coordsvc_client as c\nwith c.connect_sync() as us: print(us.local_host)"


def test_a_worker_behind_two_local_relays_knows_its_hosts_address():
    with closing(Namespace()) as head, closing(Namespace(head)) as host:
        head.ip(f"link add name eth0 type veth peer name eth0 netns {host.pid}")
        for number, each in enumerate((head, host), start=1):
            each.ip(f"address add 10.213.0.{number}/24 dev eth0")
            each.ip("link set dev eth0 up")

        def cli(where, words, *more):
            return where.python("-m", "coordsvc", *words.split(), *more, COORDSVC_TOKEN="token")

        cli(head, "serve --listen 0.0.0.0 --store memory").expect("listening on")
        cli(host, "relay --address 10.213.0.1").expect("listening on 127.0.0.1:8478")
        run = cli(
            host, "run -n 1 --address 127.0.0.1:8478 --relay --", sys.executable, "-c", SAY_HOST
        )
        assert run.succeeds() == "[task 0] 10.213.0.2\n"
