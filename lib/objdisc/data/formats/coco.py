"""COCO JSON: annotation files and detection results."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from objdisc.data.annotations import (
    BOX_DECIMALS,
    SCORE_DECIMALS,
    Annotation,
    CocoId,
    CocoIds,
    ExportedImage,
    LabelError,
    group_by_split,
    make_annotation,
)
from objdisc.data.formats.coco_images import find_coco_root, find_image_paths
from objdisc.data.formats.reading import ImageLabels, LabeledPath, Reading, enclose_rotated_box
from objdisc.errors import InputError, format_validation_error
from objdisc.storage.files import map_in_threads, read_text, write_bytes
from objdisc.storage.paths import StoragePath
from objdisc.structures.boxes import Box
from objdisc.structures.detections import DetectionBatch

_EXPORT_FILE_NAME = "coco.json"
_EXPORT_SPLIT_FILE_NAMES = {"train": "train.json", "val": "val.json"}
CHECKED_LABELS_DESCRIPTION = "Labels as objdisc check read them"
_SPLIT_FILE_PATTERN = re.compile(r"^instances_|(?<![a-z])(train|val|valid|validation|test)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class _InvalidEntry:
    message: str
    image_id: str | None


def _parse_id(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # pandas writes 7 as 7.0


def _validate_leniently(model: type[BaseModel]) -> PlainValidator:
    def validate_entry(value: Any) -> BaseModel | _InvalidEntry:
        try:
            return model.model_validate(value)
        except ValidationError as error:
            image_id = str(_parse_id(value.get("image_id"))) if isinstance(value, dict) else None
            return _InvalidEntry(format_validation_error(error), image_id)

    return PlainValidator(validate_entry)


type _Id = Annotated[str, BeforeValidator(_parse_id)]


class _CocoModel(BaseModel):
    # An id may be a number or a string, so all ids become strings.
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class _IdentifiedEntry(_CocoModel):
    id: _Id
    stored_id: Annotated[CocoId, BeforeValidator(_parse_id), Field(validation_alias="id")]


class CocoImage(_IdentifiedEntry):
    file_name: str = ""
    width: float | None = None
    height: float | None = None

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.file_name.replace("\\", "/"))


class CocoCategory(_IdentifiedEntry):
    name: str


class CocoAnnotation(_CocoModel):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, float, float, float]  # x, y, width, height
    crowd_flag: bool | None = Field(None, alias="iscrowd")
    is_mask: Annotated[bool, BeforeValidator(lambda value: isinstance(value, dict))] = Field(
        False, alias="segmentation"
    )
    attributes: Annotated[dict[str, Any], BeforeValidator(lambda value: value if isinstance(value, dict) else {})] = {}

    @property
    def iscrowd(self) -> bool:
        """Whether this is a crowd. CVAT, which always writes `occluded`, sets the flag on every mask."""
        return bool(self.crowd_flag) and not (self.is_mask and "occluded" in self.attributes)

    @property
    def box(self) -> Box:
        """The box before `rotation`."""
        x, y, width, height = self.bbox
        return x, y, x + width, y + height

    @property
    def rotation(self) -> float:
        """CVAT's rotation about the center, in degrees."""
        value = self.attributes.get("rotation")
        return value if isinstance(value, int | float) and abs(value) <= 360 else 0


class CocoFile(_CocoModel):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation]


class _LenientCocoFile(_CocoModel):
    """A COCO file in which each invalid entry becomes an `_InvalidEntry`."""

    info: Any = None
    images: list[Annotated[CocoImage | _InvalidEntry, _validate_leniently(CocoImage)]]
    categories: list[Annotated[CocoCategory | _InvalidEntry, _validate_leniently(CocoCategory)]]
    annotations: list[Annotated[CocoAnnotation | _InvalidEntry, _validate_leniently(CocoAnnotation)]]


def parse_coco_file(path: StoragePath) -> tuple[CocoFile, list[Annotation]]:
    """Read a COCO file in which every entry must be valid, without looking for its images.

    Returns:
        The file's content, and the class name and box of each entry of its `annotations`.
    """
    coco = _parse_json(path, CocoFile)
    class_names = {category.id: category.name.strip() for category in coco.categories}
    image_ids = {image.id for image in coco.images}
    if len(image_ids) < len(coco.images) or len(class_names) < len(coco.categories):
        raise InputError(f"{path} has a duplicate id in `images` or `categories`")
    annotations = []
    for index, entry in enumerate(coco.annotations):
        if entry.image_id not in image_ids:
            raise InputError(f"{path}: annotation {index} refers to the unlisted image {entry.image_id}")
        if entry.category_id not in class_names:
            raise InputError(f"{path}: annotation {index} refers to the unlisted category {entry.category_id}")
        box = enclose_rotated_box(entry.box, entry.rotation)
        annotations.append(make_annotation(class_names[entry.category_id], box, path))
    return coco, annotations


