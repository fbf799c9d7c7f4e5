"""Where the stages store trained weights."""

from objdisc.inference.metadata import GENERATOR_FILE_NAME, get_full_cluster_file_name
from objdisc.run_store.record import ExtractResult
from objdisc.run_store.regions import list_increments
from objdisc.storage.artifacts import Artifact, ArtifactDirectory
from objdisc.storage.paths import StoragePath


def get_base_weights_path(base_directory: ArtifactDirectory) -> StoragePath:
    """Return the proposal generator's weights before self-training."""
    return base_directory.path / GENERATOR_FILE_NAME


def get_self_training_weights(extract_directory: ArtifactDirectory, round_number: int) -> Artifact:
    """Return the proposal generator's weights after a round of self-training, counted from 1."""
    return Artifact(extract_directory.path / f"round-{round_number}.safetensors")


def find_generator_weights(base_directory: ArtifactDirectory, extract_directory: ArtifactDirectory) -> StoragePath:
    """Return the generator's weights after the self-training, if any, of a complete `extract` stage."""
    first_increment = list_increments(extract_directory)[0]
    round_count = first_increment.read_metadata(ExtractResult).self_training_rounds
    if round_count:
        return get_self_training_weights(first_increment, round_count).path
    return get_base_weights_path(base_directory)


def get_head_weights(train_directory: ArtifactDirectory, group_index: int) -> Artifact:
    """Return the heads of one group of clusters."""
    return Artifact(train_directory.path / f"heads-{group_index:06}.safetensors")


def get_full_cluster_weights(train_directory: ArtifactDirectory, cluster_id: int) -> Artifact:
    """Return the fine-tuned backbone and generator of a cluster in `train.full_clusters`."""
    return Artifact(train_directory.path / get_full_cluster_file_name(cluster_id))
