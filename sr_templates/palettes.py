"""Other colours for a label map's segments."""

from dataclasses import replace

from analyzers.results import LabelMap
from sr_templates.policy import Palette

_BLUE, _GREEN, _RED = (66, 120, 226), (58, 178, 108), (232, 68, 62)

# By segment key. The 3D-cPRM paper shows unclassified lung as normal.
_COLOURS_RGB: dict[Palette, dict[str, tuple[int, int, int]]] = {
    "standard": {},
    "paper": {"normal": _BLUE, "fsad": _GREEN, "emphysema": _RED, "unclassified": _BLUE},
}


def recoloured(label_map: LabelMap, palette: Palette) -> LabelMap:
    colours = _COLOURS_RGB[palette]
    segments = (replace(one, colour_rgb=colours.get(one.key, one.colour_rgb)) for one in label_map.segments)
    return replace(label_map, segments=tuple(segments))
