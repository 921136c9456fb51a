"""Choosing, from a study's radiographs, every frontal chest that is fit to score."""

import filecmp
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import UnreadableFileError, parse_file
from analyzers.dicom.paths import file_message
from analyzers.dicom.studies import Study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Floats, Source
from analyzers.radiograph.frontal_check import ImageClassification, ImageContent
from analyzers.radiograph.reading import Radiograph, describe_pixels, read_radiograph
from analyzers.radiograph.tags import RadiographTags, may_be_radiograph, read_radiograph_tags, says_radiograph

MAX_RADIOGRAPHS = 64  # in a study; a skeletal survey has about 30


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
    why: str
    may_be_chest: bool


@dataclass
class RadiographSelection:
    chests: list[ChestRadiograph] = field(default_factory=list)
    refusals: list[RejectedRadiograph] = field(default_factory=list)

    @property
    def passed_over(self) -> dict[str, str]:
        """By series UID; by SOP instance UID where another image of the series is scored."""
        used = {chest.source.uid for chest in self.chests}
        files = {refusal.instance: refusal.why for refusal in self.refusals}
        return {f.sop_instance_uid if f.series_uid in used else f.series_uid: why for f, why in files.items()}


def choose_chests(
    study: Study, accepted_views: Collection[str], *, force: bool = False
) -> RadiographSelection:
    """Return at least one chest, or raise one of `analyzers.errors`."""
    choice = RadiographSelection()
    with without_pydicom_warnings():
        for copies in _images(study):
            match _examine(copies, accepted_views, force):
                case ChestRadiograph() as chest:
                    choice.chests.append(chest)
                case RejectedRadiograph() as refusal:
                    choice.refusals.append(refusal)
    if not choice.chests:
        raise _no_chest(choice)
    # Forcing is a last resort, and adds nothing where an image is fit as it is.
    forced = [chest for chest in choice.chests if chest.lifted_limits]
    return choose_chests(study, accepted_views) if 0 < len(forced) < len(choice.chests) else choice


def _images(study: Study) -> list[list[Instance]]:
    """Return the files of each SOP instance."""
    found = list(filter(may_be_radiograph, study.instances))
    # Captures of no stated modality are then a CT's scouts and renderings, or a scanned record.
    if len(found) > MAX_RADIOGRAPHS or any(each.modality == "CT" for each in study.instances):
        found = list(filter(says_radiograph, found))
    copies: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in found:
        copies[instance.sop_instance_uid].append(instance)
    if len(copies) > MAX_RADIOGRAPHS:
        raise UnfitInputError(
            f"The study has {len(copies)} radiographs, past the limit of {MAX_RADIOGRAPHS}."
        )
    return list(copies.values())


def _examine(
    copies: Sequence[Instance], accepted_views: Collection[str], force: bool
) -> ChestRadiograph | RejectedRadiograph:
    instance, header = copies[0], _header(copies[0])
    claims = read_radiograph_tags(header)
    source = _source(instance, header, claims.view)
    is_expected = says_radiograph(instance) and not claims.other_part
    try:
        radiograph = read_radiograph(instance, header)
        _require_same_pixels(radiograph, copies)
    except UnfitInputError as error:
        return RejectedRadiograph(instance, source.label, str(error), is_expected)
    if why := why_unscorable(claims, radiograph.sight):
        may_be_chest = _may_be_chest(claims, radiograph.sight, is_expected)
        return RejectedRadiograph(
            instance, source.label, why if may_be_chest else _what_else(claims), may_be_chest
        )
    limits = tuple(broken_limits(claims, radiograph, accepted_views))
    if limits and not force:
        return RejectedRadiograph(instance, source.label, " ".join(limits), True)
    return ChestRadiograph(
        radiograph.picture, source, tuple(doubts(claims, radiograph, accepted_views)), limits
    )


def _may_be_chest(claims: RadiographTags, sight: ImageClassification, is_expected: bool) -> bool:
    if sight.is_frontal:
        return not claims.other_part
    return is_expected and (claims.is_chest or sight.subject is ImageContent.LATERAL)


