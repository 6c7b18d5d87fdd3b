"""Where checkpoints can be: under any path, on any mount, at a URL."""

import errno
import os
import socket
import uuid
from pathlib import Path

import fsspec
import jax.numpy as jnp
import pytest

from coordsvc_client import InvalidRequest
from coordsvc_client.jax import Checkpoints
from coordsvc_client.jax._checkpoint.folders import LocalFolder
from tests.integration.training.checkpoints.support import (
    files_in,
    recording,
    save,
    steps_in,
)
from tests.integration.training.team import ZERO, counted

NAMES = [
    "hidden=[64,64]",
    "a\\b\\",
    "*?{x}#%41 ",
    "gs:/b",
    "x.__lock",
    "~nobody-at-all",
    "é\n\udcff",
]


async def trains_and_resumes(team, checkpoints):
    ran = []
    for steps in (2, 3, 4):
        finals = await team(1).run(ZERO, recording(ran), steps, checkpoints=checkpoints)
        assert finals == [counted(steps)]
    assert (ran, checkpoints.all_steps()) == ([0, 1, 2, 3], [3, 4])


@pytest.mark.parametrize("name", NAMES)
async def test_any_path_works_also_as_the_working_directory(team, tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / name)
    await trains_and_resumes(team, Checkpoints(name, keep=2))
    assert steps_in(tmp_path / name / name) == [3, 4]
    assert all(
        each.startswith(f"{name}/{name}/step-".replace("//", "/")) for each in files_in(tmp_path)
    )


@pytest.mark.parametrize("path", ["/gs/bucket/run", "/s3/bucket", "/runs/s3://x", "file:///runs"])
def test_a_local_path_is_never_taken_for_a_url(path):
    assert Checkpoints(path)._directory == LocalFolder(Path(path.removeprefix("file://")))


@pytest.mark.parametrize("uploading", [False, True])
async def test_a_mount_that_cannot_rename_works(team, local, bucket, no_rename, caplog, uploading):
    await trains_and_resumes(
        team, Checkpoints(local, keep=2, **bucket.hooks() if uploading else {})
    )
    assert no_rename
    assert (steps_in(local), list(local.glob("drafts/*")), caplog.messages) == ([3, 4], [], [])


def test_a_mount_that_renames_only_small_folders_works(local, monkeypatch):
    rename, refused = os.rename, []

    def limited(old, new):
        if len(files_in(Path(old))) > 2:
            refused.append(old)
            raise OSError(errno.EMFILE, "Too many open files")
        rename(old, new)

    monkeypatch.setattr(os, "rename", limited)
    save(Checkpoints(local), 1)
    assert refused
    assert (Checkpoints(local).restore(ZERO), list(local.glob("drafts/*"))) == ((counted(1), 1), [])


@pytest.mark.parametrize("uploading", [False, True])
async def test_a_url_works(team, bucket, caplog, uploading):
    url = f"memory://{uuid.uuid4()}/run[1]"
    await trains_and_resumes(team, Checkpoints(url, keep=2, **bucket.hooks() if uploading else {}))
    files = fsspec.filesystem("memory").find(url)
    assert {name.split("/")[3] for name in files} == {"step-3", "step-4"}
    assert (bucket.steps(), caplog.messages) == ([3, 4] if uploading else [], [])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"directory": Path("gs://bucket/run")}, "is a local path; for a URL, pass a str"),
        ({"directory": "memory://"}, "names no bucket or folder"),
        ({"directory": "a\0b"}, "directory must be a path or a URL"),
        ({"initial": 5}, "initial must be a path or a URL"),
        ({"storage_options": "secret"}, "storage_options must be a dict, not a str$"),
    ],
)
def test_bad_places(options, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        Checkpoints(**{"directory": "unused", **options})


def test_a_url_s_password_is_not_shown():
    assert "'ftp://me@127.0.0.1:1/run'" in repr(Checkpoints("ftp://me:secret@127.0.0.1:1/run"))


UNDER_JAX_DISTRIBUTED = """
import sys
import jax
rank, service, home = int(sys.argv[1]), sys.argv[2], sys.argv[3]
jax.distributed.initialize(
    service, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=service
)
jax.config.update("jax_transfer_guard", "disallow")
import numpy as np
from coordsvc_client.jax import Checkpoints

one = jax.device_put(np.ones(3, np.float32))
checkpoints = Checkpoints(f"{home}/run")
if rank:  # The first process takes no part, and must not be waited for.
    state, step = checkpoints.restore({"w": one})
    print("result:", jax.device_get(state["w"]), step, checkpoints.export(f"{home}/export"))
input()
"""


@pytest.mark.slow
def test_a_process_of_jax_distributed_restores_and_exports_alone(tmp_path, python):
    save(Checkpoints(tmp_path / "run"), 5, {"w": jnp.full(3, 14, "float32")})
    with socket.create_server(("127.0.0.1", 0)) as spare:
        service = f"127.0.0.1:{spare.getsockname()[1]}"
    processes = [python("-c", UNDER_JAX_DISTRIBUTED, rank, service, tmp_path) for rank in (0, 1)]
    processes[1].expect(r"result: \[14. 14. 14.\] 5 5")


def test_a_scheme_may_have_any_case(local):
    assert repr(Checkpoints("MEMORY://Run")).startswith("Checkpoints('memory://Run'")
    for url in (f"FILE://{local}", f"file://localhost{local}"):
        assert repr(Checkpoints(url)) == repr(Checkpoints(local))
