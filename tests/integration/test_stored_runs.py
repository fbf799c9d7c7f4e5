"""Runs that earlier releases stored: they open whole, and reviews and additions keep their cluster ids."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from objdisc import Detector
from objdisc.data.formats.submission import DETECTION_COLUMNS, read_submission_csv
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from support.builders import save_json
from support.cli import invoke_cli
from support.golden import GOLDEN_DIRECTORY, extract_golden
from support.runs import STAGE_NAMES, get_stage_path, list_reused_stages, read_csvs, read_record

GOLDEN_REVIEW = GOLDEN_DIRECTORY / "review-1.yaml"  # names 4, merges 5 into it, splits 0, rejects 2 and drops from 1
GOLDEN_SETTINGS = {
    "trunk": {"grid": 16},
    "extract": {"regions_per_image": 6},
    "detect": {"regions_per_image": 8},
    "cluster": {"count": 8},
}


@pytest.fixture
def run_options(golden_images, tmp_path):
    """The options with which the golden runs were made, and the in-process executor."""
    config = save_json(tmp_path / "settings.json", GOLDEN_SETTINGS | {"resources": {"executor": "local"}})
    return ["--images", golden_images / "discovery", "--heldout", golden_images / "heldout", "--config", config]


@pytest.fixture(scope="module")
def unreviewed_run(golden_images, tmp_path_factory):
    """The golden run before its review, without the review's stages. Tests must not modify it."""
    run_path = extract_golden("run-2", tmp_path_factory.mktemp("unreviewed") / "run")
    reviewed_directories = [result["folder"] for result in read_record(run_path)["stages"].values()][2:]
    invoke_cli("undo", run_path)
    for name in ("earlier", *reviewed_directories):
        shutil.rmtree(run_path / name)
    return run_path


@pytest.fixture(scope="module")
def reviewed_run(unreviewed_run, tmp_path_factory):
    """The same review, applied by today's code. Tests must not modify it."""
    run_path = shutil.copytree(unreviewed_run, tmp_path_factory.mktemp("reviewed") / "run")
    invoke_cli("review", run_path, GOLDEN_REVIEW)
    return run_path


def read_cluster_by_region(run_path):
    table = CompletedRun.load(run_path).discovery_table
    regions = zip(table.image_ids, map(tuple, table.boxes), strict=True)
    return dict(zip(regions, table.cluster_ids.tolist(), strict=True))


def list_stage_directories(run_path):
    return sorted(path.name for path in run_path.glob("stages/*/"))


@pytest.mark.parametrize("name", ["first-run", "run-1", "run-2"])
def test_record_is_written_back_with_the_new_name_of_its_preset(name, tmp_path):
    run = RunDirectory(extract_golden(name, tmp_path))
    expected = read_record(run.path)
    run.write_record(run.read_record())
    assert expected["settings"]["preset"] == "general"
    expected["settings"]["preset"] = "self_supervised"
    assert read_record(run.path) == expected | {"format": 4}


@pytest.mark.parametrize("name", ["first-run", "run-1", "run-2"])
def test_stored_run_is_exported_whole(name, golden_images, tmp_path):
    run_path = extract_golden(name, tmp_path)
    invoke_cli("export", run_path, "--format", "coco")
    annotations = json.loads((run_path / "export/coco.json").read_text())["annotations"]
    assert len(annotations) == len(read_csvs(run_path)[0].splitlines()) - 1 > 0
    assert all(0 < annotation["score"] <= 1 for annotation in annotations)
    assert invoke_cli("status", run_path).stdout.count("done in") == 6


def test_rerun_of_a_reviewed_run_redoes_no_stage(golden_run, run_options):
    expected = (
        read_csvs(golden_run),
        list_stage_directories(golden_run),
        (golden_run / "report/index.html").read_bytes(),
    )
    previous_record = read_record(golden_run)
    assert list_reused_stages(invoke_cli("run", *run_options, "--out", golden_run)) == STAGE_NAMES
    assert list_reused_stages(invoke_cli("review", golden_run, GOLDEN_REVIEW)) == STAGE_NAMES

    actual = (
        read_csvs(golden_run),
        list_stage_directories(golden_run),
        (golden_run / "report/index.html").read_bytes(),
    )
    assert actual == expected
    for key in ("stages", "decisions", "heldout_key", "earlier", "weights"):
        assert read_record(golden_run)[key] == previous_record[key]


