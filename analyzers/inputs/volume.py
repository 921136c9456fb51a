"""VoxResNet's input: the lungs of one inspiratory CT."""

from collections.abc import Sequence
from pathlib import Path

from analyzers.ct.phases import Phase, prepare
from analyzers.ct.scans import INSPIRATION
from analyzers.ct.selection import choose_inspiration
from analyzers.inputs import Sample
from analyzers.inputs.cases import open_case
from analyzers.inputs.cells import PlacedInput, lung_input
from analyzers.models.card import InputSpec
from analyzers.protocol import Options


def volume_input(inspiration: Phase, spec: InputSpec) -> PlacedInput:
    scan = inspiration.cropped
    return lung_input([scan.hu], inspiration.in_lung, scan.grid, spec)


def load_volume(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Take the inspiration that `lung_density` would, from DICOM or NIfTI, or decline as it would."""
    case, found = open_case(paths, options)
    inspiration = prepare(choose_inspiration(found, force=options.force), INSPIRATION, case)
    return Sample(volume_input(inspiration, spec).values)
