"""Reviewed runs whose files are moved, copied, touched, deleted or edited."""

import itertools
import json
import os
import shutil
from unittest.mock import patch

import pytest
from PIL import Image

from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.inference.metadata import DetectorMetadata, find_detector_directory
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.storage.files import list_files
from support.builders import save_json
from support.cli import invoke_cli
from support.golden import extract_golden
from support.runs import IN_PROCESS, STAGE_NAMES, list_reused_stages, read_csvs, read_record, write_run_inputs


def run_project(directory, *options, **arguments):
    """Give the same `run` command as at first. Later `options` override earlier ones."""
    paths = {"labeled": "labeled", "images": "discovery", "heldout": "heldout", "config": "settings.json", "out": "run"}
    project_options = [item for name, path in paths.items() for item in (f"--{name}", directory / path)]
    return invoke_cli("run", *project_options, *options, **arguments)


def apply_review(run_path, review, *options, **arguments):
    return invoke_cli("review", run_path, save_json(run_path.parent / "review.json", review), *options, **arguments)


def read_rows(run_path):
    return [tuple(line.split(",")) for line in (run_path / "discovery.csv").read_text().splitlines()[1:]]


def export_file_names(run_path, *options):
    output = invoke_cli("export", run_path, "--format", "coco", *options)
    images = json.loads((run_path / "export/coco.json").read_text())["images"]
    shutil.rmtree(run_path / "export")
    return {image["file_name"].rpartition("/")[2] for image in images}, output.stderr


def assert_no_crop_is_black(run_path):
    for path in run_path.glob("report/*/*-crops.jpg"):
        with Image.open(path) as sheet:
            tiles = [sheet.crop((left, 0, left + sheet.height, sheet.height)) for left in range(0, sheet.width, 128)]
            assert min(tile.convert("L").getextrema()[1] for tile in tiles) > 30


@pytest.fixture(scope="module")
def original_project(tmp_path_factory, tiny_backbone):
    directory = tmp_path_factory.mktemp("project")
    settings = {
        "trunk": tiny_backbone,
        "base": {"mosaics": [1], "min_steps": 2, "epochs": 1, "batch_size": 16},
        "extract": {"regions_per_image": 6, "min_score": 0},
        "cluster": {"count": 4},
    }
    write_run_inputs(directory, settings | IN_PROCESS, labeled_count=2, discovery_count=6, heldout_count=1)
    for path in list(directory.glob("discovery/*.jpg")):
        path.rename(path.with_stem(f"image-{path.stem}"))
    run_project(directory)
    apply_review(directory / "run", {"names": {1: "nut"}})
    return directory


@pytest.fixture
def project(original_project, tmp_path):
    """A copy with new modification times, beside which the original still exists."""
    return shutil.copytree(original_project, tmp_path / "project", copy_function=shutil.copy)


def test_moved_project_redoes_no_stage(project, original_project):
    assert list_reused_stages(run_project(project)) == STAGE_NAMES
    moved = project.rename(project.with_name("moved"))
    assert list_reused_stages(invoke_cli("reduce", "--out", moved / "run")) == STAGE_NAMES
    assert "Nothing changed" in invoke_cli("add", moved / "run", moved / "discovery").stdout
    assert read_csvs(moved / "run") == read_csvs(original_project / "run")

    apply_review(moved / "run", {"split": {0: 2}})
    assert_no_crop_is_black(moved / "run")
    assert len(export_file_names(moved / "run")[0]) == len(export_file_names(moved / "run/earlier/1")[0]) == 6
    invoke_cli("undo", moved / "run")
    assert read_record(moved / "run")["inputs"]["images"] == str(moved / "discovery")


def test_moved_project_of_release_0_6_keeps_its_review(golden_images, tmp_path):
    run_path = extract_golden("run-2", tmp_path / "run")
    shutil.copytree(golden_images / "discovery", tmp_path / "discovery", copy_function=shutil.copy)
    record = read_record(run_path)
    record["inputs"]["images"] = "/nonexistent/project/discovery"
    save_json(run_path / "run.json", record)
    expected = read_csvs(run_path)

    assert list_reused_stages(invoke_cli("reduce", "--out", run_path)) == STAGE_NAMES
    assert "Nothing changed" in invoke_cli("add", run_path, tmp_path / "discovery").stdout
    assert read_csvs(run_path) == expected


def test_images_that_were_moved_apart_are_relinked(project, tmp_path):
    run_project(project)
    expected = read_rows(project / "run")
    new_path = shutil.move(project / "discovery", tmp_path / "elsewhere")
    shutil.rmtree(project / "heldout")

    apply_review(project / "run", {"names": {2: "bolt"}})  # needs no image
    assert read_rows(project / "run") == expected
    assert "with --images" in apply_review(project / "run", {"split": {0: 2}}, expect_success=False).stderr
    assert (
        "none of the images"
        in invoke_cli("report", project / "run", "--images", project / "labeled", expect_success=False).stderr
    )

    assert len(export_file_names(project / "run", "--images", new_path)[0]) == 6
    invoke_cli("undo", project / "run")
    assert read_record(project / "run")["inputs"]["images"] == str(new_path)


def test_add_skips_copies_and_heldout_images(project, tmp_path):
    expected = read_rows(project / "run")
    more = shutil.copytree(project / "discovery", tmp_path / "more")
    shutil.copy(project / "heldout/0.jpg", more / "leak.jpg")
    output = invoke_cli("add", project / "run", more)
    assert read_rows(project / "run") == expected
    assert "Skipped or corrected 7 inputs" in output.stdout
    assert list_reused_stages(run_project(project)) == STAGE_NAMES


