"""Start a job's workers, on this machine or on Ray, and restart those that fail."""

import argparse
import logging
import secrets
import shlex
import signal
from dataclasses import replace
from fractions import Fraction

from coordsvc.background import alongside
from coordsvc.cli import access, credentials, jax_flags, options, server_flags
from coordsvc.cli.run_plan import plan_of
from coordsvc.cli.terminal import log_to_stderr
from coordsvc.launch import Launcher, Plan, StartError
from coordsvc.launch.launcher import WARNINGS
from coordsvc.launch.ray.connection import parse_resources, ray_cluster
from coordsvc.launch.site import Site
from coordsvc.output import drain
from coordsvc.relay import Relay
from coordsvc.server import Server, run_event_loop
from coordsvc.server.access.guard import Access
from coordsvc_proto.checks import Invalid
from coordsvc_proto.net.address import Address, parse_addresses
from coordsvc_proto.net.credentials import Credentials

_log = logging.getLogger("coordsvc.launcher")

_ANY_PORT = "127.0.0.1:0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n WORKERS [options] -- PROGRAM [ARGUMENT ...]"
    positive, natural = options.whole_number(1), options.whole_number(0)
    add = parser.add_argument
    add("-n", dest="workers", type=positive, help="how many workers to start here")
    add("--address", help="a running coordinator to use (default: start one for this job)")
    add("--job", help="the job's name (default: a new one)")
    add("--min-tasks", type=positive, metavar="M", help=options.MIN_TASKS_HELP)
    add("--max-tasks", type=positive, metavar="M", help="the most that may join (default: all)")
    add("--group-size", type=positive, metavar="K", help=options.GROUP_SIZE_HELP)
    add(
        "--servers",
        type=positive,
        metavar="S",
        help="tasks below S are the servers of train_ps, and get no accelerator",
    )
    add(
        "--max-restarts",
        type=natural,
        metavar="K",
        help="for each worker, in all (default: ten in a row with no step, preemptions aside)",
    )
    add(
        "--hang-timeout",
        type=options.seconds,
        default=Plan.hang_timeout,
        metavar="SECONDS",
        help="restart a worker that lives this long out of the job, or 0 (default: %(default)g)",
    )
    add(
        "--gpus-per-worker",
        type=_gpu_count,
        metavar="N",
        help="divide the visible GPUs; a fraction, such as 0.5 or 1/3, shares one",
    )
    add("--strict", action="store_true", help="exit with 1 if a worker fails after the job's end")
    add(
        "--stop-timeout",
        type=options.seconds,
        default=Plan.stop_timeout,
        metavar="SECONDS",
        help="from asking a worker to stop until SIGKILL (default: %(default)g)",
    )
    add = parser.add_argument_group("one launcher a host").add_argument
    add("--first-task", type=natural, metavar="ID", help="the first id here (default: a free one)")
    add("--num-tasks", type=positive, metavar="N", help="the size of the whole job (default: -n)")
    add("--relay", action="store_true", help="let the workers here share one stream to --address")
    add = parser.add_argument_group("on a Ray cluster").add_argument
    add("--ray", metavar="ADDRESS", help="run the workers there: its head's host:port, or auto")
    add("--ray-resources", metavar="NAME=AMOUNT,...", help="for each worker (default: CPU=1)")
    server_flags.add(parser.add_argument_group("without --address"), _ANY_PORT)
    jax_flags.add_to_run(parser)
    credentials.add_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(beside_workers=True)
    for number in WARNINGS:  # Or one that came before the workers, or after them, would be fatal.
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda *_: None)
    return launch(arguments)


def launch(arguments: argparse.Namespace) -> int:
    try:
        return _launch(arguments)
    finally:
        drain()