def read_coco(source: StoragePath, reading: Reading) -> None:
    """Read a COCO file, or a directory's. Crowd boxes are kept apart, because they outline no single object."""
    if source.is_dir():
        paths = _select_files(source, reading)
        reading.root = find_coco_root(source)
    else:
        paths = [source]
        reading.root = find_coco_root(source.parent)
    reading.known_paths.update(paths)
    reading.add_images([entry for path in paths for entry in _read_file(path, reading)])
    if len(paths) > 1:  # each file numbers its own entries
        reading.coco_ids = None


def is_coco_file(path: StoragePath) -> bool:
    """Return whether `path` looks like a user's COCO annotation file, without parsing it."""
    if path.suffix.lower() != ".json":
        return False
    try:
        content = path.read_bytes()
    except PermissionError:
        return False
    has_keys = b'"images"' in content and any(key in content for key in (b'"categories"', b'"bbox"'))
    has_name = path.name.startswith("instances_") or path.name.endswith(".coco.json")
    return (has_name or (has_keys and b'"annotations"' in content)) and not _has_marker(content)


def is_checked_labels_file(path: StoragePath) -> bool:
    """Return whether `path` was written with `CHECKED_LABELS_DESCRIPTION`."""
    return _has_marker(path.read_bytes())


def write_coco(
    images: Sequence[ExportedImage],
    class_names: Mapping[int, str],
    directory: StoragePath,
    description: str = "Model-labelled by objdisc",
    *,
    file_name: str = _EXPORT_FILE_NAME,
    round_boxes: bool = True,
) -> None:
    """Write an annotation file into `directory`. `class_names` maps category ids to names."""
    write_bytes(directory / file_name, encode_coco(images, class_names, description, round_boxes=round_boxes))


def write_coco_splits(images: Sequence[ExportedImage], class_names: Mapping[int, str], directory: StoragePath) -> None:
    """Write an annotation file of all images, and one for each split."""
    write_coco(images, class_names, directory)
    for split, split_images in group_by_split(images).items():
        write_coco(split_images, class_names, directory, file_name=_EXPORT_SPLIT_FILE_NAMES[split])


def encode_coco(
    images: Sequence[ExportedImage], class_names: Mapping[int, str], description: str, *, round_boxes: bool = True
) -> bytes:
    """Return the content of an annotation file. `class_names` maps category ids to names."""
    annotations: list[dict[str, object]] = []
    for image in images:
        scores = [math.nan] * len(image.class_ids) if image.scores is None else image.scores.tolist()
        for class_id, box, score in zip(image.class_ids, image.boxes.tolist(), scores, strict=True):
            bbox = to_coco_box(box, should_round=round_boxes)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image.id,
                    "category_id": class_id,
                    "bbox": bbox,
                    "area": bbox[2] * bbox[3],
                    "iscrowd": 0,
                    **({} if math.isnan(score) else {"score": round(score, SCORE_DECIMALS)}),
                }
            )
    content = {
        "info": {"description": description},
        "images": [
            {"id": image.id, "file_name": image.file_name, "width": image.size[0], "height": image.size[1]}
            for image in images
        ],
        "categories": [{"id": class_id, "name": name} for class_id, name in class_names.items()],
        "annotations": annotations,
    }
    return json.dumps(content).encode()


def encode_coco_results(
    detections: DetectionBatch,
    image_ids: Sequence[CocoId],
    image_names: Sequence[str],
    category_ids: Mapping[int, CocoId],
) -> bytes:
    """Return detections in COCO's results format.

    Args:
        image_ids: by image index.
        image_names: by image index, for the additional key `image`.
        category_ids: by class id. Detections of other classes are omitted.
    """
    arrays = detections.image_indices, detections.class_ids, detections.boxes, detections.scores
    results = [
        {
            "image_id": image_ids[image_index],
            "image": image_names[image_index],
            "category_id": category_ids[class_id],
            "bbox": to_coco_box(box),
            "score": round(score, SCORE_DECIMALS),
        }
        for image_index, class_id, box, score in zip(*(array.tolist() for array in arrays), strict=True)
        if class_id in category_ids
    ]
    return json.dumps(results).encode()


def to_coco_box(box: Sequence[float], *, should_round: bool = True) -> list[float]:
    """Convert `x1, y1, x2, y2` to `x, y, width, height`, by default rounded to two decimals."""
    x1, y1, x2, y2 = box
    values = [x1, y1, x2 - x1, y2 - y1]
    return [round(value, BOX_DECIMALS) for value in values] if should_round else values


def _has_marker(content: bytes) -> bool:
    """Compare bytes, so that a file that another program has saved again no longer counts."""
    return content.startswith(json.dumps({"info": {"description": CHECKED_LABELS_DESCRIPTION}}).encode()[:-1])


