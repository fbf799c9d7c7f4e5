"""The names under which a detector reports its clusters."""

from objdisc.inference.metadata import DetectorMetadata


def get_reported_names(metadata: DetectorMetadata) -> dict[int, str]:
    """Return the name of each reported cluster, by ascending id."""
    return {cluster_id: metadata.get_cluster_name(cluster_id) for cluster_id in sorted(metadata.thresholds)}
