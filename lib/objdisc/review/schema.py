"""The review file, which the report saves and users edit."""

import re
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from objdisc.errors import InputError, format_validation_error
from objdisc.storage.files import read_yaml
from objdisc.storage.hashing import KeyRecord
from objdisc.storage.paths import StoragePath
from objdisc.structures.boxes import Box

REVIEW_FORMAT = 2
MAX_REVIEW_BYTES = 2 * 10**6
MAX_NAME_LENGTH = 100


def _reject_duplicate_ids(entries: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    validated_entries = validate(entries)
    if len(validated_entries) < len(entries):
        raise ValueError("a cluster has two entries, such as `3` and `cluster-3`; keep one")
    return validated_entries


def _validate_name(name: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name) or len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"a name must be one line of at most {MAX_NAME_LENGTH} characters")
    if re.fullmatch(r"cluster-\d+", name.strip()):
        raise ValueError(f"{name.strip()!r} is reserved for an unnamed cluster; use `merge` to join two clusters")
    return " ".join(name.split())


ClusterId = Annotated[NonNegativeInt, BeforeValidator(lambda text: str(text).lower().removeprefix("cluster-"))]
ClusterName = Annotated[str, BeforeValidator(lambda name: "" if name is None else name), AfterValidator(_validate_name)]
PartCount = Annotated[int, Field(ge=2, le=64)]  # the total number of parts
Score = Annotated[float, Field(ge=0, le=1)]


class _ReviewModel(BaseModel):
    """A mapping in the review file. A field's alias, or else its name, is its key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class RegionExclusion(_ReviewModel):
    """A region to drop from a cluster. Without `box`, it matches all of the cluster's regions in the image."""

    cluster: ClusterId
    image: str  # an image id or a file name
    box: Box | None = None

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this exclusion in a cache key."""
        return KeyRecord("Drop", cluster=self.cluster, image=self.image, box=self.box)


class RegionMove(_ReviewModel):
    """A region to move from `cluster` to the cluster `to`."""

    cluster: ClusterId
    image: str  # an image id or a file name
    box: Box
    to: ClusterId

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this move in a cache key."""
        return KeyRecord("Move", image=self.image, box=self.box, to=self.to)


class Review(_ReviewModel):
    """The edits in one review file."""

    run: str | None = None  # the digest of the clustering that was reviewed
    restore: list[ClusterId] = []
    names: Annotated[dict[ClusterId, ClusterName], WrapValidator(_reject_duplicate_ids)] = {}
    merge: list[Annotated[list[ClusterId], Field(min_length=2)]] = []
    reject: list[ClusterId] = []
    split: Annotated[dict[ClusterId, PartCount], WrapValidator(_reject_duplicate_ids)] = {}
    drop: list[RegionExclusion] = []
    move: list[RegionMove] = []
    min_score: Annotated[dict[ClusterId, Score], WrapValidator(_reject_duplicate_ids)] = {}

    @property
    def cluster_ids(self) -> set[int]:
        """The ids of all clusters that an edit refers to."""
        exclusion_ids = (exclusion.cluster for exclusion in self.drop)
        move_ids = ((move.cluster, move.to) for move in self.move)
        return set().union(
            self.restore, self.names, *self.merge, self.reject, self.split, exclusion_ids, *move_ids, self.min_score
        )


class _ReviewLoader(yaml.BaseLoader):
    """Loads every scalar but null as a string, so that the name "no" is not a boolean."""


_ReviewLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)


def read_review(path: StoragePath) -> Review:
    """Read and validate a review file, or raise `InputError`."""
    byte_count = path.stat().st_size
    if byte_count > MAX_REVIEW_BYTES:
        raise InputError(f"{path} has {byte_count:,} bytes; the limit for a review is {MAX_REVIEW_BYTES // 10**6} MB")
    content = read_yaml(path, _ReviewLoader)
    if not isinstance(content, dict):
        raise InputError(f"{path} should be a review: a YAML mapping such as `reject: [7, 9]`")
    content = {section: edits for section, edits in content.items() if edits not in ("", None)}
    file_format = content.pop("format", str(REVIEW_FORMAT))
    if file_format not in map(str, range(1, REVIEW_FORMAT + 1)):
        raise InputError(
            f"{path} has format {file_format!r} and this release reads up to {REVIEW_FORMAT}; upgrade objdisc"
        )
    try:
        return Review.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is not a review: {format_validation_error(error)}") from error
