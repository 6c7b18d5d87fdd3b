"""Run a program under a seeded schedule of faults, and check the guarantees."""

import argparse
import asyncio
import json
import math
import secrets
import shlex
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from coordsvc.chaos.campaign import Campaign, Terms
from coordsvc.chaos.check.verdict import Verdict
from coordsvc.chaos.inject.schedule import DATA_KINDS, KINDS, RELAY_KINDS, schedule
from coordsvc.chaos.record import history_file
from coordsvc.chaos.report.shell import pasteable
from coordsvc.chaos.report.timeline import write_timeline
from coordsvc.chaos.rig import Rig
from coordsvc.cli import options
from coordsvc.cli.run_plan import check_groups
from coordsvc.cli.terminal import table
from coordsvc.core import Timing
from coordsvc.launch import Plan, StartError
from coordsvc.launch.gpus import share_gpus
from coordsvc.output import drain, write_whole
from coordsvc.server import run_event_loop
from coordsvc.text import flag, printable
from coordsvc_proto import checks
from coordsvc_proto.checks import Invalid

_TIMEOUTS = {
    "reconnect_grace": Timing().reconnect_grace,
    "heartbeat_timeout": 4.0,  # Less than serve's, so that more pauses fit in a run.
    "join_timeout": Timing().join_timeout,
}
_DEFAULTS: dict[str, object] = {
    "group_size": 1,
    "min_tasks": None,
    "servers": None,
    "interval": 4.0,
    "relays": None,
    "faults": None,
    "max_faults": None,
    "recover_every": 10,
    "patience": 120.0,
    **_TIMEOUTS,
}
_SHORTEST_INTERVAL = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n WORKERS [options] -- PROGRAM [ARGUMENT ...]"
    parser.set_defaults(**_DEFAULTS)
    positive, add = options.whole_number(1), parser.add_argument
    add_seconds = partial(add, type=options.seconds, metavar="SECONDS")
    add("-n", dest="workers", type=positive, help="how many workers to start")
    add("--min-tasks", type=positive, metavar="M", help=options.MIN_TASKS_HELP)
    add("--group-size", type=positive, metavar="K", help=options.GROUP_SIZE_HELP)
    add("--servers", type=positive, metavar="S", help="tasks below S are the servers of train_ps")
    add("--seed", type=options.whole_number(0), help="chooses the faults (default: a new one)")
    add_seconds("--duration", default=60.0, help="of the faults (default: %(default)g)")
    add_seconds("--interval", help="between faults, on average (default: %(default)g)")
    add("--relays", type=positive, metavar="K", help="put the workers behind that many relays")
    kinds = f"{', '.join(KINDS)}; with --relays, also {', '.join(RELAY_KINDS)}"
    more = f"{', '.join(DATA_KINDS)} strike the workers' data links, and 'all' is every kind"
    add("--faults", type=_kinds, metavar="KIND,...", help=f"(default: {kinds}); {more}")
    add("--max-faults", type=positive, metavar="K", help="stop once that many have fired")
    add(
        "--recover-every",
        type=positive,
        metavar="K",
        help="require progress after that many faults, too (default: %(default)s)",
    )
    add_seconds("--patience", help="for the start, and for progress (default: %(default)g)")
    add("--finish", action="store_true", help="after the faults, require the job to finish")
    add("--out", type=Path, metavar="DIRECTORY", help="for the run's files (default: a new one)")
    add("--json", action="store_true", help="print the verdict as JSON")
    add("--check", type=Path, metavar="HISTORY", help="run nothing, and judge a saved history")
    for name in _TIMEOUTS:
        add_seconds(flag(name), help="as for serve (default: %(default)g)")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    if arguments.check is not None:
        return _check(arguments)
    plan = _plan(arguments)
    if arguments.seed is None:
        arguments.seed = secrets.randbelow(1_000_000)
    directory = _make_directory(arguments.out)
    timeouts = {name: getattr(arguments, name) for name in _TIMEOUTS}
    with (directory / "output.log").open("wb") as log:
        rig = Rig(
            timeouts,
            lambda _, lines: write_whole(log.fileno(), lines),
            relays=arguments.relays or 0,
            proxies_data=any(each in DATA_KINDS for each in _chosen_kinds(arguments)),
        )
        rig.history.title = _repeat_command(arguments, plan)
        _say(f"seed {arguments.seed}; the workers' output goes to {log.name}")
        stopped_by = run_event_loop(_run(rig, _campaign(arguments, rig, plan)))
    history_file.save(rig.history, directory / "history.jsonl")
    has_peers = plan.num_tasks > plan.group_size
    has_links = has_peers and any(each.peer_wait for each in rig.history.operations)
    if has_links and arguments.faults is None:
        _say("no fault struck the data links between workers; add --faults all to include them")
    verdict = Verdict.of(rig.history)
    # The loop's handlers outlive it, and would swallow these while the verdict waits for a reader.
    for number in _stop_signals():
        signal.signal(number, signal.SIG_DFL)
    exit_status = _conclude(verdict, directory, arguments.json)
    return 128 + stopped_by if stopped_by else exit_status


def _check(arguments: argparse.Namespace) -> int:
    if arguments.command or arguments.workers:
        raise Invalid("--check runs nothing; leave out -n and the program")
    path = arguments.check / "history.jsonl" if arguments.check.is_dir() else arguments.check
    verdict = Verdict.of(history_file.load(path))
    return _conclude(verdict, arguments.out and _make_directory(arguments.out), arguments.json)