def test_add_of_the_moved_directory_relinks_it(project, tmp_path):
    run_project(project)
    expected = read_rows(project / "run")
    invoke_cli("add", project / "run", shutil.move(project / "discovery", tmp_path / "elsewhere"))
    assert read_rows(project / "run") == expected


def test_deleted_renamed_and_edited_images_cost_only_their_regions(project):
    run_path = project / "run"
    previous_rows = read_rows(run_path)
    deleted_content = (project / "discovery/image-0.jpg").read_bytes()
    (project / "discovery/image-0.jpg").unlink()
    (project / "discovery/image-1.jpg").rename(project / "discovery/renamed.jpg")
    with Image.open(project / "discovery/image-2.jpg") as image:
        image.resize((160, 120)).save(project / "discovery/image-2.jpg")
    renamed_rows = [(row[0].replace("image-1", "renamed"), *row[1:]) for row in previous_rows]
    expected_rows = [row for row in renamed_rows if row[0] not in ("image-0.jpg", "image-2.jpg")]

    file_names, messages = export_file_names(run_path)
    assert file_names == {"renamed.jpg", "image-3.jpg", "image-4.jpg", "image-5.jpg"}
    assert [line.split(": ")[1] for line in messages.splitlines()[:2]] == ["image-0.jpg", "image-2.jpg"]

    apply_review(run_path, {"names": {2: "bolt"}})
    assert read_rows(run_path) == expected_rows
    assert [line.partition(",")[0] for line in (run_path / "skipped.csv").open()][1:] == ["image-0.jpg", "image-2.jpg"]
    assert_no_crop_is_black(run_path)

    (project / "discovery/image-0.jpg").write_bytes(deleted_content)
    run_project(project)
    rows = read_rows(run_path)
    assert [row for row in rows if row[0] != "image-2.jpg"] == [row for row in renamed_rows if row[0] != "image-2.jpg"]
    assert all(float(row[3]) <= 160 for row in rows if row[0] == "image-2.jpg")
    assert read_record(run_path)["stages"]["extract"]["images"] == 1
    assert CompletedRun.load(run_path).detector_metadata.cluster_names[1:3] == ["nut", "bolt"]
    assert list_reused_stages(run_project(project)) == STAGE_NAMES


def test_swapped_files_swap_their_regions(project):
    previous_rows = read_rows(project / "run")
    names = ["image-0.jpg", "image-1.jpg"]
    contents = [(project / "discovery" / name).read_bytes() for name in names]
    for name, content in zip(names, reversed(contents), strict=True):
        (project / "discovery" / name).write_bytes(content)
    run_project(project)
    new_names = dict(zip(names, reversed(names), strict=True))
    assert read_rows(project / "run") == [(new_names.get(name, name), *values) for name, *values in previous_rows]


def test_trained_image_cannot_become_held_out(project):
    (project / "discovery/image-0.jpg").rename(project / "heldout/image-0.jpg")
    assert "1 images that are in --heldout" in run_project(project, expect_success=False).stderr


def test_detector_edits_survive_review_add_and_undo(project, tmp_path):
    run_path = project / "run"
    metadata = json.loads((run_path / "detector/detector.json").read_text())
    metadata["cluster_names"][3] = "washer"
    metadata["thresholds"]["0"] = 0.25
    save_json(run_path / "detector/detector.json", metadata)
    write_synthetic_dataset(tmp_path, labeled_count=0, discovery_count=1, heldout_count=0, seed=1)
    review_path = save_json(tmp_path / "review.json", {"reject": [2]})

    for command, *arguments in [["review", review_path], ["add", tmp_path / "discovery"], *[["undo"]] * 3]:
        assert "Nothing changed" not in invoke_cli(command, run_path, *arguments).stdout
        detector = CompletedRun.load(run_path).detector_metadata
        assert (detector.cluster_names[3], detector.thresholds[0]) == ("washer", 0.25)
    assert detector.cluster_names[1] != "nut"


class SimulatedKill(BaseException):
    pass


def test_kill_at_any_point_of_publishing_leaves_one_whole_result(project, tmp_path):
    apply_review(project / "run", {"reject": [2]})

    def read_state(run_path):
        run = CompletedRun.load(run_path)
        directory = find_detector_directory(run_path)
        assert len(list_files(directory)) >= 5
        assert DetectorMetadata.read(directory).cluster_names == run.detector_metadata.cluster_names
        return (
            run.record.review_state.rejected,
            2 in run.discovery_table.cluster_ids,
            2 in run.detector_metadata.thresholds,
        )

    states = []
    for call_limit in itertools.count(1, 3):
        run_path = shutil.copytree(project / "run", project / f"run-{call_limit}", copy_function=os.link)
        call_counter = itertools.count()

        def limit_calls(function, call_counter=call_counter, call_limit=call_limit):
            def call(*arguments, **options):
                if next(call_counter) >= call_limit:
                    raise SimulatedKill
                return function(*arguments, **options)

            return call

        with (
            patch("objdisc.run_store.directory.RunDirectory.create_snapshot", return_value="earlier/9"),
            patch("os.replace", limit_calls(os.replace)),
            patch("os.unlink", limit_calls(os.unlink)),
        ):
            try:
                invoke_cli("undo", run_path)
                break
            except SimulatedKill:
                pass
        states.append(read_state(run_path))
        RunDirectory(run_path).finish_publishing()
        assert read_state(run_path) == states[-1]
        assert not (run_path / ".pending").exists()
    assert [state for state, _ in itertools.groupby(states)] == [([2], False, False), ([], True, True)]
