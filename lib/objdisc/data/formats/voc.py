"""PASCAL VOC: one XML file per image."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from objdisc.data.annotations import ExportedImage, LabelError, group_by_split
from objdisc.data.formats.matching import match_labels, select_images
from objdisc.data.formats.reading import ImageLabels, LabeledPath, Reading, format_file_error
from objdisc.data.sources import IMAGE_SUFFIXES
from objdisc.storage.files import map_in_threads, read_text, write_bytes
from objdisc.storage.paths import StoragePath, get_relative_path
from objdisc.structures.boxes import Box

_TRAINING_SPLIT_NAMES = ("trainval.txt", "train.txt")


class _VocFile(NamedTuple):
    labels: ImageLabels
    image_name: str = ""  # from <filename>
    is_voc: bool = True


def read_voc(directory: StoragePath, reading: Reading) -> None:
    """Read the XML files under `directory`. If a training split is listed, read only its files."""
    paths = reading.list_files(directory)
    xml_paths = [path for path in paths if path.suffix.lower() == ".xml"]
    if not xml_paths:
        return
    root = reading.root = _find_root(directory, xml_paths, has_images=bool(select_images(paths)))
    xml_paths = [path for path in xml_paths if path.parts[: len(root.parts)] == root.parts]
    image_paths = select_images(reading.list_files(root / "JPEGImages" if (root / "JPEGImages").is_dir() else root))
    image_stems = {path.stem for path in image_paths}
    files = {}
    for file in map_in_threads(_read_xml_file, _select_training_split(reading, xml_paths)):
        labels = file.labels
        if not file.is_voc:
            reading.report(labels.path, labels.errors[0])
        elif labels.annotations or labels.errors or labels.path.stem in image_stems:
            files[labels.path] = file
        else:
            reading.report(labels.path, "it has no objects")
    image_names = {path: file.image_name for path, file in files.items()}
    matches = match_labels(reading, image_names, image_paths, "annotations", search="always")
    reading.add_images(LabeledPath(image_path, path.stem, files[path].labels) for path, image_path in matches.items())


def write_voc(images: Sequence[ExportedImage], class_names: Mapping[int, str], directory: StoragePath) -> None:
    """Write one XML file per image into `directory/Annotations`, and the splits into `directory/ImageSets/Main`."""

    def write_xml_file(image: ExportedImage) -> None:
        root = Element("annotation")
        _add_children(root, folder="images", filename=image.file_name)
        _add_children(SubElement(root, "size"), width=image.size[0], height=image.size[1], depth=3)
        for class_id, box in zip(image.class_ids, image.boxes.round().astype(int).tolist(), strict=True):
            element = SubElement(root, "object")
            _add_children(element, name=class_names[class_id], difficult=0)
            # VOC coordinates are 1-based and inclusive.
            x1, y1, x2, y2 = box
            xmax = max(x2, 1)
            ymax = max(y2, 1)
            xmin = min(x1 + 1, xmax)
            ymin = min(y1 + 1, ymax)
            _add_children(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        write_bytes(directory / f"Annotations/{image.stem}.xml", ElementTree.tostring(root, "utf-8"))

    map_in_threads(write_xml_file, images)
    for split, split_images in {**group_by_split(images), "trainval": images}.items():
        lines = (f"{image.stem}\n" for image in split_images)
        write_bytes(directory / f"ImageSets/Main/{split}.txt", "".join(lines).encode())


def _find_root(directory: StoragePath, xml_paths: list[StoragePath], has_images: bool) -> StoragePath:
    """Return the data set's root, which has its split lists, also if `directory` is VOCdevkit/ or Annotations/."""
    roots = sorted({path.parent.parent for path in xml_paths if path.parent.name == "Annotations"}, key=str)
    if len(roots) > 1:
        raise LabelError(
            f"{directory} contains {len(roots)} VOC data sets, such as {roots[0]} and {roots[1]}; give one"
        )
    if roots:
        return roots[0]
    return directory.parent if directory.name.lower() in ("annotations", "labels") and not has_images else directory


def _select_training_split(reading: Reading, xml_paths: list[StoragePath]) -> list[StoragePath]:
    split_paths = (reading.root / "ImageSets" / "Main" / name for name in _TRAINING_SPLIT_NAMES)
    split_path = reading.declaration = next((path for path in split_paths if path.is_file()), None)
    if split_path is None:
        return xml_paths
    # CVAT lists an image in a subdirectory as "directory/name".
    names_by_path = {
        path: {path.stem, str(get_relative_path(path.parent / path.stem, reading.root / "Annotations"))}
        for path in xml_paths
    }
    existing_names = set[str]().union(*names_by_path.values())
    lines = filter(None, map(str.strip, read_text(split_path).splitlines()))
    listed_names = {line if line in existing_names else _remove_image_suffix(line) for line in lines}
    for name in sorted(listed_names - existing_names):
        reading.reject(split_path, f"it lists {name!r}, which has no XML file")
    return [path for path in xml_paths if names_by_path[path] & listed_names]


def _remove_image_suffix(line: str) -> str:
    path = PurePosixPath(line)
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else line


def _read_xml_file(path: StoragePath) -> _VocFile:
    try:
        root = ElementTree.fromstring(path.read_bytes())
        width, height = (float(root.findtext(f"size/{tag}", "").strip() or 0) for tag in ("width", "height"))
    except PermissionError as error:
        return _VocFile(ImageLabels(path, errors=[format_file_error(path, error)]))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return _VocFile(ImageLabels(path, errors=[f"it is not VOC XML: {error}"]))
    if root.tag != "annotation":
        reason = f"it is not VOC XML: its root is <{root.tag}>, not <annotation>; export as VOC, COCO or YOLO"
        return _VocFile(ImageLabels(path, errors=[reason]), is_voc=False)
    labels = ImageLabels(path, declared_size=(width, height))
    # Direct children only: a <part> is not an object.
    for number, element in enumerate(root.findall("object"), start=1):
        try:
            _add_object(labels, element, f"object {number}")
        except ValueError as error:
            labels.errors.append(f"object {number}: {error}")
    return _VocFile(labels, PurePosixPath(root.findtext("filename", "").strip().replace("\\", "/")).name)


def _add_object(labels: ImageLabels, element: Element, location: str) -> None:
    xmin, ymin, xmax, ymax = (_get_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    rotation_path = "attributes/attribute[name='rotation']/value"  # CVAT
    rotation = _get_number(element, rotation_path) if element.findtext(rotation_path) else 0
    labels.add_box(location, _get_text(element, "name"), _to_box(xmin, ymin, xmax, ymax), rotation)


def _to_box(xmin: float, ymin: float, xmax: float, ymax: float) -> Box:
    """Convert 1-based inclusive coordinates. If two are swapped, they stay swapped."""
    x1, x2 = (xmin - 1, xmax) if xmin - 1 <= xmax else (xmin, xmax - 1)
    y1, y2 = (ymin - 1, ymax) if ymin - 1 <= ymax else (ymin, ymax - 1)
    return x1, y1, x2, y2


def _get_number(element: Element, child_path: str) -> float:
    text = _get_text(element, child_path)
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"<{child_path}> must be a number such as 12.5, got {text!r}") from None


def _get_text(element: Element, child_path: str) -> str:
    text = element.findtext(child_path, "").strip()
    if not text:
        raise ValueError(f"it has no <{child_path}>")
    return text


def _add_children(element: Element, **values_by_tag: object) -> None:
    for tag, value in values_by_tag.items():
        SubElement(element, tag).text = str(value)
