import os
import shutil
from pathlib import Path

import pytest

from objdisc.config import resolve_settings
from objdisc.data.annotations import AnnotatedImage, Annotation
from objdisc.data.images import ImageRecord
from objdisc.data.manifest import write_manifest
from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.errors import InputError
from objdisc.pipeline.incremental import plan_incremental_run
from objdisc.pipeline.planner import assign_stage_keys, build_plan, build_plan_from_images
from objdisc.pipeline.stages import STAGES
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import ClusterResult, RunRecord, StageResults
from support.builders import save_image
from support.golden import read_golden_keys
from support.runs import STAGE_NAMES


@pytest.fixture
def data_directory(tmp_path):
    write_synthetic_dataset(tmp_path, labeled_count=2, discovery_count=2, heldout_count=2)
    (tmp_path / "weights.pth").write_text("a plan only hashes these")
    return tmp_path


def plan_run(directory, *overrides):
    inputs = RunInputs(directory / "labeled", directory / "discovery", directory / "heldout")
    settings = resolve_settings(
        {"preset": "self_supervised", "trunk": {"weights": directory / "weights.pth"}}, *overrides
    )
    return build_plan(inputs, settings, RunDirectory(directory / "run"))


def list_invalidated_stages(first_plan, second_plan):
    return [name for name in STAGE_NAMES if first_plan.directories[name] != second_plan.directories[name]]


def test_stage_table_matches_the_record_schema():
    assert [stage.name for stage in STAGES] == list(StageResults.model_fields) == STAGE_NAMES


@pytest.mark.parametrize("preset", ["self_supervised", "challenge", "baseline"])
@pytest.mark.parametrize("labels", ["labeled", "unlabeled"])
def test_stage_keys_equal_those_of_release_0_6(preset, labels):
    images = [ImageRecord(str(index), f"/data/it's ü/{index}.jpg", 1000 + index, 10**18 + index) for index in range(12)]
    labeled_images = [AnnotatedImage(images[0], (Annotation("cat", (1.0, 2.5, 30.0, 40.0)),), (640.0, 480.0))]
    plan = build_plan_from_images(
        RunInputs(),
        resolve_settings({"preset": preset}),
        RunDirectory(Path("/nonexistent")),
        labeled_images if labels == "labeled" else [],
        images[1:11],
        images[11:],
    )
    stored_name = "general" if preset == "self_supervised" else preset
    assert assign_stage_keys(plan).keys == read_golden_keys()[f"{stored_name}, {labels}"]


@pytest.mark.parametrize(
    ("override", "first_stage"),
    [
        ({"seed": 1}, "base"),
        ({"trunk": {"grid": 20}}, "base"),
        ({"extract": {"crop_size": 96}}, "extract"),
        ({"embedder": {"trunk": {"grid": 20}}}, "extract"),
        ({"cluster": {"count": 3}}, "cluster"),
        ({"train": {"regressor": False}}, "train"),
        ({"detect": {"min_score": 0.5}}, "detect"),
        ({"resources": {"workers": 1, "executor": "local"}}, None),
        ({"proposals": {"type": "frozen_rcnn"}, "embedder": {"type": "roi_pooling"}}, None),
    ],
)
def test_setting_invalidates_its_stage_and_later_ones(data_directory, override, first_stage):
    expected = STAGE_NAMES[STAGE_NAMES.index(first_stage) :] if first_stage else []
    assert list_invalidated_stages(plan_run(data_directory), plan_run(data_directory, override)) == expected


def test_embedder_type_invalidates_extract(data_directory):
    with_crops = {"extract": {"crop_size": 96}}
    plans = [plan_run(data_directory, with_crops, {"embedder": {"type": name}}) for name in ("crop", "roi_pooling")]
    assert list_invalidated_stages(*plans)[0] == "extract"


