"""Converting the clusters of releases 0.1.0 and 0.2.0, so that they can be reported and reviewed."""

from dataclasses import dataclass

import numpy as np

from objdisc.clustering.algorithm import Clustering
from objdisc.clustering.incremental import RegionIndex
from objdisc.run_store.clusters import ClusterStore
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.regions import RegionReader
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.parquet import read_table
from objdisc.structures.arrays import Array
from objdisc.structures.table import Table, column


@dataclass(frozen=True, kw_only=True)
class _StoredCentroids(Table):
    centroids: Array = column("centroids")
    known_classes: Array = column("known_classes")


def migrate_clusters(run: RunDirectory) -> None:
    """If a locked run's clusters have no digest, rewrite them in today's layout, with their ids, beside the old files.

    Those releases sharded the members by cluster, and stored no sizes or examples.
    """
    record = run.read_record()
    directories = run.get_recorded_directories(record)
    if not record.stages.cluster or record.stages.cluster.digest or not directories["cluster"].is_complete():
        return
    source = ClusterStore(directories["cluster"])
    members = source.read_assignments()
    member_index = RegionIndex(members)
    regions = RegionReader(directories["extract"]).select(lambda boxes: member_index.find(boxes) >= 0)
    cluster_ids = np.concatenate([members.cluster_ids[member_index.find(batch)] for batch in regions.read_batches()])
    summary = read_table(source.summary_path, _StoredCentroids)
    clustering = Clustering(source.read_projection(), cluster_ids, summary.centroids, summary.known_classes)

    directory_name = f"{record.stages.cluster.directory}-converted"
    target = ArtifactDirectory(run.path / directory_name)
    result = ClusterStore(target).write_clustering(regions, clustering, record.settings.seed)
    target.mark_complete(result)
    record.stages.cluster = result.model_copy(update={"directory": directory_name})
    run.write_record(record)
