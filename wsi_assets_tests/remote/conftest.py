import os
import shutil
import uuid

import pytest

from wsi_assets.operations import updating
from wsi_assets_tests.support.minio import Minio


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    pytest.importorskip("s3fs", reason="The extra 's3' is not installed.")
    if not shutil.which("minio"):
        pytest.skip("MinIO is not on the PATH. It is conda-forge's minio-server.")
    server = Minio(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        # A worker that earlier tests left warm lacks the credentials.
        updating.Workers().call(lambda added: os.environ.update(added), server.environment)
        yield server
    server.close()


@pytest.fixture
def minio(_server):
    """The server, running, with an empty `bucket`."""
    _server.start()
    _server.bucket, _server.before_download = f"lab-{uuid.uuid4().hex[:8]}", lambda name: None
    _server.files.mkdir(_server.bucket)
    _server.downloads.clear()
    _server.is_busy = lambda request: False
    return _server