def _what_else(claims: RadiographTags) -> str:
    return f"Its body part is {claims.other_part}." if claims.other_part else "It shows no chest."


def _header(instance: Instance) -> Header:
    try:
        return parse_file(instance.path).header
    except UnreadableFileError as error:
        raise UnfitInputError(str(error)) from error


def _require_same_pixels(radiograph: Radiograph, copies: Sequence[Instance]) -> None:
    for copy in copies[1:]:
        if filecmp.cmp(copies[0].path, copy.path, shallow=False):
            continue
        picture = read_radiograph(copy, _header(copy)).picture
        if picture.shape != radiograph.picture.shape or not np.allclose(
            picture, radiograph.picture, atol=1e-5
        ):
            raise UnfitInputError(
                file_message(copy.path, "has the UID of another image, and different pixels")
            )


def _source(instance: Instance, header: Header, view: str | None) -> Source:
    number, description = header.integer("SeriesNumber"), header.text("SeriesDescription")
    label = "an unnumbered series" if number is None else f"series {number}"
    label += f' "{description}"' if description else ""
    if (image := header.integer("InstanceNumber")) not in (None, 1):
        label += f", image {image}"
    acquisition = ", ".join(filter(None, (view, describe_pixels(header))))
    return Source(instance.series_uid, label, acquisition, (instance.as_frame(),))


def _no_chest(choice: RadiographSelection) -> Exception:
    if unfit := [refusal for refusal in choice.refusals if refusal.may_be_chest]:
        reasons = (f"The radiograph in {each.label} cannot be scored. {each.why}" for each in unfit[:3])
        return UnfitInputError(" ".join(reasons), choice.passed_over)
    whys = dict.fromkeys(refusal.why for refusal in choice.refusals[:3])
    return NotApplicableError(" ".join(["No image of this study is a chest radiograph.", *whys]))


# MERGED: Whether a radiograph can be scored, in a radiographer's words.


ADULT_YEARS = 18
LEAST_SIDE = 128


def why_unscorable(claims: RadiographTags, sight: ImageClassification) -> str | None:
    """Say what no option can lift."""
    if claims.is_for_processing:
        return "It is a raw image (FOR PROCESSING): send the one for presentation."
    if sight.subject is ImageContent.LATERAL:
        return "It looks like a lateral view, and a frontal view of the whole chest is needed."
    if not sight.is_frontal:
        return "It does not show a frontal view of the whole chest."
    if sight.quarter_turns:
        lies = "is upside down" if sight.quarter_turns == 2 else "lies on its side"
        return f"The chest {lies}: turn it upright, or correct its Patient Orientation, and send it again."
    if sight.is_negative:
        return "It is a negative, with black bones: send it with white bones."
    return None


def broken_limits(
    claims: RadiographTags, radiograph: Radiograph, accepted_views: Collection[str]
) -> Iterator[str]:
    """Yield the acquisition limits that a frontal chest is outside, which `force` lifts."""
    if claims.view and claims.view not in accepted_views:
        yield f"Its view is labelled {claims.view}, and the model takes {' or '.join(accepted_views)} only."
    if claims.age_years is not None and claims.age_years < ADULT_YEARS:
        yield f"The patient is under {ADULT_YEARS}, and the score is for adults."
    if claims.other_part:
        yield f"Its body part is labelled {claims.other_part}, not CHEST."
    if claims.is_subtracted:
        yield "It is labelled as a bone or soft-tissue image, and the model takes standard ones."
    if min(radiograph.picture.shape) < LEAST_SIDE:
        yield f"It is a thumbnail, under {LEAST_SIDE} pixels a side, and the model takes full images."


def doubts(claims: RadiographTags, radiograph: Radiograph, accepted_views: Collection[str]) -> Iterator[str]:
    yield from radiograph.warnings
    if claims.view is None:
        yield f"The view is not stated. The score holds only for {' or '.join(accepted_views)} views."
    if claims.age_years is None:
        yield "The patient's age is not stated. The score holds only for adults."
    if radiograph.sight.subject is ImageContent.MIRRORED:
        yield "The heart seems to lie on the patient's right: check that the image is not mirrored."
