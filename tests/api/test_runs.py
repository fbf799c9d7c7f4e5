"""The Python interface and `objdisc evaluate`, on a run whose components solve the synthetic data set by color."""

import base64
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.csv
import pytest
from PIL import Image

import objdisc
from objdisc.data.formats.datasets import DATASET_WRITERS
from objdisc.data.formats.image_sizes import measure_images
from objdisc.data.formats.readers import read_annotations
from objdisc.data.images import load_image
from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.evaluation.evaluator import evaluate_run
from objdisc.evaluation.ground_truth import GroundTruth
from objdisc.models.image_batch import BatchItem, ImageBatch
from objdisc.run_store.completed_run import CompletedRun
from objdisc.structures.table import ImageBoxes
from support.builders import save_image, save_json
from support.cli import invoke_cli
from support.coco_evaluation import evaluate_with_pycocotools
from support.components import ColorEmbedder, install_color_components
from support.detectors import update_metadata
from support.runs import IN_PROCESS

CLUSTER_COUNT = 10


@pytest.fixture(scope="module", autouse=True)
def color_components():
    with pytest.MonkeyPatch.context() as patch:
        install_color_components(patch)
        yield


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_synthetic_dataset(directory, labeled_count=0, discovery_count=36, heldout_count=6)
    return directory


@pytest.fixture(scope="module")
def labels_path(data_directory):
    """The held-out labels, with ids that differ from the file names and from the cluster ids, and an empty image."""
    content = json.loads((data_directory / "truth/heldout.json").read_text())
    for entry in (*content["images"], *content["categories"]):
        entry["id"] = 500 - entry["id"]
    for entry in content["annotations"]:
        entry |= {"image_id": 500 - entry["image_id"], "category_id": 500 - entry["category_id"]}
    content["images"].append({"id": 1, "file_name": "empty.jpg"})
    save_image(data_directory / "heldout/empty.jpg", color="white")
    return save_json(data_directory / "heldout/labels.json", content)


@pytest.fixture(scope="module")
def named_run(data_directory):
    """A run whose clusters have the names of their true classes. Tests must not change it."""
    run = objdisc.run(
        data_directory / "discovery",
        data_directory / "run",
        preset="self_supervised",
        clusters=CLUSTER_COUNT,
        config=IN_PROCESS,
    )
    assert run.clusters["name"].to_pylist() == [f"cluster-{index}" for index in range(CLUSTER_COUNT)]
    truth = GroundTruth.read(data_directory / "truth/discovery.json")
    cluster_labels = evaluate_run("", CompletedRun.load(run.path).discovery_table, truth, []).cluster_labels
    return run.review({"names": {cluster_id: label.class_name for cluster_id, label in cluster_labels.items()}})


@pytest.fixture
def run_copy(named_run, tmp_path):
    return objdisc.Run.load(shutil.copytree(named_run.path, tmp_path / "run"))