def test_run_of_format_3_opens_whole_at_another_path(tmp_path):
    run_path = extract_golden("run-3", tmp_path) / "run"
    expected = read_csvs(run_path)
    assert list_reused_stages(invoke_cli("reduce", "--out", run_path)) == STAGE_NAMES
    assert read_csvs(run_path) == expected

    run = CompletedRun.load(run_path)
    assert {image.id for image in run.locate_images().available_images.values()} == {"99", *map(str, range(3, 16))}
    assert (run.detector_metadata.get_cluster_name(4), run.reduce_result.skipped_image_count) == ("nut", 2)


def test_run_of_format_4_keeps_its_moves_and_cut_offs(tmp_path):
    run_path = extract_golden("run-4", tmp_path) / "run"
    expected_clusters = read_cluster_by_region(run_path)

    invoke_cli("review", run_path, save_json(tmp_path / "review.json", {"names": {0: "nut"}}))

    assert read_cluster_by_region(run_path) == expected_clusters
    state = CompletedRun.load(run_path).record.review_state
    assert ([(move.cluster, move.to) for move in state.moved], state.min_scores) == ([(0, 1)], {2: 0.1})


def test_general_run_keeps_its_models_and_its_list_of_names(tmp_path):
    run_path = extract_golden("general-run", tmp_path) / "run"
    expected_clusters = read_cluster_by_region(run_path)
    expected = read_submission_csv(run_path / "detection.csv", DETECTION_COLUMNS)

    output = invoke_cli("review", run_path, save_json(tmp_path / "review.json", {"names": {0: "nut"}}))

    assert list_reused_stages(output) == STAGE_NAMES[:4]
    assert read_cluster_by_region(run_path) == expected_clusters
    detections = Detector.load(run_path)(tmp_path / "heldout.jpg", 0)
    assert detections.clusters[0] == expected.cluster_ids[0]
    np.testing.assert_allclose(detections.boxes[0], expected.boxes[0], atol=2)  # a CPU with bf16 rounds differently
    assert detections.scores[0] == pytest.approx(expected.scores[0], abs=0.03)


def test_rerun_of_an_unreviewed_run_redoes_no_stage(unreviewed_run, run_options, tmp_path):
    run_path = shutil.copytree(unreviewed_run, tmp_path / "run")
    assert list_reused_stages(invoke_cli("run", *run_options, "--out", run_path)) == STAGE_NAMES


def test_review_matches_that_of_release_0_6(reviewed_run, golden_run):
    assert read_csvs(reviewed_run)[0] == read_csvs(golden_run)[0]
    actual, expected = (
        read_submission_csv(path / "detection.csv", DETECTION_COLUMNS) for path in (reviewed_run, golden_run)
    )
    np.testing.assert_array_equal(actual.cluster_ids, expected.cluster_ids)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    assert read_record(reviewed_run)["decisions"] == read_record(golden_run)["decisions"]


def test_review_changes_only_the_clusters_that_it_names(unreviewed_run, reviewed_run):
    previous = read_cluster_by_region(unreviewed_run)
    current = read_cluster_by_region(reviewed_run)
    assert sorted(previous[region] for region in previous.keys() - current.keys() if previous[region] != 2) == [1]
    assert 2 not in current.values()
    moves = {(previous[region], cluster_id) for region, cluster_id in current.items() if cluster_id != previous[region]}
    assert moves == {(0, 8), (5, 4)}

    previous_heads, heads = (load_file(path / "detector/heads.safetensors") for path in (unreviewed_run, reviewed_run))
    changed_ids = {
        index for key in heads for index in range(8) if np.any(previous_heads[key][index] != heads[key][index])
    }
    assert changed_ids == {0, 1}
    assert read_csvs(reviewed_run / "earlier/1") == read_csvs(unreviewed_run)
    assert (reviewed_run / "earlier/1/report/index.html").read_bytes() == (
        unreviewed_run / "report/index.html"
    ).read_bytes()


def test_head_scores_a_dropped_region_lower(unreviewed_run, reviewed_run):
    clusters = CompletedRun.load(reviewed_run).open_cluster_store()
    (vector,) = clusters.read_projection().project_regions(clusters.read_dropped_regions())
    previous, current = (
        load_file(path / "detector/heads.safetensors")["weights"][1] for path in (unreviewed_run, reviewed_run)
    )
    assert current @ vector < previous @ vector


def test_detector_follows_the_review(reviewed_run, golden_images):
    detector = Detector.load(reviewed_run)
    cluster_ids = {int(index) for path in golden_images.glob("heldout/*.jpg") for index in detector(path, 0).clusters}
    assert detector.metadata.get_cluster_name(4) == "=nut"
    assert 4 in cluster_ids
    assert not {2, 5} & cluster_ids


