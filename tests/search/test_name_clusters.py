import json

import numpy as np
import pytest
import torch

from objdisc.data.sources import list_images
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder
from objdisc.models.open_vocabulary.queries import BoxEmbeddings, QueryEmbeddings
from objdisc.review.schema import read_review
from objdisc.review.suggestions import Suggestion, Suggestions
from objdisc.run_store.completed_run import CompletedRun
from objdisc.workflows.name_clusters import build_cluster_examples
from support.cli import invoke_cli
from support.golden import extract_golden
from support.open_vocabulary import read_csv_rows

# In the golden run, the majority class of these clusters' regions, by the ground truth.
TRUE_CLUSTER_NAMES = {0: "cog", 1: "urchin", 3: "sail", 8: "cog"}
BACKGROUND_CLUSTER_IDS = (6, 7)  # none of their regions matches an object


def read_suggestions(run_path):
    return Suggestions.read(run_path, CompletedRun.load(run_path).cluster_result.clustering_history)


@pytest.fixture
def oracle_vocabulary(golden_images, tiny_owlv2, tmp_path, monkeypatch):
    """A stored vocabulary of one-hot queries. The image encoder is replaced by one that returns the ground truth."""
    coco = json.loads((golden_images / "truth/discovery.json").read_text())
    class_names = [category["name"] for category in coco["categories"]]
    tables_by_pixels = {}
    for image in list_images(golden_images / "discovery"):
        annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] == int(image.id)]
        boxes = np.array([annotation["bbox"] for annotation in annotations], np.float32)
        boxes[:, 2:] += boxes[:, :2]
        class_ids = [annotation["category_id"] for annotation in annotations]
        tables_by_pixels[image.read().tobytes()] = BoxEmbeddings(
            image_indices=np.zeros(len(boxes), np.int64),
            boxes=boxes,
            embeddings=np.eye(len(class_names), dtype=np.float16)[class_ids],
            logit_shifts=np.full(len(boxes), -0.5, np.float32),
            logit_scales=np.full(len(boxes), 20, np.float32),
        )
    monkeypatch.setattr(
        OwlImageEncoder, "encode_images", lambda _, images: [tables_by_pixels[image.tobytes()] for image in images]
    )
    queries = QueryEmbeddings(
        class_names=class_names,
        embeddings=torch.eye(len(class_names)),
        class_ids=torch.arange(len(class_names)),
        model_name=tiny_owlv2,
        model_digest=PretrainedCheckpoint(tiny_owlv2).digest,
    )
    queries.save(tmp_path / "vocabulary")
    return tmp_path / "vocabulary"


@pytest.mark.parametrize("uses_index", [False, True])
def test_name_suggests_true_class_of_each_cluster(golden_run, oracle_vocabulary, tmp_path, uses_index):
    index_options = ["--index", tmp_path / "index"] if uses_index else []

    invoke_cli("name", golden_run, "--vocabulary", oracle_vocabulary, *index_options)

    suggestions = read_suggestions(golden_run).clusters
    assert list(suggestions) == [0, 1, 3, 4, 6, 7, 8]  # a review has rejected 2 and merged 5
    for cluster_id, expected_name in TRUE_CLUSTER_NAMES.items():
        assert suggestions[cluster_id].name == expected_name
        assert suggestions[cluster_id].is_confident
    for cluster_id in BACKGROUND_CLUSTER_IDS:
        assert suggestions[cluster_id].confidence == 0
        assert not suggestions[cluster_id].is_confident


def test_name_updates_report_and_writes_applicable_review(golden_run, oracle_vocabulary, tmp_path):
    review_path = golden_run / "suggested-review.yaml"
    review_path.write_text("edited")

    invoke_cli("name", golden_run, "--vocabulary", oracle_vocabulary)

    assert [path.read_text() for path in golden_run.glob("stages/kept-*/*.yaml")] == ["edited"]
    assert "urchin" in (golden_run / "report/index.html").read_text()
    invoke_cli("review", golden_run, review_path)
    metadata = CompletedRun.load(golden_run).detector_metadata
    for cluster_id, expected_name in (TRUE_CLUSTER_NAMES | {4: "=nut"}).items():
        assert metadata.get_cluster_name(metadata.resolve_merged_id(cluster_id)) == expected_name
    assert metadata.resolve_merged_id(0) == metadata.resolve_merged_id(8)


def test_suggest_name_prefers_class_that_scores_on_every_exemplar():
    class_scores = np.array([[0.9, 0.16], [0, 0.16], [0, 0.16], [0, 0.16]])

    suggestion = Suggestion.from_scores(class_scores, ["rare", "consistent"])

    assert (suggestion.name, suggestion.confidence, suggestion.is_confident) == ("consistent", 0.16, True)
    assert not Suggestion.from_scores(class_scores / 2, ["rare", "consistent"]).is_confident


def test_suggested_review_escapes_model_name_and_digest(tmp_path):
    clusters = {0: Suggestion(name="owl", confidence=0.6, is_confident=True)}
    review_path = tmp_path / "review.yaml"
    review_path.write_text(
        Suggestions(model="a\nb", clustering="1e5", clusters=clusters).to_review_text([None], np.ones((1, 1)))
    )

    review = read_review(review_path)

    assert (review.run, review.names) == ("1e5", {0: "owl"})


def test_suggestions_of_release_0_6_reproduce_their_review(golden_run, tmp_path):
    suggestions = read_suggestions(golden_run)

    assert (suggestions.clusters[4].name, suggestions.clusters[4].confidence) == ("star", 0.103)
    assert [cluster_id for cluster_id, item in suggestions.clusters.items() if item.is_confident] == [0, 1, 3]
    cluster_names = CompletedRun.load(golden_run).detector_metadata.cluster_names
    equal_centroids = np.ones((len(cluster_names), 1))
    (tmp_path / "review.yaml").write_text(suggestions.to_review_text(cluster_names, equal_centroids))
    assert read_review(tmp_path / "review.yaml") == read_review(golden_run / "suggested-review.yaml")


def test_name_resumes_from_scores_of_release_0_6(golden_run, tmp_path, monkeypatch):
    vocabulary = extract_golden("open-vocabulary", tmp_path / "golden") / "vocabulary"
    expected = read_suggestions(golden_run)
    (golden_run / "suggestions.json").unlink()
    monkeypatch.delattr(OwlImageEncoder, "encode_images")

    invoke_cli("name", golden_run, "--vocabulary", vocabulary)

    # Release 0.6.0 stored no digest of the review file.
    assert read_suggestions(golden_run).model_copy(update={"review_digest": ""}) == expected


def test_cluster_examples_are_regions_of_that_cluster(golden_run):
    run = CompletedRun.load(golden_run)
    member_boxes = run.discovery_table.boxes[run.discovery_table.cluster_ids == 4]

    examples = build_cluster_examples(run, 4)

    assert {example.name for example in examples} == {"=nut"}
    for example in examples:
        assert np.abs(member_boxes - example.box).max(axis=1).min() < 0.01


def test_find_takes_cluster_as_prompt(golden_run, golden_images, tiny_owlv2, tmp_path):
    command = ["find", golden_images / "heldout", "--model", tiny_owlv2, "--out", tmp_path / "detections.csv"]

    invoke_cli(*command, "--cluster", f"{golden_run}:1")

    assert {row["name"] for row in read_csv_rows(tmp_path / "detections.csv")} == {"cluster-1"}
    assert "has no cluster 2" in invoke_cli(*command, "--cluster", f"{golden_run}:2", expect_success=False).stderr
