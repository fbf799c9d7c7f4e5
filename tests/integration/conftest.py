import json
import shutil

import pytest

from support.cli import OBJDISC, invoke_cli
from support.faults import FaultInjector
from support.processes import run_and_list_listeners, trace_file_opens
from support.runs import IN_PROCESS, FinishedRun, write_run_inputs

CLUSTER_COUNT = 70  # two groups of heads


def make_tiny_settings(backbone, step_count):
    return {
        "trunk": backbone,
        "base": {"mosaics": [1], "min_steps": step_count, "epochs": 1},
        "extract": {"regions_per_image": 8, "min_score": 0},
        "detect": {"regions_per_image": 12, "min_score": 0},
        "cluster": {"count": CLUSTER_COUNT},
    }


@pytest.fixture(scope="session")
def completed_run(tmp_path_factory, tiny_backbone):
    """An in-process run with a briefly trained generator. One labeled and one unlabeled image do not decode."""
    directory = tmp_path_factory.mktemp("completed")
    options = write_run_inputs(directory, make_tiny_settings(tiny_backbone, step_count=16) | IN_PROCESS, 6, 34, 4)
    (directory / "discovery/999.jpg").write_text("not an image")
    (directory / "labeled/empty.jpg").write_bytes(b"")
    labels = json.loads((directory / "labeled/labels.json").read_text())
    labels["images"].append({"id": 99, "file_name": "empty.jpg"})
    labels["annotations"].append(labels["annotations"][0] | {"image_id": 99})
    (directory / "labeled/labels.json").write_text(json.dumps(labels))
    return FinishedRun(directory, directory / "run", options, invoke_cli("run", *options, "--out", directory / "run"))


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory, tiny_backbone):
    """A run on Ray without faults, with opened files and listening sockets recorded. One image does not decode."""
    directory = tmp_path_factory.mktemp("reference")
    settings = make_tiny_settings(tiny_backbone, step_count=30) | {"resources": {"checkpoint_seconds": 0}}
    options = write_run_inputs(directory, settings, labeled_count=8, discovery_count=48, heldout_count=6)
    (directory / "discovery/45.jpg").write_text("not an image")
    for name in ("discovery", "heldout"):  # where a careless reader would find them
        shutil.copy(directory / f"truth/{name}.json", directory / name / "annotations.json")
    # A local run must override the interface that a user has set for a cluster. Gloo would fail on this one.
    environment = trace_file_opens(directory) | {"GLOO_SOCKET_IFNAME": "absent0"}
    output, listeners = run_and_list_listeners(*OBJDISC, "run", *options, "--out", directory / "run", **environment)
    (directory / "listeners.json").write_text(json.dumps(listeners))
    return FinishedRun(directory, directory / "run", options, output)


@pytest.fixture
def faults(tmp_path):
    return FaultInjector(tmp_path / "faults")