def test_interface_and_help_import_no_model_library():
    script = (
        "import sys, objdisc; assert 'numpy' not in sys.modules;"
        "import objdisc.cli.app; objdisc.run, objdisc.Run, objdisc.Detections;"
        "print(*{'torch', 'ray', 'faiss', 'sklearn', 'supervision'} & sys.modules.keys())"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_tables_agree_with_the_csv_and_with_each_other(named_run):
    regions = named_run.regions
    expected = pyarrow.csv.read_csv(named_run.path / "discovery.csv")

    assert regions.select(expected.column_names).cast(expected.schema).equals(expected)
    assert set(regions["score"].to_pylist()) == {0.9}
    assert "star" in named_run.clusters["name"].to_pylist()
    assert sum(named_run.clusters["region_count"].to_pylist()) == len(regions)
    for cluster in named_run.clusters.to_pylist():
        members = regions.filter(pc.field("cluster_id") == cluster["cluster_id"])
        assert set(members["name"].to_pylist()) == {cluster["name"]}
        assert (len(members), len(members["image_id"].unique())) == (cluster["region_count"], cluster["image_count"])


def test_embeddings_follow_the_regions_through_reviews_and_additions(run_copy, data_directory, tmp_path):
    write_synthetic_dataset(tmp_path, labeled_count=0, discovery_count=2, heldout_count=0, seed=1)
    assert len(run_copy.embeddings) == len(run_copy.regions)

    run_copy.review({"reject": [0]}).add(tmp_path / "discovery")

    rows = run_copy.regions.to_pylist()
    assert 0 not in {row["cluster_id"] for row in rows}
    assert "discovery/1.jpg" in {row["image_id"] for row in rows}
    assert run_copy.embeddings.dtype == np.float32
    for row, actual in zip(rows, run_copy.embeddings, strict=True):
        image_id = row["image_id"]
        path = data_directory / f"discovery/{image_id}.jpg" if image_id.isdigit() else tmp_path / image_id
        region = ImageBoxes(image_indices=[0], boxes=np.float32([[row[key] for key in ("x1", "y1", "x2", "y2")]]))
        (expected,) = ColorEmbedder().embed_regions(ImageBatch([BatchItem(0, load_image(path))]), region)
        np.testing.assert_array_equal(actual, expected)


def test_review_file_is_shown_as_text_and_undone(run_copy, named_run, tmp_path):
    run_copy.review(save_json(tmp_path / "review.json", {"names": {0: "<b>{{ 1 }}"}}))

    assert run_copy.clusters["name"][0].as_py() == "<b>{{ 1 }}"
    assert "<td>&lt;b&gt;{{ 1 }}</td>" in run_copy._repr_html_()
    assert run_copy.undo().clusters.equals(named_run.clusters)


def test_notebook_shows_crops_of_each_cluster(named_run):
    (star_row,) = [row for row in named_run._repr_html_().split("<tr>") if "<td>star</td>" in row]

    crops = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,(.*?)"', star_row)]

    assert len(crops) == 6
    np.testing.assert_allclose([crop.getpixel((48, 48)) for crop in crops], [(245, 205, 30)] * 6, atol=25)


def test_run_without_its_images_and_shards_still_has_its_tables(run_copy):
    shutil.rmtree(CompletedRun.load(run_copy.path).stage_directories["extract"].path)
    record = json.loads((run_copy.path / "run.json").read_text())
    record["inputs"]["images"] = "/nonexistent/images"
    save_json(run_copy.path / "run.json", record)
    run = objdisc.Run.load(run_copy.path)

    assert run.regions["score"].null_count == len(run.regions) > 0
    assert "<td>star</td>" in run._repr_html_()
    with pytest.raises(objdisc.InputError, match="cannot read the embeddings"):
        _ = run.embeddings


def test_export_matches_the_command(named_run, tmp_path):
    options = ["--format", "coco", "--classes", "star,absent,nut", "--val-fraction", 0.5]
    invoke_cli("export", named_run.path, "--out", tmp_path / "expected", *options)

    with pytest.warns(UserWarning, match="no cluster is named 'absent'"):
        path = named_run.export(
            tmp_path / "actual", formats="coco", classes=["star", "absent", "nut"], val_fraction=0.5
        )

    assert (path / "val.json").read_bytes() == (tmp_path / "expected/val.json").read_bytes()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.review({"rename": {}}), "invalid review: rename"),
        (lambda run: run.review({"reject": [99]}), "there is no cluster 99"),
        (lambda run: run.export(clusters=[-1]), "clusters must be ids from 0 to 9"),
        (lambda run: run.export(clusters=[]), "clusters must be ids from 0 to 9"),
        (lambda run: objdisc.Run.load(run.path / "stages"), "not a finished run"),
        (lambda run: objdisc.run(".", run.path, config={"seeds": 1}), "invalid setting seeds"),
    ],
)
def test_invalid_argument_raises_input_error(run_copy, call, message):
    with pytest.raises(objdisc.InputError, match=message):
        call(run_copy)


def test_evaluate_agrees_with_pycocotools_on_its_results_file(named_run, labels_path, tmp_path):
    output = invoke_cli("evaluate", named_run.path, labels_path, "--json", "--coco", tmp_path / "results.json")

    actual = json.loads(output.stdout)
    expected = evaluate_with_pycocotools(labels_path, json.loads((tmp_path / "results.json").read_text()))
    assert [actual["map50_95"], actual["map50"]] == pytest.approx(expected.stats[:2], abs=1e-12)
    assert actual["map50"] > 0.7
    assert actual["images"] == 7
    assert named_run.evaluate(labels_path, coco=tmp_path / "results.json").to_json() == actual


@pytest.mark.parametrize("format_name", ["voc", "yolo"])
def test_evaluate_gives_the_same_scores_in_every_label_format(named_run, labels_path, tmp_path, format_name):
    shutil.copytree(labels_path.parent, tmp_path / "images", ignore=shutil.ignore_patterns("*.json"))
    expected = named_run.evaluate(labels_path)
    class_ids = {name: index for index, name in enumerate(expected.classes)}
    items = measure_images(read_annotations(labels_path).images).images
    images = [
        replace(item.to_exported_image(0, Path(item.image.file_name).stem, class_ids), suffix=".jpg") for item in items
    ]
    DATASET_WRITERS[format_name](images, dict(enumerate(class_ids)), tmp_path)

    actual = named_run.evaluate(tmp_path)

    assert actual.classes == expected.classes
    assert actual.map50 == pytest.approx(expected.map50)


def test_evaluate_prints_each_class_and_its_confusions(run_copy, labels_path):
    metadata = CompletedRun.load(run_copy.path).detector_metadata
    names = ["[red]sun" if name == "star" else name for name in metadata.cluster_names]
    thresholds = {key: float(names[key] == "nut") for key in metadata.thresholds}
    update_metadata(run_copy.path / "detector", cluster_names=names, thresholds=thresholds)

    output = invoke_cli("evaluate", run_copy.path / "detector", labels_path)

    assert re.search(r"star +\d+ +0\.0% +0\.0% +0\.0% +0\.0%", output.stdout)
    assert re.search(r"nut +\d+ +100\.0% +\S+ +0\.0% +0\.0%", output.stdout)  # no score reaches its threshold
    assert re.search(r"star +\[red\]sun +\d+", output.stdout)
    assert re.search("No cluster is named .*'star'", output.stderr)


@pytest.mark.parametrize("name", ["labels.json", "0.jpg"])
def test_evaluate_does_not_replace_an_input(named_run, labels_path, name):
    path = labels_path.parent / name
    expected = path.read_bytes()

    output = invoke_cli("evaluate", named_run.path, labels_path, "--coco", path, expect_success=False)

    assert "is an input" in output.stderr
    assert path.read_bytes() == expected
