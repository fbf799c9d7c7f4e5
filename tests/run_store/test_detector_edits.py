from objdisc.inference.metadata import DetectorMetadata
from objdisc.run_store.detector_edits import merge_edits


def merge(original, edited, target, is_undo=False):
    detectors = (
        DetectorMetadata.model_construct(cluster_names=names, thresholds=thresholds)
        for names, thresholds in (original, edited, target)
    )
    merged = merge_edits(*detectors, is_undo)
    return merged.cluster_names, merged.thresholds


def test_review_overrides_only_what_it_changes():
    original = ([None, None, None], {0: 0.5, 1: 0.5, 2: 0.5})
    edited = (["cat", "dog", None], {0: 0.1, 1: 0.2})
    reviewed = ([None, "fox", None, None], {0: 0.5, 2: 0.5, 3: 0.5})
    assert merge(original, edited, reviewed) == (["cat", "fox", None, None], {0: 0.1, 3: 0.5})


def test_undo_keeps_edits_of_the_clusters_that_remain():
    reviewed = (["fox", None], {0: 0.5, 1: 0.5})
    edited = (["cat", "dog"], {0: 0.1, 1: 0.2})
    assert merge(reviewed, edited, ([None], {0: 0.5}), is_undo=True) == (["cat"], {0: 0.1})
