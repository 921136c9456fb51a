"""Selects the frontal chest radiographs of a study that can be scored, and says why the others cannot."""

import filecmp
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import UnreadableFileError, parse_file
from analyzers.dicom.paths import file_message
from analyzers.dicom.studies import Study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Floats, Source
from analyzers.radiograph.frontal_check import ImageClassification, ImageContent
from analyzers.radiograph.lung_fields import why_no_fields
from analyzers.radiograph.reading import Radiograph, describe_pixel_size, read_radiograph
from analyzers.radiograph.tags import (
    RadiographTags,
    is_labelled_radiograph,
    may_be_radiograph,
    read_radiograph_tags,
)

MAX_RADIOGRAPHS = 64  # in one study; a skeletal survey has about 30
MIN_AGE_YEARS = 18
MIN_SIDE_PX = 128


@dataclass(frozen=True)
class ChestRadiograph:
    picture: Floats
    source: Source
    warnings: tuple[str, ...]
    lifted_limits: tuple[str, ...]


@dataclass(frozen=True)
class RejectedRadiograph:
    instance: Instance
    label: str
    reason: str
    may_be_chest: bool  # if so, a study with nothing better is declined; otherwise it has no result


@dataclass(frozen=True)
class RadiographSelection:
    chests: list[ChestRadiograph]
    rejected: list[RejectedRadiograph]

    @property
    def passed_over(self) -> dict[str, str]:
        """The reasons for rejection, by series UID, or by SOP instance UID if the series is partly used."""
        used = {chest.source.uid for chest in self.chests}
        files = {each.instance: each.reason for each in self.rejected}
        return {f.sop_instance_uid if f.series_uid in used else f.series_uid: why for f, why in files.items()}


def choose_chests(
    study: Study, views: Collection[str], *, force: bool = False, needs_fields: bool = False
) -> RadiographSelection:
    """Select at least one chest in an accepted view, or raise `UnfitInputError` or `NotApplicableError`.

    `needs_fields` also rejects a chest whose lung fields cannot be found.
    """
    with without_pydicom_warnings():
        examined = [_examine(copies, views, force, needs_fields) for copies in _copies_by_instance(study)]
    chests = [each for each in examined if isinstance(each, ChestRadiograph)]
    selection = RadiographSelection(chests, [e for e in examined if isinstance(e, RejectedRadiograph)])
    if not chests:
        raise _no_chest_error(selection)
    # If some image is within the limits, `force` is not needed and must not add the others.
    forced = [chest for chest in chests if chest.lifted_limits]
    if 0 < len(forced) < len(chests):
        return choose_chests(study, views, needs_fields=needs_fields)
    return selection


def _copies_by_instance(study: Study) -> list[list[Instance]]:
    """Group the files that may be radiographs by SOP instance UID."""
    candidates = list(filter(may_be_radiograph, study.instances))
    # In such studies, captures with a generic modality are CT scouts and renderings, or scanned paperwork.
    if len(candidates) > MAX_RADIOGRAPHS or any(each.modality == "CT" for each in study.instances):
        candidates = list(filter(is_labelled_radiograph, candidates))
    copies: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in candidates:
        copies[instance.sop_instance_uid].append(instance)
    if (count := len(copies)) > MAX_RADIOGRAPHS:
        raise UnfitInputError(f"The study has {count} radiographs, over the limit of {MAX_RADIOGRAPHS}.")
    return list(copies.values())


def _examine(
    copies: Sequence[Instance], views: Collection[str], force: bool, needs_fields: bool
) -> ChestRadiograph | RejectedRadiograph:
    instance, header = copies[0], _read_header(copies[0])
    tags = read_radiograph_tags(header)
    source = _source(instance, header, tags.view)
    tags_allow_chest = is_labelled_radiograph(instance) and not tags.other_body_part
    try:
        radiograph = read_radiograph(instance, header)
        _require_same_pixels(radiograph, copies)
    except UnfitInputError as error:
        return RejectedRadiograph(instance, source.label, str(error), tags_allow_chest)
    if reason := _why_unscorable(tags, radiograph.classification):
        if _may_be_chest(tags, radiograph.classification, tags_allow_chest):
            return RejectedRadiograph(instance, source.label, reason, may_be_chest=True)
        reason = f"Its body part is {tags.other_body_part}." if tags.other_body_part else "It shows no chest."
        return RejectedRadiograph(instance, source.label, reason, may_be_chest=False)
    limits = tuple(_exceeded_limits(tags, radiograph, views))
    if limits and not force:
        return RejectedRadiograph(instance, source.label, " ".join(limits), may_be_chest=True)
    if needs_fields and (reason := why_no_fields(radiograph.picture)):
        return RejectedRadiograph(instance, source.label, reason, may_be_chest=True)
    return ChestRadiograph(radiograph.picture, source, tuple(_warnings(tags, radiograph, views)), limits)


