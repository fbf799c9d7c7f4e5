import pytest

from objdisc.evaluation.ground_truth import GroundTruth
from support.builders import make_coco, save_json


@pytest.fixture(scope="session")
def make_ground_truth(tmp_path_factory):
    """A function that takes the arguments of `make_coco`, and reads the result back from a file."""

    def make(objects, **options):
        path = tmp_path_factory.mktemp("ground-truth") / "truth.json"
        return GroundTruth.read(save_json(path, make_coco(objects, **options)))

    return make
