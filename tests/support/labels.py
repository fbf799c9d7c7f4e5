"""Labeled sets that are written from a table of files, and read as `objdisc check` reads them."""

import functools
import io
import json
from pathlib import Path

from PIL import ExifTags, Image

from objdisc.workflows.check import check_inputs

IMAGE = None  # as the content of a file: an image of `IMAGE_SIZE`
IMAGE_SIZE = (100, 80)
BOX = (10, 10, 50, 30)
BRICK = [("brick", *BOX)]
YOLO_LINE = "0 0.3 0.25 0.4 0.25\n"  # `BRICK`


@functools.cache
def encode_image(size=IMAGE_SIZE, orientation=1, image_format="JPEG"):
    """Return an image file whose stored size is `size`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    Image.new("RGB", size, "red").save(buffer, image_format, exif=exif)
    return buffer.getvalue()


def make_xml(corners=(11, 11, 50, 30), name="brick", header="", object_xml=""):
    """Return a VOC file with one object. The default is `BRICK`."""
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    return f"<annotation>{header}<object><name>{name}</name><bndbox>{box}</bndbox>{object_xml}</object></annotation>"


def make_json(entries_by_file_name, size=IMAGE_SIZE, **other_keys):
    """Return a COCO file with one `BRICK` for each file name, updated by that name's entry."""
    width, height = size
    content = {
        "images": [
            {"id": index, "file_name": file_name, "width": width, "height": height}
            for index, file_name in enumerate(entries_by_file_name)
        ],
        "categories": [{"id": 1, "name": "brick"}],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [10, 10, 40, 20], **entry}
            for index, entry in enumerate(entries_by_file_name.values())
        ],
    }
    return json.dumps(content | other_keys)


def write_files(directory, files):
    """Write text, bytes, `IMAGE`, or a symbolic link to a `Path`, for each relative path in `files`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif isinstance(content, str):
            path.write_bytes(content.encode())
        else:
            path.write_bytes(encode_image() if content is IMAGE else content)


def check_files(directory, files, source="."):
    """Write `files`, and return the result of checking `source`, and the objects in pixels by file name."""
    write_files(directory, files)
    result = check_inputs(directory / source, None)
    objects = {
        image.file_name: [
            (annotation.name, *(round(value * side) for value, side in zip(annotation.box, size * 2, strict=True)))
            for annotation in image.iterate_visible_annotations(size)
        ]
        for image, size in result.labeled_images
    }
    return result, objects
