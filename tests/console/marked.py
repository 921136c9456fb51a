"""An analyzer whose scan and maps have known marks, for the tests of the slice viewer."""

from dataclasses import replace

import numpy as np

from analyzers.ct import segments
from analyzers.geometry import Box, Volume
from analyzers.results import LabelMap, SecondScan
from tests.node import tiny

SHAPE_ZYX, SPACING_ZYX_MM = (40, 35, 70), (3.0, 2.0, 1.0)
# A dense cube of 24 mm, near the patient's head, front and right. Its lobe is the right upper one.
MARK = Box(slice(28, 36), slice(3, 15), slice(6, 30))
ALIGNED = Box(slice(2, 38), slice(1, 34), slice(33, 69))  # on the patient's left
BACKGROUND_HU, MARK_HU, ALIGNED_HU = -1050, 150, -450  # grey levels 51, 255 and 153


class Marked(tiny.TinyPair):
    def run(self, case):
        (result,) = super().run(case)
        reference = result.findings.reference
        hu, labels = np.full(SHAPE_ZYX, BACKGROUND_HU, np.int16), np.zeros(SHAPE_ZYX, np.uint8)
        hu[MARK], labels[MARK] = MARK_HU, 1
        grid = replace(reference.grid, shape_zyx=SHAPE_ZYX, spacing_zyx_mm=SPACING_ZYX_MM)
        aligned = Volume(np.full_like(hu[ALIGNED], ALIGNED_HU), grid.crop(ALIGNED), reference.source)
        scan = replace(reference, hu=hu, grid=grid)
        findings = replace(
            result.findings,
            reference=scan,
            label_maps=(
                LabelMap("lungs", "Lungs", labels, segments.LUNGS),
                LabelMap("lobes", "Lobes", labels, segments.LOBES),
            ),
            second_scan=SecondScan("Expiration", scan, labels, aligned=aligned),
        )
        return [replace(result, findings=findings)]


def make_pair(study_uid, **attributes):
    depth, rows, columns = SHAPE_ZYX
    size = {"Rows": rows, "Columns": columns, "PixelData": bytes(2 * rows * columns)}
    return tiny.make_pair(study_uid, slices=depth, **size, **attributes)
