"""List the jobs, or show each task of one."""

import argparse
import json
import math
import sys
import time
from dataclasses import asdict
from typing import Any

from coordsvc.cli import options
from coordsvc.cli.status_text import describe_job, list_jobs
from coordsvc.text import printable
from coordsvc_client import AccessDenied, CoordinationError
from coordsvc_proto.admin import GetJobRequest, JobList, ListJobsRequest
from coordsvc_proto.status import JobStatus

_WATCH_INTERVAL = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", nargs="?")
    options.add_address(parser)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--watch", action="store_true", help="print it again every second")


def main(arguments: argparse.Namespace) -> int:
    if not arguments.watch:
        print(_snapshot(arguments))
        return 0
    clear = _CLEAR_SCREEN if sys.stdout.isatty() and not arguments.json else ""
    while True:
        try:
            print(clear + _snapshot(arguments), end="\n" if arguments.json else "\n\n", flush=True)
        except AccessDenied:
            raise
        except CoordinationError as error:  # The job or its coordinator may be yet to start.
            print(clear + printable(str(error)), file=sys.stderr, flush=True)
        time.sleep(_WATCH_INTERVAL)


def _snapshot(arguments: argparse.Namespace) -> str:
    if arguments.job is not None:
        job = options.ask_coordinator(arguments, GetJobRequest(arguments.job), JobStatus)
        return _to_json(job) if arguments.json else describe_job(job)
    listing = options.ask_coordinator(arguments, ListJobsRequest(), JobList)
    if arguments.json:
        return _to_json(listing)
    if len(listing.jobs) == 1:
        only = GetJobRequest(listing.jobs[0].name)
        return describe_job(options.ask_coordinator(arguments, only, JobStatus))
    return list_jobs(listing.jobs)


def _to_json(status: JobStatus | JobList) -> str:
    return json.dumps(_finite(asdict(status)), allow_nan=False)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "NaN", "Infinity", "-Infinity"."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return [_finite(each) for each in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