@pytest.mark.parametrize(
    ("role", "first_stage"), [("labeled", "base"), ("discovery", "extract"), ("heldout", "detect")]
)
def test_changed_image_invalidates_the_stage_that_reads_it(data_directory, role, first_stage):
    previous_plan = plan_run(data_directory)
    save_image(data_directory / role / "0.jpg")
    assert list_invalidated_stages(previous_plan, plan_run(data_directory))[0] == first_stage


@pytest.mark.parametrize(
    ("image_name", "override", "expected_count"),
    [
        ("00.png", {}, 1),
        ("0.jpg", {}, 1),
        ("0.jpg", {"cluster": {"count": 3}}, 2),
        ("2.jpg", {"limit": 9}, 3),
        ("2.jpg", {"embedder": {"trunk": {"grid": 20}}}, 3),
    ],
)
def test_regions_are_reused_if_only_images_have_changed(data_directory, image_name, override, expected_count):
    first_plan = plan_run(data_directory)
    results = {
        name: ClusterResult(directory=f"stages/{first_plan.directories[name].path.name}") for name in STAGE_NAMES[:3]
    }
    record = RunRecord(
        setting_values=first_plan.settings.model_dump(mode="json"), stages=StageResults.from_results(results)
    )
    first_plan.run.write_record(record)
    for name in results:
        first_plan.directories[name].mark_complete(ClusterResult(shard_count=0))
    first_plan.catalog.write(first_plan.run.stages_path)
    write_manifest(first_plan.directories["extract"].path, first_plan.images)
    save_image(data_directory / "discovery" / image_name)

    plan = plan_incremental_run(plan_run(data_directory, override))

    assert len(plan.new_images) == expected_count
    assert [image.id for image in plan.images[:2]] == ["0", "1"]


def test_heldout_images_are_excluded_from_the_labeled_ones(data_directory):
    def read_labeled_images(heldout):
        inputs = RunInputs(data_directory / "labeled", heldout=heldout)
        return build_plan(
            inputs, resolve_settings({"preset": "self_supervised"}), RunDirectory(data_directory / "run")
        ).labeled_images

    assert [image.record.name for image in read_labeled_images(data_directory / "labeled/0.jpg")] == ["1.jpg"]
    with pytest.raises(InputError, match="is in --heldout"):
        read_labeled_images(data_directory / "labeled")


@pytest.mark.parametrize("make_duplicate", [shutil.copy, os.link, os.symlink])
@pytest.mark.parametrize("role", ["labeled", "discovery"])
def test_duplicate_of_a_heldout_image_is_not_trained_on(data_directory, role, make_duplicate):
    (data_directory / role / "0.jpg").unlink()
    make_duplicate(data_directory / "heldout/1.jpg", data_directory / role / "0.jpg")

    plan = plan_run(data_directory, {"limit": 1})  # the limit counts used images, and does not shrink the exclusion

    images = plan.images if role == "discovery" else [image.record for image in plan.labeled_images]
    assert [image.path for image in images] == [str(data_directory / role / "1.jpg")]
    assert ["in --heldout" in problem.reason for problem in plan.input_problems] == [True]


def test_heldout_subdirectory_is_not_trained_on(data_directory):
    heldout = shutil.move(data_directory / "heldout", data_directory / "discovery/test")
    inputs = RunInputs(images=data_directory / "discovery", heldout=heldout)
    plan = build_plan(inputs, resolve_settings({"preset": "self_supervised"}), RunDirectory(data_directory / "run"))
    assert ([image.id for image in plan.images], len(plan.heldout_images)) == (["0.jpg", "1.jpg"], 2)


def test_seed_keeps_the_regions_of_an_unlabeled_run(data_directory):
    inputs = RunInputs(images=data_directory / "discovery")
    plans = [
        build_plan(
            inputs, resolve_settings({"preset": "self_supervised", "seed": seed}), RunDirectory(data_directory / "run")
        )
        for seed in (0, 1)
    ]
    assert list_invalidated_stages(*plans)[0] == "cluster"
