import uuid

import dask.config
import pytest

from dfisher.storage.filesystems import TIMEOUT_KEY


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def short_timeout():
    with dask.config.set({TIMEOUT_KEY: 0.05}):
        yield
