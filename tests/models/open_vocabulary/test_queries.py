import json

import pytest
import torch

from objdisc.errors import InputError
from objdisc.models.open_vocabulary.base import select_detections
from objdisc.models.open_vocabulary.queries import QueryEmbeddings
from support.golden import extract_golden


def make_queries(class_names, class_ids):
    return QueryEmbeddings(
        class_names=class_names,
        embeddings=torch.rand(len(class_ids), 4),
        class_ids=torch.tensor(class_ids),
        model_name="model",
        model_digest="digest",
    )


def test_merge_joins_classes_with_equal_names():
    merged = make_queries(["cat", "dog"], [0, 0, 1]).merge(make_queries(["owl", "Cat"], [0, 1]))

    assert merged.class_names == ["cat", "dog", "owl"]
    assert merged.class_ids.tolist() == [0, 0, 1, 2, 0]


def test_save_reproduces_files_of_release_0_6(tmp_path):
    stored_directory = extract_golden("open-vocabulary", tmp_path / "golden") / "vocabulary"

    queries = QueryEmbeddings.load(stored_directory)
    queries.save(tmp_path / "saved")

    assert queries.class_names == ["star", "ball", "flower", "triangle"]
    assert queries.class_ids.tolist() == [0, 1, 1, 2, 3]
    for name in ("vocabulary.json", "vocabulary.safetensors"):
        assert (tmp_path / "saved" / name).read_bytes().rstrip() == (stored_directory / name).read_bytes().rstrip()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"names": ["cat"]}, "must have 2 names"), ({"names": None}, "is damaged"), ({"format": 2}, "upgrade objdisc")],
)
def test_load_rejects_invalid_metadata(tmp_path, changes, message):
    make_queries(["cat", "dog"], [0, 1]).save(tmp_path)
    path = tmp_path / "vocabulary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    with pytest.raises(InputError, match=message):
        QueryEmbeddings.load(tmp_path)


def test_select_detections_keeps_one_box_and_class_per_object():
    candidates = [
        ([0, 0, 10, 7], 0.6, 1),  # overlaps the best box, but has another class
        ([0, 0, 10, 10], 0.9, 0),
        ([0, 0, 10, 8], 0.8, 0),  # suppressed within its class
        ([0, 0, 10, 10], 0.7, 2),  # suppressed across classes
        ([20, 20, 20, 30], 0.5, 0),  # has no area
        ([40, 40, 50, 50], 0.005, 0),  # is below the minimum score
    ]
    boxes, scores, class_ids = map(torch.tensor, zip(*candidates, strict=True))

    detections = select_detections(boxes.float(), scores, class_ids)

    assert detections.boxes.tolist() == [[0, 0, 10, 10], [0, 0, 10, 7]]
    assert detections.class_ids.tolist() == [0, 1]
