"""Keeping the names and thresholds that a user edited in a run's `detector.json`."""

from objdisc.inference.metadata import DetectorMetadata


def merge_edits(
    original: DetectorMetadata, edited: DetectorMetadata, target: DetectorMetadata, is_undo: bool
) -> DetectorMetadata:
    """Return `target` with the changes from `original` to `edited`. A cluster id must mean the same in all three.

    A review that renames, rejects or merges a cluster overrides its edits. An undo overrides only the threshold of a
    cluster that it stops reporting.
    """
    names = list(target.cluster_names)
    for cluster_id, (original_name, name) in enumerate(zip(original.cluster_names, edited.cluster_names, strict=False)):
        if name != original_name and cluster_id < len(names) and (is_undo or names[cluster_id] == original_name):
            names[cluster_id] = name

    thresholds = dict(target.thresholds)
    for cluster_id in original.thresholds.keys() - edited.thresholds.keys():
        thresholds.pop(cluster_id, None)
    for cluster_id, threshold in edited.thresholds.items() - original.thresholds.items():
        is_removed = cluster_id in original.thresholds and cluster_id not in target.thresholds
        if cluster_id < len(names) and not is_removed:
            thresholds[cluster_id] = threshold
    return target.model_copy(update={"cluster_names": names, "thresholds": dict(sorted(thresholds.items()))})
