import pytest

from analyzers.ct.fitness import faults_of
from analyzers.ct.kernels import Texture
from analyzers.ct.scans import Scan
from analyzers.dicom.stacks import Stack
from analyzers.lungs.chest import Chest
from analyzers.lungs.segmentation import find_lungs
from tests.chests import CPU


@pytest.fixture(scope="session")
def examine():
    """Return a function from a volume and header values to a Scan. Each volume's lungs are found once."""
    seen = {}

    def examined(volume, **header):
        if id(volume.hu) not in seen:
            chest = Chest.of(volume, CPU)
            lungs = find_lungs(chest)
            seen[id(volume.hu)] = volume, chest, lungs, Texture.of(volume, lungs)
        _, chest, lungs, texture = seen[id(volume.hu)]
        usual = {
            "source": volume.source,
            "grid": volume.grid,
            "age_years": 60,
            "kernel": "B30f",
            "patient_position": "HFS",
        }
        stack = Stack(**(usual | header))
        return Scan(stack, None, lungs, texture, faults_of(stack, chest, lungs), lambda: volume)

    return examined