@pytest.mark.parametrize("override", [{"cluster": {"count": 9}}, {"embedder": {"trunk": {"grid": 20}}}])
def test_setting_that_would_lose_the_review_is_refused(golden_run, override, tmp_path):
    expected = (read_csvs(golden_run), read_record(golden_run))
    config = save_json(tmp_path / "settings.json", override)
    assert (
        "would lose the review"
        in invoke_cli("cluster", "--out", golden_run, "--config", config, expect_success=False).stderr
    )
    assert (read_csvs(golden_run), read_record(golden_run)) == expected


def test_review_of_another_clustering_is_refused(golden_run, tmp_path):
    review = save_json(tmp_path / "review.json", {"run": "0123456789abcdef", "reject": [3]})
    assert "other clusters" in invoke_cli("review", golden_run, review, expect_success=False).stderr


def test_reviews_are_undone_one_at_a_time(golden_run, tmp_path):
    states = [(read_csvs(path), read_record(path) | {"format": 4}) for path in (golden_run, golden_run / "earlier/1")]
    output = invoke_cli("review", golden_run, save_json(tmp_path / "review.json", {"restore": [2]}))
    assert list_reused_stages(output) == STAGE_NAMES[:4]
    assert 2 in read_cluster_by_region(golden_run).values()
    for expected in states:
        expected[1]["settings"]["preset"] = "self_supervised"
        invoke_cli("undo", golden_run)
        assert (read_csvs(golden_run), read_record(golden_run)) == expected
    assert read_csvs(golden_run / "earlier/4") == states[0][0]
    assert "has had no review" in invoke_cli("undo", golden_run, expect_success=False).stderr


def test_run_of_format_1_can_be_reviewed(run_options, tmp_path):
    run_path = extract_golden("run-1", tmp_path / "run")
    record = read_record(run_path)
    record["settings"]["resources"]["executor"] = "local"  # it has no stored held-out regions
    save_json(run_path / "run.json", record)
    previous = read_cluster_by_region(run_path)
    output = invoke_cli("review", run_path, save_json(tmp_path / "review.json", {"merge": [[4, 5]], "split": {0: 2}}))

    assert list_reused_stages(output) == STAGE_NAMES[:2]
    current = read_cluster_by_region(run_path)
    assert current.keys() == previous.keys()
    assert {(previous[region], index) for region, index in current.items() if index != previous[region]} == {
        (0, 8),
        (5, 4),
    }


def test_run_of_release_0_1_can_be_reported_and_reviewed(golden_images, tmp_path):
    run_path = extract_golden("first-run", tmp_path / "run")
    # The archive omits these copies of the detector's files.
    for stage_name, name in [("base", "base"), ("cluster", "projection"), ("train", "heads-000000")]:
        source_path = run_path / f"detector/{name.partition('-')[0]}.safetensors"
        shutil.copy(source_path, get_stage_path(run_path, stage_name) / f"{name}.safetensors")
    record = read_record(run_path)
    record["settings"]["resources"]["executor"] = "local"
    save_json(run_path / "run.json", record)
    previous = read_cluster_by_region(run_path)

    invoke_cli("report", run_path)
    assert len(list(run_path.glob("report/*/*-crops.jpg"))) == 8
    invoke_cli("review", run_path, save_json(tmp_path / "review.json", {"merge": [[4, 5]], "split": {0: 2}}))
    current = read_cluster_by_region(run_path)
    assert current.keys() == previous.keys()
    moves = {(previous[region], index) for region, index in current.items() if index != previous[region]}
    assert moves == {(0, 8), (5, 4)}

    invoke_cli("add", run_path, golden_images / "more/discovery")
    assert current.items() < read_cluster_by_region(run_path).items()


def test_added_images_are_the_only_ones_extracted(golden_run, golden_images, run_options):
    invoke_cli("run", *run_options, "--out", golden_run)  # records the in-process executor
    previous = read_cluster_by_region(golden_run)
    heldout_directories = list(golden_run.glob("stages/heldout-*"))
    invoke_cli("add", golden_run, golden_images / "more/discovery")  # the file names collide with the run's own

    current = read_cluster_by_region(golden_run)
    assert read_record(golden_run)["stages"]["extract"]["images"] == 3
    assert list(golden_run.glob("stages/heldout-*")) == heldout_directories
    assert previous.items() < current.items()
    assert {image_id for image_id, _ in current.keys() - previous.keys()} == {
        f"discovery/{index}.jpg" for index in range(3)
    }
    assert not {2, 5} & set(current.values())
    assert CompletedRun.load(golden_run).detector_metadata.get_cluster_name(4) == "=nut"
    assert list_reused_stages(invoke_cli("run", *run_options, "--out", golden_run)) == STAGE_NAMES
