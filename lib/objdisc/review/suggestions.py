"""The names that a model suggests for a run's clusters."""

import json
from collections.abc import Collection, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from objdisc.review.schema import REVIEW_FORMAT
from objdisc.review.state import ClusterNames
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record, read_json_or_empty, read_versioned_record, write_json
from objdisc.structures.arrays import Array

SUGGESTIONS_FILE_NAME = "suggestions.json"
SUGGESTIONS_FORMAT = 1
MIN_CONFIDENCE = 0.12
MIN_MERGE_SIMILARITY = 0.5  # of two centroids; one name often covers several classes


class Suggestion(Record):
    """The most probable name of one cluster."""

    name: str
    confidence: float
    is_confident: Annotated[bool, Field(alias="sure")]

    @classmethod
    def from_scores(cls, class_scores: Array, class_names: Sequence[str]) -> Self:
        """Select a name from the [R, classes] scores of a cluster's exemplars.

        The confidence is the squared mean of the square roots, which favors a class that scores on every exemplar.
        """
        confidences = np.sqrt(class_scores).mean(axis=0) ** 2
        return cls(
            name=class_names[confidences.argmax()],
            confidence=round(float(confidences.max()), 3),
            is_confident=bool(confidences.max() >= MIN_CONFIDENCE),
        )


class Suggestions(Record):
    """The content of a run's `suggestions.json`."""

    model: str
    clustering: str  # the digest of the clustering that was named
    clusters: dict[int, Suggestion]
    is_automatic: Annotated[bool, Field(alias="automatic")] = False  # whether they came with the run, not from `name`
    review_digest: str = ""  # of the review file that was written with them

    @classmethod
    def read(cls, run_path: StoragePath, clustering_history: Collection[str]) -> Self | None:
        """Read a run's suggestions. Return None if it has none, or if their digest is not in `clustering_history`."""
        path = run_path / SUGGESTIONS_FILE_NAME
        if not path.is_file():
            return None
        suggestions = read_versioned_record(path, cls, SUGGESTIONS_FORMAT)
        return suggestions if suggestions.clustering in clustering_history else None

    @staticmethod
    def read_review_digest(run_path: StoragePath) -> str:
        """Return the `review_digest` of a run's suggestions, whichever clustering they are for."""
        return str(read_json_or_empty(run_path / SUGGESTIONS_FILE_NAME).get("review_digest", ""))

    def write(self, run_path: StoragePath) -> None:
        """Write the suggestions to the run directory."""
        header = {"format": SUGGESTIONS_FORMAT, "leaderboard_eligible": False}
        write_json(run_path / SUGGESTIONS_FILE_NAME, header | self.to_json())

    def get_confident_names(self) -> dict[int, str]:
        """Return the names that are not unsure, by cluster id."""
        return {cluster_id: item.name for cluster_id, item in self.clusters.items() if item.is_confident}

    def to_review_text(self, cluster_names: ClusterNames, centroids: Array) -> str:
        """Return a review file that names or merges the clusters whose entry in `cluster_names` is None.

        A cluster is merged into those of its name only if its centroid is similar to one of theirs. The text is
        formatted line by line, because PyYAML cannot write comments.
        """
        target_id_by_name = {
            name.casefold(): cluster_id
            for cluster_id, name in enumerate(cluster_names)
            if name and cluster_id in self.clusters
        }
        unnamed_ids = [cluster_id for cluster_id in self.clusters if not cluster_names[cluster_id]]
        name_lines = []
        merge_groups: dict[int, list[int]] = {}
        for cluster_id in sorted(unnamed_ids, key=lambda cluster_id: -self.clusters[cluster_id].confidence):
            suggestion = self.clusters[cluster_id]
            line = f"{cluster_id}: {json.dumps(suggestion.name, ensure_ascii=False)}  # {suggestion.confidence:.0%}"
            if not suggestion.is_confident:
                name_lines.append(f"  # {line}, unsure")
                continue
            target_id = target_id_by_name.setdefault(suggestion.name.casefold(), cluster_id)
            group = merge_groups.get(target_id, [target_id])
            if target_id == cluster_id:
                name_lines.append(f"  {line}")
            elif (centroids[group] @ centroids[cluster_id]).max() >= MIN_MERGE_SIMILARITY:
                merge_groups[target_id] = [*group, cluster_id]
            else:
                name_lines.append(f"  # {line}, but unlike cluster {target_id}")
        merge_lines = [
            f"  {' ' if index else '-'} - {cluster_id}  # {self.clusters[cluster_id].name}, "
            f"{self.clusters[cluster_id].confidence:.0%}"
            for group in merge_groups.values()
            for index, cluster_id in enumerate(group)
        ]
        header_lines = [
            f"# Suggested by {self.model!a}. Delete what is wrong, then: objdisc review RUN FILE",
            f"format: {REVIEW_FORMAT}",
            f'run: "{self.clustering}"',
        ]
        return "\n".join([*header_lines, "", "merge:", *merge_lines, "", "names:", *name_lines, ""])
