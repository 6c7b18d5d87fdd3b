"""The HTTP port and the JSON log of a real coordinator."""

import asyncio
import json
import re
import signal
import socket
from contextlib import ExitStack, suppress
from html.parser import HTMLParser
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from coordsvc_client import BarrierTimeout, connect, connect_sync
from coordsvc_proto import limits
from tests.support.harness import PATIENCE, ROOT, eventually, free_address

HOSTILE = '<img src=x onerror="alert(1)">&amp;\'\n\x1b[2J\u202e\x7f'
SHOWN = '<img src=x onerror="alert(1)">&amp;\'\\n\\x1b[2J\\u202e\\x7f'
MANUAL = (ROOT / "docs/guides/monitoring.md").read_text()


@pytest.fixture
def coordinator(serve):
    served = serve("--http-listen", "127.0.0.1:0")
    served.http_port = int(served.process.expect(r"page is at http://127.0.0.1:(\d+)/")[1])
    return served


def fetch(coordinator, path, method="GET"):
    connection = HTTPConnection("127.0.0.1", coordinator.http_port, timeout=PATIENCE)
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(coordinator):
    families = text_string_to_metric_families(fetch(coordinator, "/metrics")[1])
    return {
        (sample.name.removeprefix("coordsvc_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.rows, self.text = set(), [], [], ""
        self._in_cell = False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


async def test_metrics_count_what_has_happened_in_a_fixed_set_of_series(coordinator, script):
    before = scrape(coordinator)
    source = """
        import coordsvc_client
        with coordsvc_client.connect_sync() as client:
            client.barrier("ready")
            client.begin_loop()
            input()
    """
    victim = script(source, **coordinator.variables(1, 2))
    async with connect(coordinator.address, job="job", task_id=0, num_tasks=2) as client:
        await client.barrier("ready")
        rnd = await client.begin_loop()
        with pytest.raises(BarrierTimeout):
            await client.barrier("impatient", timeout=0.01)
        waiting = asyncio.create_task(client.barrier("end_loop"))
        await asyncio.to_thread(
            eventually, lambda: scrape(coordinator)["longest_wait_seconds",] > 0.3
        )
        victim.signal(signal.SIGKILL)
        await waiting
        await rnd.side_barrier("upload")
        script(source, **coordinator.variables(1, 2))
        coordinator.await_task(1, waiting_at="begin_loop")
        await client.begin_loop()
        after = scrape(coordinator)

    assert after.keys() == before.keys()
    expected = {
        ("jobs", "running"): 1,
        ("tasks", "synced"): 2,
        ("tasks", "lost"): 0,
        ("rounds_total",): 2,
        ("task_losses_total",): 1,
        ("task_rejoins_total",): 1,
        ("barrier_timeouts_total",): 1,
        ("longest_wait_seconds",): 0,
        ("barrier_wait_seconds_count", "begin_loop"): 2,
        ("barrier_wait_seconds_count", "setup"): 1,
        ("barrier_wait_seconds_count", "side"): 1,
        ("barrier_wait_seconds_count", "in_round"): 1,
        ("barrier_wait_seconds_bucket", "in_round", "0.3"): 0,
    }
    assert {key: after[key] for key in expected} == expected
    assert after["store_write_seconds_count",] > 0
    served = re.findall(r"# TYPE (coordsvc_\w+)", fetch(coordinator, "/metrics")[1])
    assert sorted(served) == sorted(re.findall(r"^\| `(coordsvc_\w+)", MANUAL, re.MULTILINE))


async def test_the_page_shows_who_waits_and_who_is_slow_and_users_text_stays_text(coordinator):
    def joining(task_id, job=HOSTILE):
        return connect(coordinator.address, job=job, task_id=task_id, num_tasks=2, max_tasks=3)

    async def arrive(client, call):
        arrival = asyncio.create_task(call)
        while not (await client.status()).tasks[client.task_id].waiting_at:
            pass
        return arrival

    async with joining(0) as quick, joining(1) as slow, joining(0, "another"):
        with suppress(ValueError):
            async with joining(2):
                raise ValueError(HOSTILE)
        for _ in range(2):
            arrival = await arrive(quick, quick.begin_loop())
            await asyncio.sleep(0.01)
            await asyncio.gather(arrival, slow.begin_loop())
        quick.report({HOSTILE: float("nan")}, step=4)
        arrival = await arrive(quick, quick.barrier(HOSTILE))
        listing = Page(fetch(coordinator, "/")[1])
        link = "?" + urlencode({"job": HOSTILE})
        page = Page(fetch(coordinator, f"/{link}")[1])
        slow.report({"compute_seconds": 1})
        quick.report({"compute_seconds": 3})
        await asyncio.gather(slow.status(), quick.status())
        paced = Page(fetch(coordinator, f"/{link}")[1])
        await asyncio.gather(arrival, slow.barrier(HOSTILE))

    assert [row[:2] for row in listing.rows[1:]] == [[SHOWN, "running"], ["another", "cold"]]
    assert link in listing.links
    header, *tasks = page.rows[:4]
    zero, one, two = (dict(zip(header, row, strict=True)) for row in tasks)
    assert (zero["waiting at"], zero["holding up"], zero[SHOWN]) == (SHOWN, "", "nan")
    assert (one["waiting at"], one["holding up"]) == ("", SHOWN)
    assert (two["state"], two["last error"]) == ("failed", f"ValueError: {SHOWN}")
    assert page.rows[4][1] == "behind the first, each round"
    assert page.rows[5][0] == "1"
    assert paced.rows[5:7] == [["0", "3.0s", ""], ["1", "1.0s", ""]]
    status, missing = fetch(coordinator, f"/{link}x")
    assert status == 404
    for each in (listing, page, Page(missing)):
        assert "img" not in each.tags
        assert SHOWN in each.text
    assert {fetch(coordinator, f"/{each.removeprefix('./')}")[0] for each in page.links} == {200}


async def test_the_page_shows_a_join_in_the_background(coordinator):
    job = {"job": "job", "num_tasks": 1, "max_tasks": 2}
    async with (
        connect(coordinator.address, task_id=0, **job) as member,
        connect(coordinator.address, task_id=1, **job) as joiner,
    ):
        await member.begin_loop(step=7)
        for step in (4, float("nan"), float("inf"), -1):  # Only a step counts.
            joiner.report({f"coordsvc.joining/{HOSTILE}": step})
        while not (await joiner.status()).tasks[1].joining:
            pass
        page = Page(fetch(coordinator, "/")[1])
    assert f"unsynced {SHOWN}, 3 steps behind" in page.rows[2]
    assert "img" not in page.tags


def test_bad_and_idle_requests_harm_nobody(coordinator):
    def connection():
        return socket.create_connection(("127.0.0.1", coordinator.http_port), PATIENCE)

    assert fetch(coordinator, "/", "DELETE")[0] == 405
    assert fetch(coordinator, "/", "HEAD") == (200, "")
    for path in ("/../routes.py", "/?job=%ff%00", "/?job=" + "x" * 2000):
        assert fetch(coordinator, path)[0] == 404
    # It sends no more than will be read, or the reset could overtake the answer.
    too_long = b"GET / HTTP/1.1\r\nA: ".ljust(limits.MAX_HTTP_REQUEST_BYTES + 1, b"a")
    for request, status in (
        (b"PRI * HTTP/2.0\r\n\r\n", b"405"),
        (b"\x16\x03\r\n\r\n", b"400"),
        (too_long, b"431"),
    ):
        with connection() as caller:
            caller.sendall(request)
            assert caller.recv(12) == b"HTTP/1.1 " + status
    with ExitStack() as stack:
        idle = [stack.enter_context(connection()) for _ in range(limits.MAX_HTTP_CONNECTIONS + 9)]
        assert "No job has connected yet" in fetch(coordinator, "/")[1]
        with suppress(ConnectionResetError):
            assert idle[0].recv(1) == b""
        coordinator.process.signal(signal.SIGTERM)
        coordinator.process.succeeds()
    assert "Traceback" not in coordinator.process.err


def test_a_port_that_is_taken_is_an_error(coordinator, cli):
    same = free_address()
    for flags, complaint in [
        (("127.0.0.1:0", f"127.0.0.1:{coordinator.http_port}"), "is already in use"),
        ((same, same), "--listen and --http-listen have the same port"),
    ]:
        second = cli("serve", "--listen", flags[0], "--http-listen", flags[1])
        assert second.wait() == 1
        assert re.fullmatch(f"coordsvc serve: .*{complaint}.*\n", second.err)


def test_the_json_log(cli):
    server = cli("serve", "--listen", "127.0.0.1:0", "--store", "memory", "--log-format", "JSON")
    address = server.expect(r'listening on ([^"]+)')[1]
    with suppress(ValueError), connect_sync(address, job=HOSTILE, task_id=0, num_tasks=1) as client:
        client.begin_loop()
        raise ValueError(HOSTILE)
    server.expect('"failed"')
    server.signal(signal.SIGTERM)
    server.succeeds()
    assert all(line.isascii() and line.isprintable() for line in server.err.splitlines())
    entries = [json.loads(line) for line in server.err.splitlines()]
    assert [each["event"] for each in entries] == [
        "server",
        "server",
        "joined",
        "started",
        "failed",
        "server",
    ]
    assert re.fullmatch(r"\d{4}-.*T.*\+00:00", entries[4].pop("time"))
    assert entries[4] == {
        "level": "warning",
        "event": "failed",
        "message": f"task 0 failed: ValueError: {HOSTILE}",
        "job": HOSTILE,
        "task": 0,
    }


def test_the_manual_lists_every_event():
    source = "".join(path.read_text() for path in (ROOT / "coordsvc" / "core").rglob("*.py"))
    events = set(re.findall(r'\.log\(\s*"(\w+)"', source))
    rows = MANUAL.partition("| `event` |")[2].splitlines()[2:]
    assert events | {"server"} == {n for row in rows for n in re.findall(r"\w+", row.split("|")[1])}
