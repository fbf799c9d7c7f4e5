import numpy as np
import pytest

from objdisc.errors import InputError
from objdisc.evaluation.evaluator import score_files
from objdisc.evaluation.ground_truth import UNMATCHED, GroundTruth

BOX = (0, 0, 10, 10)


@pytest.mark.parametrize("image_id", ["1", "0001", "a", "a.jpg", "train/a.jpg", "./train/a.jpg", "train\\a.jpg"])
def test_find_image_indices_accepts_ids_and_file_names(make_ground_truth, image_id):
    ground_truth = make_ground_truth([(1, "a", BOX)], images={0: "train/b.jpg", 1: "train/a.jpg"})

    assert ground_truth.find_image_indices(np.array([image_id])).tolist() == [1]


def test_find_image_indices_rejects_ids_without_any_match(make_ground_truth):
    with pytest.raises(InputError, match="lists none of the rows' images"):
        make_ground_truth([(1, "a", BOX)]).find_image_indices(np.array(["c.jpg"]))


def test_find_image_indices_rejects_ambiguous_ids(make_ground_truth):
    ground_truth = make_ground_truth([(1, "a", BOX)], images={1: "2.jpg", 2: "1.jpg"})

    with pytest.raises(InputError, match="ambiguous"):
        ground_truth.find_image_indices(np.array(["1", "2"]))


@pytest.mark.parametrize(
    ("images", "image_ids", "expected"),
    [
        ({"0997": "a.jpg", "1000": "b.jpg"}, ["0997", "1000", "997", "5"], [0, 1, 0, UNMATCHED]),
        ({"07": "a.jpg", "7": "b.jpg", "007": "c.jpg"}, ["7", "007", "07"], [1, 2, 0]),
        ({"1.0": "a.jpg", " 2": "b.jpg"}, ["1", "2"], [0, 1]),
        ({1: "0009.jpg", 2: "cat.jpg"}, ["9", "cat.jpg"], [0, 1]),
        ({1: "0009.jpg", 2: "0025.jpg"}, ["0025.jpg"], [1]),
        ({1: "a.jpg", 2: "sub/a.jpg"}, ["a.jpg"], [0]),
        ({1: "caf\u00e9.jpg"}, ["cafe\u0301.jpg"], [0]),
    ],
)
def test_find_image_indices_accepts_any_spelling(make_ground_truth, images, image_ids, expected):
    ground_truth = make_ground_truth([(next(iter(images)), "a", BOX)], images=images)

    assert ground_truth.find_image_indices(np.array(image_ids)).tolist() == expected


def test_find_image_indices_rejects_file_name_of_two_images(make_ground_truth):
    ground_truth = make_ground_truth([(1, "a", BOX)], images={1: "train/a.jpg", 2: "val/a.jpg", 3: "val/b.jpg"})

    with pytest.raises(InputError, match=r"'a\.jpg' is ambiguous: 2 images"):
        ground_truth.find_image_indices(np.array(["a.jpg", "b.jpg"]))


def test_run_images_are_matched_by_file_name_first(make_ground_truth):
    ground_truth = make_ground_truth([(1, "a", BOX), (2, "b", BOX)], images={1: "2.jpg", 2: "1.jpg"})

    selection = ground_truth.select_images(["1"])

    assert selection.count_objects_per_class().tolist() == [0, 1]
    assert selection.find_image_indices(np.array(["1"])).tolist() == [1]


def test_perfect_submission_with_padded_ids_scores_one(make_ground_truth, tmp_path):
    image_ids = [f"{number:04}" for number in range(997, 1003)]
    images = {image_id: f"image-{image_id}.png" for image_id in image_ids}
    ground_truth = make_ground_truth([(image_id, "brick", BOX) for image_id in image_ids], images=images)
    rows = "".join(f"{image_id},0,0,10,10,0\n" for image_id in image_ids)
    (tmp_path / "discovery.csv").write_text(f"image_id,x1,y1,x2,y2,cluster_id\n{rows}")

    scores = score_files(tmp_path / "discovery.csv", ground_truth.path)

    assert (scores["ranking_score"], scores["novel_auc"], scores["corloc"]) == (1, 0.5, 1)


def test_image_selection_keeps_only_objects_of_those_images(make_ground_truth):
    ground_truth = make_ground_truth([(1, "a", BOX), (2, "b", BOX)], images={1: "1.jpg", 2: "2.jpg", 3: "3.jpg"})

    assert ground_truth.select_images(["2", "3"]).count_objects_per_class().tolist() == [0, 1]
    assert GroundTruth.read(ground_truth.path, {"1"}).count_objects_per_class().tolist() == [1, 0]
    with pytest.raises(InputError, match="no objects"):
        ground_truth.select_images(["3"])


def test_class_names_match_in_voc_or_coco_spelling(make_ground_truth):
    ground_truth = make_ground_truth([(1, "kite", BOX), (1, "sofa", BOX)])

    assert ground_truth.get_known_mask(None).tolist() == [False, True]
    assert ground_truth.get_known_mask([]).tolist() == [False, False]
    assert ground_truth.filter_class_names(["Couch", "cat"]) == ["Couch"]
