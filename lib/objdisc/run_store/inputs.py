"""The paths of a run's inputs, and the images and labels that they contain."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from objdisc.data.annotations import AnnotatedImage
from objdisc.data.catalog import ImageCatalog, ImageContentSet
from objdisc.data.formats.readers import read_annotations
from objdisc.data.image_ids import assign_unused_ids
from objdisc.data.images import ImageRecord
from objdisc.data.problems import InputProblem
from objdisc.data.sources import ImageListing, list_images, scan_images
from objdisc.errors import InputError
from objdisc.run_store.record import InputPaths, RunRecord
from objdisc.storage.paths import StoragePath, parse_path

_HELDOUT_REASON = "it is in --heldout, or a copy of an image there, so it is not trained on"


@dataclass(frozen=True)
class RunInputs:
    """A run's input paths. They include no discovery or held-out annotations, so no stage can read those."""

    labeled: StoragePath | None = None
    images: StoragePath | None = None
    heldout: StoragePath | None = None
    added_images: tuple[StoragePath, ...] = ()  # from `objdisc add`

    @classmethod
    def from_paths(cls, labeled: str | None, images: str | None, heldout: str | None) -> RunInputs:
        """Parse local paths or URIs."""
        return cls(
            labeled=parse_path(labeled) if labeled else None,
            images=parse_path(images) if images else None,
            heldout=parse_path(heldout) if heldout else None,
        )

    @classmethod
    def from_record(cls, record: RunRecord) -> RunInputs:
        """Return the inputs that `record` lists."""
        paths = record.inputs
        inputs = cls.from_paths(paths.labeled, paths.images, paths.heldout)
        return inputs.with_added_images(map(parse_path, record.added_images))

    def to_record(self) -> InputPaths:
        """Return the absolute paths for `run.json`."""
        paths = (self.labeled, self.images, self.heldout)
        labeled, images, heldout = (str(path.resolve()) if path else None for path in paths)
        return InputPaths(labeled=labeled, images=images, heldout=heldout)

    def with_added_images(self, sources: Iterable[StoragePath]) -> RunInputs:
        """Return the inputs with further sources of unlabeled images."""
        added_images = dict.fromkeys([*self.added_images, *(source.resolve() for source in sources)])
        return replace(self, added_images=tuple(added_images))

    def list_unlabeled_files(self) -> list[ImageRecord]:
        """List every image of `--images` and of the added sources that can be listed now, and read none."""
        images: list[ImageRecord] = []
        for source in filter(None, (self.images, *self.added_images)):
            with suppress(InputError):  # the run's images there then count as missing
                images = self.append_images(images, source, list_images(source))
        return images

    def append_images(
        self, images: Sequence[ImageRecord], source: StoragePath, source_images: Sequence[ImageRecord]
    ) -> list[ImageRecord]:
        """Return `images`, followed by those `source_images` whose paths they lack, with ids that name `source`."""
        source = source.resolve()
        directory = source.parent if source.is_file() else source
        is_main_source = self.images and self.images.resolve() in (source, directory)
        known_paths = {image.path for image in images}
        new_images = [image for image in source_images if image.path not in known_paths]
        return [*images, *assign_unused_ids(new_images, images, None if is_main_source else directory.name)]


class InputReader:
    """Reads a run's inputs and identifies their images. It keeps every held-out image, and its copies, from training.

    Attributes:
        problems: what was skipped or corrected so far.
    """

    def __init__(
        self, inputs: RunInputs, limit: int | None, catalog: ImageCatalog, recorded_heldout: Sequence[ImageRecord] = ()
    ) -> None:
        """`recorded_heldout` are further held-out images, whose digests `catalog` has."""
        self._inputs = inputs
        self._limit = limit
        self._catalog = catalog
        self._heldout = scan_images(inputs.heldout) if inputs.heldout else ImageListing([], [])
        self._heldout_content = ImageContentSet(catalog, [*self._heldout.images, *recorded_heldout])
        self.problems: list[InputProblem] = []

    def read_heldout_images(self) -> list[ImageRecord]:
        """Return the first `limit` held-out images."""
        self.problems += self._heldout.problems
        return self._catalog.identify_images("heldout", self._heldout.images[: self._limit])

    def read_unlabeled_images(self) -> list[ImageRecord]:
        """Return the first `limit` images of `--images`, and then the added ones."""
        source = self._inputs.images
        if not source:
            return []
        listing = scan_images(source)
        self.problems += listing.problems
        images = self._select_training_images(listing.images, source)
        for added_source in self._inputs.added_images:
            with suppress(InputError):  # the run's images there then count as missing
                images = self.append_source(images, added_source)
        return self._catalog.identify_images("unlabeled", images)

    def append_source(self, images: Sequence[ImageRecord], source: StoragePath) -> list[ImageRecord]:
        """Return `images`, followed by the images of `source` that are neither among them, nor copies, nor held out."""
        listing = scan_images(source)
        self.problems += listing.problems
        known_paths = {image.path for image in images}
        known_content = ImageContentSet(self._catalog, images)
        unknown_images = [image for image in listing.images if image.path not in known_paths]
        self._catalog.compute_digests(unknown_images)
        new_images = self._omit_images(unknown_images, known_content, "it is a copy of an image that the run has")
        return self._inputs.append_images(images, source, [*self._omit_images(new_images, self._heldout_content)])

    def read_labeled_images(self) -> list[AnnotatedImage]:
        """Return the first `limit` labeled images."""
        source = self._inputs.labeled
        if not source:
            return []
        dataset = read_annotations(source)
        self.problems += dataset.problems
        records = self._select_training_images([image.record for image in dataset.images], source)
        origins = {record.path: record.origin for record in self._catalog.identify_images("labeled", records)}
        return [
            replace(image, record=replace(image.record, origin=origins[image.record.path]))
            for image in dataset.images
            if image.record.path in origins
        ][: self._limit]

    def _select_training_images(self, images: Sequence[ImageRecord], source: StoragePath) -> list[ImageRecord]:
        self._catalog.compute_digests(images[: self._limit])  # in parallel, unlike the comparisons
        selected_images = list(itertools.islice(self._omit_images(images, self._heldout_content), self._limit))
        if not selected_images:
            raise InputError(
                f"every image of {source} is in --heldout, which is excluded from training; "
                "to detect on training images, omit --heldout and use `objdisc predict`"
            )
        return selected_images

    def _omit_images(
        self, images: Iterable[ImageRecord], omitted: ImageContentSet, reason: str = _HELDOUT_REASON
    ) -> Iterator[ImageRecord]:
        for image in images:
            if image in omitted:
                self.problems.append(InputProblem(image.path, reason))
            else:
                yield image
