import logging

import pytest

from coordsvc_client.jax._data_parallel.data_plane import DataPlane


@pytest.fixture
def blocking_copies(monkeypatch):
    """The task of each, but for those with which a cold job starts."""
    copy, made = DataPlane.copy, []

    async def noting(plane, *arguments):
        if not plane.round.cold:
            made.append(plane.endpoint.task_id)
        return await copy(plane, *arguments)

    monkeypatch.setattr(DataPlane, "copy", noting)
    return made


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "coordsvc_client.jax")
    return caplog
