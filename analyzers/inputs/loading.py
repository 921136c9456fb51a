"""From a labelled case's files to a network's input, by the path that an analysis takes."""

from collections.abc import Sequence
from pathlib import Path

from analyzers.errors import UnfitInputError
from analyzers.inputs import Sample
from analyzers.inputs.pair import load_pair
from analyzers.inputs.picture import picture_input
from analyzers.inputs.volume import load_volume
from analyzers.models.card import InputSpec
from analyzers.protocol import Options
from analyzers.radiograph.loading import load_radiograph


def load_sample(paths: Sequence[Path], spec: InputSpec, options: Options) -> Sample:
    """Read and preprocess one case, or raise one of `analyzers.errors`."""
    if spec.kind == "ct":
        return load_volume(paths, spec, options)
    if spec.kind != "radiograph":
        return load_pair(paths, spec, options)
    if len(paths) != 1:
        raise UnfitInputError("The case is a pair, and this model takes one radiograph.")
    return Sample(picture_input(load_radiograph(paths[0], spec), spec)[0])