def _campaign(arguments: argparse.Namespace, rig: Rig, plan: Plan) -> Campaign:
    timing = (arguments.interval, arguments.reconnect_grace, arguments.heartbeat_timeout)
    terms = Terms(
        arguments.duration,
        arguments.max_faults or math.inf,
        arguments.recover_every,
        arguments.patience,
        arguments.finish,
    )
    faults = schedule(arguments.seed, _chosen_kinds(arguments), plan.num_tasks, *timing)
    return Campaign(rig, plan, faults, terms, _say)


async def _run(rig: Rig, campaign: Campaign) -> int | None:
    """Returns the signal that cut it short, if one did."""
    heard: list[int] = []

    async def work() -> None:
        await rig.open()
        await rig.background.run_until(campaign.run())

    def stop(number: int) -> None:
        heard.append(number)
        if working.cancel():
            rig.history.calm_since = None

    working = asyncio.create_task(work())  # noqa: TID251 (It is awaited below.)
    for number in _stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        with suppress(asyncio.CancelledError):
            await working
    finally:
        await rig.close()
    return heard[0] if heard else None


def _stop_signals() -> list[int]:
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    return [each for each in stops if signal.getsignal(each) is not signal.SIG_IGN]


def _conclude(verdict: Verdict, directory: Path | None, as_json: bool) -> int:
    report = json.dumps(verdict.as_json())
    lines = [verdict.headline, *verdict.findings()]
    if directory is not None:
        (directory / "verdict.json").write_text(report + "\n")
        timeline = directory / "timeline.html"
        write_timeline(timeline, verdict.history, verdict.figures, lines[0], lines[1:])
        lines.append(f"timeline: {timeline}")
    lines.append(f"to repeat: {pasteable(verdict.history.title)}")
    drain()  # The verdict comes after the log.
    if as_json:
        print(report)
    else:
        if len(rows := verdict.table()) > 1:
            print("", table(rows), "", sep="\n")
        print(*map(printable, lines), sep="\n")
    return int(verdict.result != "passed")


def _plan(arguments: argparse.Namespace) -> Plan:
    command = options.program(arguments)
    if not command or not arguments.workers:
        raise Invalid("give -n and a program, as in: coordsvc chaos -n 4 -- python train.py")
    checks.count(workers := arguments.workers, "-n", "MAX_TASKS")
    sizes = {"-n": workers, "--min-tasks": arguments.min_tasks}
    check_groups(group_size := arguments.group_size, arguments.servers, sizes)
    if (arguments.min_tasks or 1) > workers:
        raise Invalid(f"--min-tasks is more than -n; give {workers} or less")
    if (arguments.servers or 0) >= workers:
        raise Invalid(f"--servers leaves no worker among -n {workers}; start more tasks")
    if arguments.interval < _SHORTEST_INTERVAL:
        raise Invalid(f"--interval leaves no time for a fault; give {_SHORTEST_INTERVAL} or more")
    if (arguments.relays or 0) > workers:
        raise Invalid(f"--relays is more than -n; give {workers} or less")
    for kind in arguments.faults or ():
        if kind in RELAY_KINDS and not arguments.relays:
            raise Invalid(f"the fault {kind} needs relays; give --relays")
        if kind in DATA_KINDS and workers == group_size:
            ends = "groups" if group_size > 1 else "workers"
            raise Invalid(
                f"the fault {kind} needs a link between two {ends}; give -n {2 * workers} or more"
            )
    plan = Plan(command, "job", range(workers), workers, arguments.min_tasks)
    plan = replace(plan, servers=arguments.servers, group_size=group_size)
    return replace(plan, gpus=share_gpus(plan.gpu_users))


def _default_kinds(arguments: argparse.Namespace) -> tuple[str, ...]:
    """Another kind here would give every seed other faults than in earlier releases."""
    return KINDS + RELAY_KINDS if arguments.relays else KINDS


def _chosen_kinds(arguments: argparse.Namespace) -> tuple[str, ...]:
    given: tuple[str, ...] = arguments.faults or _default_kinds(arguments)
    if "all" in given:
        may_have_links = arguments.workers > arguments.group_size
        return _default_kinds(arguments) + (DATA_KINDS if may_have_links else ())
    return given


def _kinds(text: str) -> tuple[str, ...]:
    given = text.lower().replace("_", "-").replace(",", " ").split()
    known = (*KINDS, *RELAY_KINDS, *DATA_KINDS, "all")
    if unknown := [each for each in given or [text] if each not in known]:
        raise argparse.ArgumentTypeError(
            f"{unknown[0]!r} is no kind of fault; choose from {', '.join(known)}"
        )
    return tuple(each for each in known if each in given)


def _make_directory(given: Path | None) -> Path:
    try:
        if given is None:
            prefix = time.strftime("chaos-%Y%m%d-%H%M%S-")
            return Path(Path(tempfile.mkdtemp(prefix=prefix, dir=".")).name)
        given.mkdir(parents=True, exist_ok=True)
        if any(given.iterdir()):
            raise Invalid(f"--out {given} is not empty; name a new directory, or remove that one")
        with tempfile.TemporaryFile(dir=given):
            return given
    except OSError as error:
        where = given or "this directory"
        raise StartError(f"cannot write in {where}: {error.strerror}; give another --out") from None


def _repeat_command(arguments: argparse.Namespace, plan: Plan) -> str:
    words = ["coordsvc", "chaos", "-n", str(plan.num_tasks), "--seed", str(arguments.seed)]
    for name in ("duration", *_DEFAULTS):
        value = getattr(arguments, name)
        if name == "faults":
            # Not as "all", which a later release may add to.
            if (chosen := _chosen_kinds(arguments)) != _default_kinds(arguments):
                words += ["--faults", ",".join(chosen)]
        elif value != _DEFAULTS.get(name):
            words += [flag(name), str(value).removesuffix(".0")]
    return shlex.join([*words, *["--finish"] * arguments.finish, "--", *plan.command])


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
