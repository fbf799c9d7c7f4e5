import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from objdisc.progress import ignore_progress
from objdisc.report.builder import get_report_path, update_report, write_report
from objdisc.report.scores import ScoringInputs
from objdisc.report.summary import build_report_summary, format_data_script
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.storage.parquet import read_table, write_table
from objdisc.structures.regions import AssignedRegions
from objdisc.workflows.update import rewrite_report

# Release 0.6.0 wrote these values for the golden run.
ASSET_DIRECTORY = "report/clusters-90051decc7e3a1a6"
GENERATOR_TAG = '<meta name="generator" content="objdisc a30c9a564c3ca155">'


def read_portable_summary(asset_directory):
    """Read the cached summary without values that depend on the CPU or on libraries, and without unused sheets."""
    summary = json.loads((asset_directory / "done.json").read_text())
    summary["files"] = [name for name in summary["files"] if "scenes" not in name]
    for cluster in summary["clusters"]:
        cluster["place"] = len(cluster["place"])
        cluster.pop("scenes", None)
    return summary


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image, dtype=float)


def test_update_report_keeps_page_of_release_0_6(golden_run, reporter):
    expected = get_report_path(golden_run).read_bytes()

    update_report(RunDirectory(golden_run), reporter)

    assert get_report_path(golden_run).read_bytes() == expected
    assert reporter.task_names == []


def test_missing_page_is_rendered_from_assets_of_release_0_6(golden_run, reporter):
    get_report_path(golden_run).unlink()

    update_report(RunDirectory(golden_run), reporter)

    assert GENERATOR_TAG in get_report_path(golden_run).read_text()
    assert reporter.task_names == ["previews"]


def test_damaged_assets_are_rebuilt_as_release_0_6_built_them(golden_run, reporter, tmp_path):
    actual_directory = golden_run / ASSET_DIRECTORY
    expected_directory = shutil.copytree(actual_directory, tmp_path / "expected")
    (actual_directory / "3-crops.jpg").unlink()

    update_report(RunDirectory(golden_run), reporter)

    assert reporter.task_names == ["report", "previews"]
    assert read_portable_summary(actual_directory) == read_portable_summary(expected_directory)
    details_text = (expected_directory / "names.js").read_text().removeprefix("namesLoaded(").removesuffix(");\n")
    assert (actual_directory / "names.js").read_text() == format_data_script("namesLoaded", json.loads(details_text))
    for path in expected_directory.glob("*-crops.jpg"):
        assert np.abs(read_pixels(actual_directory / path.name) - read_pixels(path)).mean() < 1, path.name


@pytest.mark.parametrize("pattern", ["images-*/3.jpg", "regions-*/regions.js"])
def test_update_report_restores_missing_asset(golden_run, reporter, pattern):
    write_report(RunDirectory(golden_run), reporter)
    (path,) = golden_run.glob(f"report/{pattern}")
    expected = path.read_bytes()
    path.unlink()

    update_report(RunDirectory(golden_run), reporter)

    assert path.read_bytes() == expected


def test_report_of_release_0_6_is_rewritten_without_its_images(golden_run, reporter):
    record = json.loads((golden_run / "run.json").read_text())
    record["inputs"]["images"] = str(golden_run / "missing")
    (golden_run / "run.json").write_text(json.dumps(record))

    write_report(RunDirectory(golden_run), reporter)

    assert sorted(path.name.partition("-")[0] for path in golden_run.glob("report/*/")) == ["clusters", "regions"]


def test_missing_ground_truth_is_explained_until_scores_are_removed(golden_run, reporter, tmp_path):
    ScoringInputs(truth_path=str(tmp_path / "moved.json")).write(golden_run)

    write_report(RunDirectory(golden_run), reporter)
    assert re.search("could not be computed again: .*moved.json", get_report_path(golden_run).read_text())

    rewrite_report(golden_run, reporter)
    assert 'href="#scores"' not in get_report_path(golden_run).read_text()


def test_write_report_removes_only_stale_generated_assets(golden_run, reporter):
    stale_directory = shutil.copytree(golden_run / ASSET_DIRECTORY, golden_run / "report/clusters-0123456789abcdef")
    user_directory = shutil.copytree(stale_directory, golden_run / "report/clusters-backup")

    write_report(RunDirectory(golden_run), reporter)

    assert not stale_directory.exists()
    assert user_directory.exists()
    assert (golden_run / ASSET_DIRECTORY).exists()


def test_write_report_backs_up_user_page(golden_run, reporter):
    get_report_path(golden_run).write_text("user page")

    write_report(RunDirectory(golden_run), reporter)

    assert [path.read_text() for path in golden_run.glob("stages/kept-*/report/index.html")] == ["user page"]
    assert GENERATOR_TAG in get_report_path(golden_run).read_text()


def test_run_without_results_loses_only_generated_page(golden_run, reporter):
    record = json.loads((golden_run / "run.json").read_text())
    del record["stages"]["reduce"]
    (golden_run / "run.json").write_text(json.dumps(record))

    update_report(RunDirectory(golden_run), reporter)
    assert not get_report_path(golden_run).exists()

    get_report_path(golden_run).write_text("user page")
    update_report(RunDirectory(golden_run), reporter)
    assert get_report_path(golden_run).read_text() == "user page"


def test_summary_without_class_predictions_has_no_nearest_known_class(golden_run, tmp_path):
    run = CompletedRun.load(golden_run)
    clusters = run.open_cluster_store()
    group_path = clusters.directory.path / "group-000000.parquet"
    write_table(group_path, replace(read_table(group_path, AssignedRegions), known=None))

    summary = build_report_summary(clusters, run.locate_images(), [], tmp_path / "assets", ignore_progress)

    assert [cluster.nearest_known_class for cluster in summary.clusters] == [None] * 9
    assert sorted(cluster_id for group in summary.groups for cluster_id in group.cluster_ids) == list(range(9))
