"""What each path of the HTTP port answers."""

from importlib.resources import files
from urllib.parse import parse_qs

from prometheus_client import generate_latest

from coordsvc.server.engine import Engine, NotLeading
from coordsvc.server.leadership import Leadership
from coordsvc.server.web import page
from coordsvc.server.web.http import Response
from coordsvc_proto import admin
from coordsvc_proto.checks import Invalid
from coordsvc_proto.status import JobStatus

_HTML = "text/html; charset=utf-8"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
_ASSETS = {"/page.css": "text/css", "/page.js": "text/javascript"}


async def respond(leadership: Leadership, target: str) -> Response:
    path, _, query = target.partition("?")
    if path == "/metrics":
        return Response(200, generate_latest(leadership.metrics.registry), _PROMETHEUS)
    if path in _ASSETS:
        return Response(200, files(__package__).joinpath(path[1:]).read_bytes(), _ASSETS[path])
    if path != "/":
        return Response(404, b"there is nothing here; try / or /metrics\n")
    try:
        return await _page(leadership.engine, query)
    except NotLeading as state:
        return Response(503, f"{state}; ask the one that leads\n".encode())


async def _page(engine: Engine, query: str) -> Response:
    if names := parse_qs(query).get("job"):
        return await _job_page(engine, names[0])
    listing = await engine.ask(admin.ListJobsRequest())
    assert isinstance(listing, admin.JobList)
    if len(listing.jobs) == 1:
        return await _job_page(engine, listing.jobs[0].name)
    return Response(200, page.list_jobs(listing.jobs).encode(), _HTML)


async def _job_page(engine: Engine, name: str) -> Response:
    try:
        reply = await engine.ask(admin.GetJobRequest(name))
    except Invalid:
        reply = None
    if isinstance(reply, JobStatus):
        return Response(200, page.describe_job(reply).encode(), _HTML)
    return Response(404, page.no_such_job(name).encode(), _HTML)
