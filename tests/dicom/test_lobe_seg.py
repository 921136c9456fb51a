"""Another program's lobe SEG gives the same labels in each transfer syntax."""

import highdicom
import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes

from analyzers.dicom.instances import read_instance
from analyzers.dicom.lobe_seg import read_lobe_seg
from analyzers.errors import UnfitInputError
from tests.reports.sample_results import block_chest, write_scan

pytestmark = pytest.mark.slow


class Scan:
    """What `read_lobe_seg` needs of a stack, and a SEG of its two lungs, named as lobes."""

    def __init__(self, folder):
        volume, self.labels, _ = block_chest()
        volume = write_scan(volume, folder / "ct")
        self.grid, self.source, self.frame_of_reference_uid = volume.grid, volume.source, ""
        self.path = folder / "seg.dcm"

    def seg(self, kind, syntax=uid.ExplicitVRLittleEndian):
        segments = [
            highdicom.seg.SegmentDescription(n, name, codes.SCT.AnatomicalStructure, codes.SCT.Lung, "MANUAL")
            for n, name in enumerate(("RUL", "LLL"), 1)
        ]
        sources = [dcmread(frame.path) for frame in self.source.frames]
        identity = highdicom.UID(), 90, highdicom.UID(), 1, "Other", "Lobe finder", "1", "1"
        return highdicom.seg.Segmentation(
            sources, self.labels, kind, segments, *identity, transfer_syntax_uid=syntax
        )

    def read(self, seg):
        seg.save_as(self.path)
        return read_lobe_seg(read_instance(self.path), self)


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ImplicitVRLittleEndian),
        ("BINARY", uid.DeflatedExplicitVRLittleEndian),
        ("LABELMAP", uid.RLELossless),
        ("LABELMAP", uid.JPEGLSLossless),
    ],
)
def test_the_labels_are_read_in_each_transfer_syntax(tmp_path, kind, syntax):
    scan = Scan(tmp_path)
    seg = scan.seg(kind, uid.ExplicitVRLittleEndian if syntax.is_deflated else syntax)
    seg.file_meta.TransferSyntaxUID = syntax
    labels, levels = scan.read(seg)

    assert np.array_equal(labels, scan.labels)
    assert levels == {1: "upper", 2: "lower"}


def test_a_seg_whose_frames_span_too_many_slices_is_refused(tmp_path):
    scan = Scan(tmp_path)
    seg = scan.seg("BINARY")
    position = seg.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient
    position[2] += 20_000 * scan.grid.spacing_zyx_mm[0]

    with pytest.raises(UnfitInputError, match="slices, past the limit of 10,000"):
        scan.read(seg)
