"""How objects point at the images they were made from."""

from collections.abc import Iterable

from analyzers.geometry import Frame, Source
from sr_templates.encoding import Item, Value, item
from sr_templates.notice import SentObject
from sr_templates.rendering import RenderedObject


def reference(instance: Frame | RenderedObject | SentObject, **more: Value) -> Item:
    """SOP Instance Reference Macro (PS3.3 table 10-11)."""
    return item(
        ReferencedSOPClassUID=instance.sop_class_uid,
        ReferencedSOPInstanceUID=instance.sop_instance_uid,
        **more,
    )


def frame_reference(frame: Frame, **more: Value) -> Item:
    """Image SOP Instance Reference Macro (PS3.3 table 10-3)."""
    return reference(frame, **more, **({"ReferencedFrameNumber": frame.number} if frame.number else {}))


def instances_by_series(sources: Iterable[Source]) -> dict[str, list[Item]]:
    """Name each instance once, though it may hold many frames, and two scans may share a series."""
    series: dict[str, dict[str, Frame]] = {}
    for source in sources:
        for frame in filter(None, source.frames):
            series.setdefault(source.uid, {})[frame.sop_instance_uid] = frame
    return {uid: [reference(frame) for frame in frames.values()] for uid, frames in series.items()}


def nearest_frame(source: Source, z: int) -> tuple[int, Frame]:
    """Return the stored slice at `z`, or the closest to it where that one is missing, with its own z."""
    if frame := source.frames[z]:
        return z, frame
    stored = ((index, frame) for index, frame in enumerate(source.frames) if frame)
    return min(stored, key=lambda candidate: abs(candidate[0] - z))
