import numpy as np
import pytest

from objdisc.clustering.teacher import assign_teacher_classes
from objdisc.errors import InputError
from objdisc.structures.arrays import l2_normalize
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, RegionStream
from support.builders import make_blobs, make_known_predictions, make_regions

EMBEDDINGS, _ = make_blobs(class_count=4, size_per_class=2)
REGION_BOX = (0, 0, 10, 10)  # of the one region in each image


def make_detections(*rows):
    """Build detections from tuples of (image index, box, class id, score)."""
    image_indices, boxes, class_ids, scores = zip(*rows, strict=True)
    return DetectionBatch(
        image_indices=np.array(image_indices),
        boxes=np.float32(boxes),
        class_ids=np.array(class_ids),
        scores=np.float32(scores),
    )


def make_stream(regions):
    return RegionStream(len(regions), lambda: iter([regions[:2], regions[2:]]))


def test_regions_get_class_of_best_matching_detection():
    regions = make_regions(EMBEDDINGS)
    detections = make_detections(
        (0, REGION_BOX, 4, 0.9),
        (1, REGION_BOX, 0, 0.5),  # a detection with a lower IoU has a higher score
        (1, (0, 0, 10, 6), 1, 0.6),
        (2, (0, 0, 10, 4), 2, 0.9),  # IoU below the threshold
        (2, REGION_BOX, 4, 0.3),
        (3, REGION_BOX, 3, 0.15),  # neither a member nor background
        (4, REGION_BOX, 3, 0.05),
        (5, (20, 20, 30, 30), 3, 0.9),
    )

    assignment = assign_teacher_classes(make_stream(regions), detections, class_count=5)

    clustering = assignment.clustering
    assert assignment.class_indices.tolist() == [1, 4]
    assert clustering.cluster_ids.tolist() == [1, 0, 1, *[UNASSIGNED] * 5]
    assert assignment.is_background.tolist() == [False] * 4 + [True] * 4
    vectors = clustering.projection.project_regions(regions)
    expected_centroids = l2_normalize(np.stack([vectors[1], vectors[0] + vectors[2]]))
    np.testing.assert_allclose(clustering.centroids, expected_centroids, atol=1e-6)


def test_known_class_has_highest_total_score():
    # Class 3 is the most frequent, class 5 has the highest score, and class 6 is predicted only for non-members.
    known = make_known_predictions(
        8, classes=np.array([3, 3, 3, 4, 4, 5, 6, 6]), scores=np.float32([0.1, 0.1, 0.1, 0.5, 0.5, 0.9, 1, 1])
    )
    detections = make_detections(*((image_index, REGION_BOX, 0, 0.9) for image_index in range(6)))

    assignment = assign_teacher_classes(make_stream(make_regions(EMBEDDINGS, known=known)), detections, class_count=1)

    assert assignment.clustering.known_classes.tolist() == [4]


def test_regions_without_optional_columns_get_unknown_class():
    regions = make_regions(EMBEDDINGS, vote_counts=None, known=None, regression_pairs=None)
    detections = make_detections((0, REGION_BOX, 0, 0.9), (7, REGION_BOX, 1, 0.9))

    assignment = assign_teacher_classes(make_stream(regions), detections, class_count=2)

    assert assignment.clustering.known_classes.tolist() == [UNKNOWN_CLASS] * 2


@pytest.mark.parametrize("detections", [DetectionBatch.create_empty(), make_detections((0, REGION_BOX, 0, 0.15))])
def test_no_confident_detection_raises_input_error(detections):
    with pytest.raises(InputError, match="no region matches a teacher detection"):
        assign_teacher_classes(make_stream(make_regions(EMBEDDINGS)), detections, class_count=1)