def _why_unscorable(tags: RadiographTags, classification: ImageClassification) -> str | None:
    """Return a reason for rejection that `force` does not lift, if there is one."""
    if tags.is_for_processing:
        return "It is a raw image (FOR PROCESSING): send the one for presentation."
    if classification.content is ImageContent.LATERAL:
        return "It looks like a lateral view, and a frontal view of the whole chest is needed."
    if not classification.is_frontal:
        return "It does not show a frontal view of the whole chest."
    if classification.quarter_turns:
        pose = "is upside down" if classification.quarter_turns == 2 else "is rotated by 90°"
        return f"The chest {pose}: turn it upright, or correct its Patient Orientation, and send it again."
    if classification.is_negative:
        return "It is a negative, with black bones: send it with white bones."
    return None


def _exceeded_limits(tags: RadiographTags, radiograph: Radiograph, views: Collection[str]) -> Iterator[str]:
    """Yield the reasons for rejection that `force` lifts."""
    if tags.view and tags.view not in views:
        yield f"Its view is labelled {tags.view}, and the model takes {' or '.join(views)} only."
    if tags.age_years is not None and tags.age_years < MIN_AGE_YEARS:
        yield f"The patient is under {MIN_AGE_YEARS}, and the score is for adults."
    if tags.other_body_part:
        yield f"Its body part is labelled {tags.other_body_part}, not CHEST."
    if tags.is_subtracted:
        yield "It is labelled as a bone or soft-tissue image, and the model takes standard radiographs only."
    if min(radiograph.picture.shape) < MIN_SIDE_PX:
        yield f"It is a thumbnail, under {MIN_SIDE_PX} pixels a side, and the model takes full-size images."


def _warnings(tags: RadiographTags, radiograph: Radiograph, views: Collection[str]) -> Iterator[str]:
    yield from radiograph.warnings
    if tags.view is None:
        yield f"The view is not stated. The score applies only to {' or '.join(views)} views."
    if tags.age_years is None:
        yield "The patient's age is not stated. The score applies only to adults."
    if radiograph.classification.content is ImageContent.MIRRORED:
        yield "The heart seems to lie on the patient's right: check that the image is not mirrored."


def _may_be_chest(tags: RadiographTags, classification: ImageClassification, tags_allow_chest: bool) -> bool:
    if classification.is_frontal:
        return not tags.other_body_part
    return tags_allow_chest and (tags.is_chest or classification.content is ImageContent.LATERAL)


def _read_header(instance: Instance) -> Header:
    try:
        return parse_file(instance.path).header
    except UnreadableFileError as error:
        raise UnfitInputError(str(error)) from error


def _require_same_pixels(radiograph: Radiograph, copies: Sequence[Instance]) -> None:
    for copy in copies[1:]:
        if filecmp.cmp(copies[0].path, copy.path, shallow=False):
            continue
        first, other = radiograph.picture, read_radiograph(copy, _read_header(copy)).picture
        if other.shape != first.shape or not np.allclose(other, first, atol=1e-5):
            problem = "has the UID of another image, and different pixels"
            raise UnfitInputError(file_message(copy.path, problem))


def _source(instance: Instance, header: Header, view: str | None) -> Source:
    number, description = header.integer("SeriesNumber"), header.text("SeriesDescription")
    label = "an unnumbered series" if number is None else f"series {number}"
    label += f' "{description}"' if description else ""
    if (image := header.integer("InstanceNumber")) not in (None, 1):
        label += f", image {image}"
    acquisition = ", ".join(filter(None, (view, describe_pixel_size(header))))
    return Source(instance.series_uid, label, acquisition, (instance.as_frame(),))


def _no_chest_error(selection: RadiographSelection) -> Exception:
    if unfit := [each for each in selection.rejected if each.may_be_chest]:
        sentences = (f"The radiograph in {each.label} cannot be scored. {each.reason}" for each in unfit[:3])
        return UnfitInputError(" ".join(sentences), selection.passed_over)
    reasons = dict.fromkeys(each.reason for each in selection.rejected[:3])
    return NotApplicableError(" ".join(["No image of this study is a chest radiograph.", *reasons]))
