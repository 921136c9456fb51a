"""What `render` returns."""

from dataclasses import dataclass, field
from typing import BinaryIO, Literal

from PIL.Image import Image
from pydicom import Dataset

Kind = Literal["sr", "seg", "capture"]


@dataclass(frozen=True)
class RenderedObject:
    name: str  # a file stem, unique in the rendering
    kind: Kind
    dataset: Dataset = field(repr=False)

    @property
    def sop_class_uid(self) -> str:
        return str(self.dataset.SOPClassUID)

    @property
    def series_uid(self) -> str:
        return str(self.dataset.SeriesInstanceUID)

    @property
    def sop_instance_uid(self) -> str:
        return str(self.dataset.SOPInstanceUID)

    def write(self, file: BinaryIO) -> None:
        """Write a Part 10 file in Explicit VR Little Endian."""
        self.dataset.save_as(file, enforce_file_format=True)


@dataclass(frozen=True)
class Rendering:
    objects: tuple[RenderedObject, ...]
    pages: tuple[Image, ...]
