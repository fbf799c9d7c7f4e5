"""Storing suggested cluster names, and deriving them from the names that the proposal generator gave the regions."""

from objdisc.models.baked_vocabulary import VocabularyMetadata, get_public_model_name, is_baked_vocabulary
from objdisc.report.exemplars import MAX_PROMPT_EXEMPLAR_COUNT, read_exemplars
from objdisc.review.suggestions import Suggestion, Suggestions
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.storage.files import copy_path, write_bytes
from objdisc.storage.hashing import compute_cache_key

REVIEW_FILE_NAME = "suggested-review.yaml"


def update_suggestions(run: CompletedRun) -> Suggestions | None:
    """Return the run's suggestions. If its regions have names, first replace any that `name` did not write."""
    stored = Suggestions.read(run.path, run.cluster_result.clustering_history)
    base_path = run.stage_directories["base"].path
    is_current = stored and (not stored.is_automatic or stored.clustering == run.cluster_result.digest)
    if is_current or run.cluster_result.teacher or not is_baked_vocabulary(base_path):
        return stored
    vocabulary = VocabularyMetadata.read(base_path)
    clusters = {}
    for cluster_id, exemplars in enumerate(read_exemplars(run.open_cluster_store(), [])):
        if exemplars.names is not None:
            names = exemplars.names[: min(MAX_PROMPT_EXEMPLAR_COUNT, exemplars.typical_count)]
            class_scores = names.to_dense_scores(len(vocabulary.class_names))
            clusters[cluster_id] = Suggestion.from_scores(class_scores, vocabulary.class_names)
    suggestions = Suggestions(
        model=get_public_model_name(vocabulary.model_name),
        clustering=run.cluster_result.digest,
        clusters=clusters,
        is_automatic=True,
    )
    write_suggestions(run, suggestions)
    return suggestions


def write_suggestions(run: CompletedRun, suggestions: Suggestions) -> None:
    """Write `suggestions.json`, and a review that applies them. A review that the user has edited is backed up."""
    metadata = run.detector_metadata
    reported = {key: value for key, value in suggestions.clusters.items() if key in metadata.thresholds}
    centroids = run.open_cluster_store().read_summary().centroids
    text = suggestions.model_copy(update={"clusters": reported}).to_review_text(metadata.cluster_names, centroids)
    review_path = run.path / REVIEW_FILE_NAME
    if review_path.is_file():
        previous_content = review_path.read_bytes()
        is_edited = compute_cache_key(previous_content) != Suggestions.read_review_digest(run.path)
        if is_edited and previous_content != text.encode():
            copy_path(review_path, RunDirectory(run.path).make_backup_path() / REVIEW_FILE_NAME)
    write_bytes(review_path, text.encode())
    suggestions.model_copy(update={"review_digest": compute_cache_key(text.encode())}).write(run.path)
