"""pycocotools' own evaluation, as the reference."""

import json

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def evaluate_with_pycocotools(truth_path, results):
    """Return the summarized `COCOeval` of a list of COCO results."""
    coco = COCO()
    coco.dataset = json.loads(truth_path.read_text())
    for annotation_id, annotation in enumerate(coco.dataset["annotations"], start=1):
        annotation |= {"id": annotation_id, "area": 1}
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


def get_precision_curves(evaluation, class_name):
    """Return one class's [10, 101] precisions, by IoU threshold and recall."""
    (category_id,) = evaluation.cocoGt.getCatIds([class_name])
    return evaluation.eval["precision"][:, :, evaluation.params.catIds.index(category_id), 0, -1]