def _launch(arguments: argparse.Namespace) -> int:
    if arguments.relay and arguments.address is None:
        raise Invalid("--relay needs a coordinator to relay to; give its --address")
    if arguments.address is not None and (flags := server_flags.given(arguments)):
        raise Invalid(f"{flags[0]} has no effect with --address; give it to coordsvc serve")
    if arguments.relay and arguments.ray is not None:
        raise Invalid("--relay serves this machine alone; with --ray, leave it out")
    if arguments.ray is None:
        if arguments.ray_resources is not None:
            raise Invalid("--ray-resources has no effect without --ray; give that too")
        return _run(arguments, plan_of(arguments))
    if arguments.gpus_per_worker is not None:
        raise Invalid("--gpus-per-worker serves this machine alone; give --ray-resources GPU=N")
    if arguments.jax:
        raise Invalid(
            "--jax serves this machine alone; with --ray, leave it out, and start JAX with "
            "coordsvc_client.jax.distributed"
        )
    resources = {} if arguments.ray_resources is None else parse_resources(arguments.ray_resources)
    plan = plan_of(arguments)
    with ray_cluster(arguments.ray, resources) as site:
        return _run(arguments, plan, site, site.host)


def _run(
    arguments: argparse.Namespace, plan: Plan, site: Site | None = None, host: str | None = None
) -> int:
    """`host` is where workers reach this machine, if they run on others."""
    jax = jax_flags.of_run(arguments, plan)
    if arguments.address is None:
        listen = _ANY_PORT if host is None else str(Address(host, 0))
        with access.with_a_token(plan.credentials) as (shown, token_flags):
            allowed = access.of_embedded(shown)
            server = server_flags.make_server(arguments, listen, allowed, jax=jax)
            plan = replace(plan, credentials=shown)
            flags = token_flags or credentials.given_flags(arguments, "token")
            flags += credentials.given_flags(arguments, "tls")
            return run_event_loop(_run_embedded(server, plan, flags, site, host))
    addresses = parse_addresses(arguments.address, "--address")
    _announce(plan, ",".join(map(str, addresses)), credentials.given_flags(arguments))
    if arguments.relay:
        return run_event_loop(_run_behind_a_relay(plan, addresses))
    return run_event_loop(Launcher(plan, addresses, site=site).run())


async def _run_behind_a_relay(plan: Plan, addresses: list[Address]) -> int:
    """The workers die with this process, so they need no other address than its relay's."""
    upward = plan.credentials
    # It has no TLS on loopback, so a token keeps other users from borrowing our certificate.
    token = upward.token or (secrets.token_hex(32) if upward.tls else None)
    async with Relay(Address("127.0.0.1", 0), addresses, Access(token), upward) as relay:
        plan = replace(plan, relay=(relay.address, Credentials(token)))
        return await relay.run_until(Launcher(plan, addresses).run())


async def _run_embedded(
    server: Server, plan: Plan, access_flags: list[str], site: Site | None, host: str | None
) -> int:
    async with server:
        plan = replace(plan, jax_address=server.local_jax_address)
        address = server.local_address
        if host is not None and address != server.address:  # It listens on every interface.
            address = address._replace(host=host)
        _announce(plan, str(address), access_flags)
        async with alongside(_refuse_an_old_jax(server)):
            return await server.run_until(Launcher(plan, [address], site=site).run())


async def _refuse_an_old_jax(server: Server) -> None:
    """No restart would help."""
    raise StartError(await server.jax_refusal())


def _announce(plan: Plan, address: str, access_flags: list[str]) -> None:
    watch = ["coordsvc", "status", plan.job, "--address", address, *access_flags, "--watch"]
    _log.info("to follow the job: %s", shlex.join(watch))


def _gpu_count(text: str) -> Fraction:
    try:
        count = Fraction(text.strip()) if "e" not in text.lower() else Fraction(0)
    except (ValueError, ZeroDivisionError):
        count = Fraction(0)
    if count <= 0 or (count > 1 and count.denominator > 1):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a whole number of GPUs nor a part of one, such as 0.5 or 1/3"
        )
    return count
