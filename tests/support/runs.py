"""Inputs for whole runs on synthetic images, and readers of their outputs."""

import json
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess

from objdisc.data.synthetic import write_synthetic_dataset
from support.builders import save_json

PROJECT_DIRECTORY = Path(__file__).parents[2]
CSV_NAMES = ("discovery.csv", "detection.csv")
STAGE_NAMES = ["base", "extract", "cluster", "train", "detect", "reduce"]
SELF_SUPERVISED = {"preset": "self_supervised"}
IN_PROCESS = {"resources": {"executor": "local"}}


@dataclass(frozen=True)
class FinishedRun:
    data_directory: Path
    path: Path
    options: list  # of `objdisc run`, without --out
    output: CompletedProcess


def write_run_inputs(directory, settings, labeled_count=12, discovery_count=40, heldout_count=6):
    """Write a synthetic data set and a settings file, and return the options of a run on them, without --out.

    The preset is `self_supervised` unless `settings` name one, because it needs no second model.
    """
    settings = SELF_SUPERVISED | settings
    write_synthetic_dataset(directory, labeled_count, discovery_count, heldout_count)
    options = ["--images", directory / "discovery", "--config", save_json(directory / "settings.json", settings)]
    if labeled_count:
        options += ["--labeled", directory / "labeled"]
    if heldout_count:
        options += ["--heldout", directory / "heldout"]
    return options


def read_record(run_path):
    return json.loads((run_path / "run.json").read_bytes())


def read_csvs(run_path):
    return [(run_path / name).read_bytes() for name in CSV_NAMES]


def get_stage_path(run_path, stage_name):
    return run_path / read_record(run_path)["stages"][stage_name]["folder"]


def list_reused_stages(output):
    """Return the stages that a command reported as already done."""
    return [line.split()[0] for line in output.stderr.splitlines() if "already done" in line]
