"""Listing image files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path, PurePosixPath

from objdisc.data.image_ids import assign_image_ids
from objdisc.data.images import ImageRecord, has_image_header
from objdisc.data.problems import InputProblem
from objdisc.data.traversal import GENERATED_MARKER_NAME, DirectoryTree, FileEntry, scan_directory
from objdisc.errors import InputError
from objdisc.storage.files import write_bytes
from objdisc.storage.paths import StoragePath


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


_PRIMARY_SUFFIXES = _parse_suffixes("jpg jpeg png webp bmp tif tiff")  # never extend: see `scan_images`
IMAGE_SUFFIXES = _PRIMARY_SUFFIXES | _parse_suffixes("apng avif gif heic heif hif jfi jfif jif jpe mpo pjp pjpeg")
_UNSUPPORTED_SUFFIXES = {
    "camera RAW files are not read; convert it to JPEG": _parse_suffixes(
        "3fr arw cr2 cr3 crw dcr dng erf fff gpr iiq k25 kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf "
        "srw x3f"
    ),
    "videos are not read; extract its frames as JPEG files": _parse_suffixes(
        "3g2 3gp asf avi avifs flv h264 h265 heics heifs hevc insv m2ts m4v mjpeg mjpg mkv mov mp4 mpeg mpg mts mxf "
        "ogv vob webm wmv"
    ),
    "this format is not read; convert it to JPEG or PNG": _parse_suffixes(
        "ai bpg btf cur czi dcm dds dib dicom djvu emf eps exr fit fits flif hdp hdr icns ico insp j2c j2k jls jng jp2 "
        "jpc jpf jpx jxl jxr kra lif lsm nd2 ndpi nii ora pam pbm pcx pdf pfm pgm pict pnm ppm psb psd qoi ras sgi svg "
        "svgz svs tga wbmp wdp wmf xbm xcf xpm"
    ),
}
_SKIP_REASONS = {suffix: reason for reason, suffixes in _UNSUPPORTED_SUFFIXES.items() for suffix in suffixes}


@dataclass(frozen=True)
class ImageListing:
    """The images of a source, and what else it has that looks like an image or may contain images."""

    images: list[ImageRecord]
    problems: list[InputProblem]  # sorted by path


def scan_images(source: StoragePath) -> ImageListing:
    """List the images at any depth of a directory, and what is skipped. `source` may also be a single image.

    The primary images come first: those with one of `_PRIMARY_SUFFIXES` that are not in a linked directory. Stored runs
    refer to their order and ids, which other images therefore never change. Each group is sorted by path.

    Raises:
        InputError: if `source` has no images.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if not source.is_dir() and source.suffix.lower() not in IMAGE_SUFFIXES:
        reason = _SKIP_REASONS.get(source.suffix.lower())
        raise InputError(f"{source}: {reason}" if reason else f"{source} is not an image or a directory of images")
    tree = scan_directory(source) if source.is_dir() else DirectoryTree([FileEntry((source.name,), source)])

    primary_files = []
    other_files = []
    for file in tree.files:
        suffix = file.path.suffix.lower()
        if suffix in _PRIMARY_SUFFIXES and not file.is_in_linked_directory:
            primary_files.append(file)
        elif suffix in IMAGE_SUFFIXES:
            other_files.append(file)
        elif suffix in _SKIP_REASONS:
            tree.add_problem(file.path, _SKIP_REASONS[suffix])
        elif not suffix[1:].isalpha() and isinstance(file.path, Path) and has_image_header(file.path):
            # Downloads leave names such as `photo`, `photo.jpg.1` and `photo.jpg_large`.
            tree.add_problem(file.path, "it is an image without an image suffix; rename it")

    images = []
    for file, image_id in zip([*primary_files, *other_files], _assign_ids(primary_files, other_files), strict=True):
        try:
            images.append(ImageRecord.from_path(file.path, image_id))
        except (FileNotFoundError, PermissionError) as error:
            tree.add_problem(file.path, f"the file cannot be read: {error.strerror}")

    problems = sorted(tree.problems, key=attrgetter("path"))
    if not images and problems:
        raise InputError(f"{source} contains no images; problem 1 of {len(problems)} is {problems[0]}")
    if not images:
        raise InputError(f"{source} contains no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    return ImageListing(images, problems)


def list_images(source: StoragePath) -> list[ImageRecord]:
    """Return the images that `scan_images` finds."""
    return scan_images(source).images


def list_visible_files(directory: StoragePath, suffixes: Collection[str]) -> list[StoragePath]:
    """List the files that `scan_directory` finds and that have one of the lowercase `suffixes`, sorted by path."""
    return [file.path for file in scan_directory(directory).files if file.path.suffix.lower() in suffixes]


def mark_as_generated(directory: StoragePath) -> None:
    """Exclude an output directory from listings of its ancestors, in case it lies among the input images."""
    write_bytes(directory / GENERATED_MARKER_NAME, b"")


def _assign_ids(primary_files: Sequence[FileEntry], other_files: Sequence[FileEntry]) -> list[str]:
    relative_paths = [PurePosixPath(*file.relative_parts) for file in (*primary_files, *other_files)]
    primary_ids = assign_image_ids(relative_paths[: len(primary_files)])
    other_ids = assign_image_ids(relative_paths)[len(primary_files) :] if other_files else []
    return primary_ids + other_ids