def _parse_json[Model: BaseModel](path: StoragePath, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"{path} is not COCO JSON: {format_validation_error(error)}") from error


def _select_files(directory: StoragePath, reading: Reading) -> list[StoragePath]:
    """Return the directory's one COCO file, or its files for several splits."""
    json_paths = [path for path in reading.list_files(directory) if path.suffix.lower() == ".json"]
    paths = list(itertools.compress(json_paths, map_in_threads(is_coco_file, json_paths)))
    # COCO's own directory also has captions_*.json and person_keypoints_*.json.
    paths = [path for path in paths if not path.name.startswith(("captions_", "person_keypoints_"))] or paths
    if {path.name for path in paths} == {_EXPORT_FILE_NAME, *_EXPORT_SPLIT_FILE_NAMES.values()}:
        return [path for path in paths if path.name == _EXPORT_FILE_NAME]  # the splits of an export repeat it
    is_one_per_directory = len({path.name for path in paths}) <= 1
    if is_one_per_directory or all(_SPLIT_FILE_PATTERN.search(path.stem) for path in paths):
        return paths
    other_path = next(path for path in paths if path.name != paths[0].name)
    raise LabelError(f"{directory} has several COCO files, such as {paths[0]} and {other_path}; give one of them")


def _read_file(path: StoragePath, reading: Reading) -> Iterator[LabeledPath]:
    coco = _parse_json(path, _LenientCocoFile)
    images = _index_entries(coco.images, "images", path, reading)
    categories = _index_entries(coco.categories, "categories", path, reading)
    reading.coco_ids = CocoIds(
        {image.id: image.stored_id for image in images.values()},
        {category.name.strip(): category.stored_id for category in categories.values()},
    )
    is_label_studio = "Label Studio" in str(coco.info)

    # Some converters list a file once for each of its boxes, so labels are grouped by file name.
    first_images: dict[PurePosixPath, CocoImage] = {}
    labels_by_id: dict[str | None, ImageLabels] = {}
    for image in images.values():
        first_image = first_images.setdefault(image.path, image)
        if first_image is image:
            size = image.width or 0, image.height or 0
            labels_by_id[image.id] = ImageLabels(path, declared_size=size, is_known_upright=is_label_studio)
        else:
            labels_by_id[image.id] = labels_by_id[first_image.id]
            reading.report(path, f"it lists {image.file_name!r} again with the id {image.id}, so the boxes are joined")

    orphan_labels: dict[str | None, ImageLabels] = defaultdict(lambda: ImageLabels(path))
    for index, entry in enumerate(coco.annotations):
        location = f"annotations.{index}"
        if entry.image_id in images:
            location += f" (image {images[entry.image_id].file_name!r})"
        labels = labels_by_id.get(entry.image_id) or orphan_labels[entry.image_id]
        if isinstance(entry, _InvalidEntry):
            labels.errors.append(f"{location}: {entry.message}")
        elif entry.image_id not in images:
            labels.errors.append(f"{location}: it refers to the unlisted image {entry.image_id}")
        elif entry.category_id not in categories:
            labels.errors.append(f"{location}: it refers to the unlisted category {entry.category_id}")
        elif entry.iscrowd:
            labels.notes.append(f"{location}: a crowd box is not trained on")
            labels.crowd_annotations.append(Annotation(categories[entry.category_id].name.strip(), entry.box))
        else:
            labels.add_box(location, categories[entry.category_id].name.strip(), entry.box, entry.rotation)
    for labels in orphan_labels.values():
        reading.count_labels(labels)

    results = find_image_paths(list(first_images), path, reading)
    for image, result in zip(first_images.values(), results, strict=True):
        labels = labels_by_id[image.id]
        if not isinstance(result, str):
            yield LabeledPath(result, image.id, labels)
        elif labels.annotations or labels.errors:
            reading.count_labels(ImageLabels(path, errors=[result, *labels.errors]))
        else:
            reading.count_labels(ImageLabels(path, notes=[result, *labels.notes]))


def _index_entries[Entry: (CocoImage, CocoCategory)](
    entries: Sequence[Entry | _InvalidEntry], key: str, path: StoragePath, reading: Reading
) -> dict[str, Entry]:
    """Return the valid entries by id. An id that different entries share identifies none of them."""
    entries_by_id: dict[str, Entry] = {}
    shared_ids = set()
    for index, entry in enumerate(entries):
        if isinstance(entry, _InvalidEntry):
            reading.report(path, f"{key}.{index}: {entry.message}")
        elif entries_by_id.setdefault(entry.id, entry) != entry:
            shared_ids.add(entry.id)
            reading.report(path, f"{key}.{index}: duplicate id {entry.id}; no entry with this id is used")
    return {entry_id: entry for entry_id, entry in entries_by_id.items() if entry_id not in shared_ids}
