"""Files from real scanners, compared with SimpleITK's reader."""

import numpy as np
import pytest
import SimpleITK

from analyzers.dicom.stacks import find_stacks, read_volume
from analyzers.dicom.studies import search_paths
from analyzers.geometry import PADDING_HU
from tests.dicom.scans import stack_in

pytestmark = [pytest.mark.real_scans, pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize(
    ("name", "padding_per_slice"),
    [
        ("abdomen", 55_772),
        ("kernels/sharp", 0),
        ("kernels/soft", 0),
        ("lidc-0002", 55_772),
        ("lidc-1011-contrast", 55_772),  # declares one value and fills with another
        ("lung1-001/ct", 0),
        ("popi/exhale", 0),
        ("popi/inhale", 0),
    ],
)
def test_a_real_series_reads_as_simpleitk_reads_it(shared, name, padding_per_slice):
    folder = shared / "data/ct" / name
    volume = read_volume(stack_in(folder))
    reference = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    is_real = volume.hu != PADDING_HU
    assert np.count_nonzero(~is_real) == padding_per_slice * len(volume.hu)
    assert np.array_equal(volume.hu[is_real], SimpleITK.GetArrayViewFromImage(reference)[is_real])
    for zyx in ((0, 0, 0), tuple(size - 1 for size in volume.hu.shape)):
        assert volume.grid.to_lps_mm(zyx) == pytest.approx(reference.TransformIndexToPhysicalPoint(zyx[::-1]))
    assert None not in volume.source.frames


def test_the_other_real_series_are_passed_over(shared):
    found = search_paths([shared / "data/ct"])
    reasons = [reason for study in found.studies for reason in find_stacks(study)[1].values()]
    assert reasons == ["It is a scout.", "It is a radiotherapy structure set, not a CT scan."]
    not_dicom = {path for pattern in ("*.csv", "*.nii.gz") for path in (shared / "data/ct").rglob(pattern)}
    assert set(found.unreadable) == not_dicom
    assert not any(study.conflict or study.damaged for study in found.studies)
