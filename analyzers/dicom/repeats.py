"""Images that a series holds twice."""

import filecmp
import hashlib
from collections.abc import Sequence
from pathlib import Path

from analyzers.dicom.decoding import read_frames
from analyzers.dicom.hounsfield import to_hounsfield
from analyzers.dicom.images import Image, are_alike
from analyzers.dicom.spacing import SAME_POSITION_MM
from analyzers.errors import UnfitInputError


class Repeats:
    """Compares images by geometry and densities, decoding a file at most once."""

    def __init__(self) -> None:
        self._digests: dict[Path, list[bytes]] = {}

    def are_same(self, a: Image, b: Image) -> bool:
        apart_mm = max(abs(x - y) for x, y in zip(a.position_lps_mm, b.position_lps_mm, strict=True))
        if apart_mm >= SAME_POSITION_MM or not are_alike(a.slice, b.slice):
            return False
        try:
            are_copies = a.index == b.index and filecmp.cmp(a.instance.path, b.instance.path, shallow=False)
            return are_copies or self._digest(a) == self._digest(b)
        except (UnfitInputError, OSError):
            return False

    def without_resent(self, images: Sequence[Image]) -> tuple[list[Image], Image | None]:
        """Keep one image of each SOP instance. Also return one that has another image's UID, if any."""
        kept: dict[tuple[str, int], Image] = {}
        impostors: list[Image] = []
        for image in images:
            first = kept.setdefault((image.instance.sop_instance_uid, image.index), image)
            if first is not image and (impostors or not self.are_same(first, image)):
                impostors.append(image)
        return [*kept.values(), *impostors], next(iter(impostors), None)

    def _digest(self, image: Image) -> bytes:
        file = image.instance
        if file.path not in self._digests:
            self._digests[file.path] = [
                hashlib.sha256(to_hounsfield(decode(), file.slices[index].encoding).data).digest()
                for index, decode in read_frames(file, range(len(file.slices)))
            ]
        return self._digests[file.path][image.index]
