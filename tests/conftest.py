import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from objdisc.storage.paths import parse_path
from support.golden import extract_golden, extract_golden_images

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_directory():
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("needs the real data in ../shared")
    return directory


@pytest.fixture(scope="session")
def s3_server():
    from support.servers import start_s3_server

    with start_s3_server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3_server):
    import boto3

    name = uuid.uuid4().hex
    boto3.client("s3").create_bucket(Bucket=name)
    yield parse_path(f"s3://{name}")
    s3_server.should_fail = lambda method, path: False


@pytest.fixture(params=["disk", "s3"])
def storage_directory(request):
    """An empty directory, on a disk and in object storage."""
    return request.getfixturevalue("tmp_path" if request.param == "disk" else "bucket") / "directory"


@pytest.fixture(scope="session")
def golden_images():
    """The directory of the golden runs' images: labeled/, discovery/, heldout/, more/discovery/ and truth/."""
    return extract_golden_images()


@pytest.fixture
def golden_run(golden_images, tmp_path):
    """A copy of a run that release 0.6.0 made and reviewed."""
    return extract_golden("run-2", tmp_path / "run")


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """The `trunk` settings of a small ViT with random weights."""
    from support.backbones import write_tiny_backbone

    return write_tiny_backbone(tmp_path_factory.mktemp("backbone") / "tiny.safetensors")
