"""Small inputs for tests. This module does not import torch."""

import json

import numpy as np
from hypothesis import strategies as st
from PIL import Image

from objdisc.data.formats.submission import SubmissionTable
from objdisc.structures.regions import KnownClassPredictions, NamePredictions, Regions, RegressionPairs

# The frozen R-CNN's values. Importing them would import torch.
REGRESSION_PAIRS_PER_REGION = 4
BOX_FEATURE_DIM = 256


@st.composite
def _draw_box(draw):
    x, y = draw(st.tuples(st.integers(0, 40), st.integers(0, 40)))
    width, height = draw(st.tuples(st.integers(1, 30), st.integers(1, 30)))
    return x, y, x + width, y + height


box_strategy = _draw_box()  # integer (x1, y1, x2, y2) with a positive area


def save_image(path, size=(40, 30), color="red", **save_options):
    """Save a single-color image, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).save(path, **save_options)
    return path


def make_coco(objects, names=None, images=None):
    """Return the content of a COCO file.

    Args:
        objects: Tuples of (image id, class name, box), with a fourth item, True, for a crowd.
        names: The class names. The default is those of `objects`, sorted.
        images: File names by image id. The default is `ID.jpg` for each image of `objects`.
    """
    names = names or sorted({name for _, name, *_ in objects})
    images = images or {image_id: f"{image_id}.jpg" for image_id, *_ in objects}
    return {
        "images": [{"id": image_id, "file_name": file_name} for image_id, file_name in images.items()],
        "categories": [{"id": index + 1, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {
                "image_id": image_id,
                "category_id": names.index(name) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "iscrowd": len(crowd_flag),
            }
            for image_id, name, (x1, y1, x2, y2), *crowd_flag in objects
        ],
    }


def save_json(path, content):
    """Save `content` as JSON, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def make_submission_table(rows):
    """Build a table from tuples of (image id, box, cluster id), with an optional fourth item, the score."""
    scores = [row[3] for row in rows if len(row) > 3]
    return SubmissionTable(
        image_ids=np.array([str(row[0]) for row in rows], dtype=object),
        boxes=np.array([row[1] for row in rows], dtype=float).reshape(-1, 4),
        cluster_ids=np.array([row[2] for row in rows], dtype=np.int64),
        scores=np.array(scores) if scores else None,
    )


def make_known_predictions(count, **fields):
    """Build predictions of class 0 with probability 0, except where `fields` override a column."""
    defaults = {
        "classes": np.zeros(count, np.int64),
        "probabilities": np.zeros(count, np.float32),
        "scores": np.zeros(count, np.float32),
        "prototype_z_scores": np.zeros(count, np.float32),
    }
    return KnownClassPredictions(**defaults | fields)


def make_names(ids, scores=0.5):
    """Build the names of R regions from [R] or [R, K] ids, and from scores that broadcast to them."""
    scores = np.broadcast_to(np.float16(scores), np.shape(ids))
    return NamePredictions(ids=np.reshape(ids, (len(ids), -1)), scores=scores.reshape(len(ids), -1))


def make_regions(embeddings, **fields):
    """Build one region per image, of no known class and with every optional group, except where `fields` override."""
    count = len(embeddings)
    defaults = {
        "image_indices": np.arange(count),
        "boxes": np.tile(np.float32([0, 0, 10, 10]), (count, 1)),
        "scores": np.full(count, 0.6, np.float32),
        "truncated_side_counts": np.zeros(count, np.int64),
        "vote_counts": np.full(count, 8),
        "known": make_known_predictions(count),
        "regression_pairs": RegressionPairs(
            box_features=np.zeros((count, REGRESSION_PAIRS_PER_REGION * BOX_FEATURE_DIM), np.float16),
            box_deltas=np.zeros((count, REGRESSION_PAIRS_PER_REGION * 4), np.float32),
        ),
    }
    return Regions(embeddings=np.asarray(embeddings, np.float16), **defaults | fields)


def make_blobs(class_count, size_per_class, noise=0.15, dim=32, seed=0):
    """Return embeddings around `class_count` centers, and the class of each. `seed` changes only the noise."""
    labels = np.repeat(np.arange(class_count), size_per_class)
    centers = np.random.default_rng(0).normal(size=(class_count, dim))
    return centers[labels] + noise * np.random.default_rng(seed + 1).normal(size=(len(labels), dim)), labels
