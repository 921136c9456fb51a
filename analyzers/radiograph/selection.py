"""Choosing, from a study's radiographs, every frontal chest that is fit to score."""

import filecmp
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import Instance
from analyzers.dicom.part10 import UnreadableFileError, parse_file
from analyzers.dicom.paths import file_message
from analyzers.dicom.studies import Study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Floats, Source
from analyzers.radiograph.check import Sight, Subject
from analyzers.radiograph.fitness import broken_limits, doubts, why_unscorable
from analyzers.radiograph.kinds import may_be_radiograph, says_radiograph
from analyzers.radiograph.reading import Radiograph, describe_pixels, read_radiograph
from analyzers.radiograph.tags import Claims, read_claims

MAX_RADIOGRAPHS = 64  # in a study; a skeletal survey has about 30


@dataclass(frozen=True)
class Chest:
    picture: Floats
    source: Source
    warnings: tuple[str, ...]
    lifted_limits: tuple[str, ...]


@dataclass(frozen=True)
class Refusal:
    instance: Instance
    label: str
    why: str
    may_be_chest: bool


@dataclass
class Choice:
    chests: list[Chest] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)

    @property
    def passed_over(self) -> dict[str, str]:
        """By series UID; by SOP instance UID where another image of the series is scored."""
        used = {chest.source.uid for chest in self.chests}
        files = {refusal.instance: refusal.why for refusal in self.refusals}
        return {f.sop_instance_uid if f.series_uid in used else f.series_uid: why for f, why in files.items()}


def choose_chests(study: Study, accepted_views: Collection[str], *, force: bool = False) -> Choice:
    """Return at least one chest, or raise one of `analyzers.errors`."""
    choice = Choice()
    with without_pydicom_warnings():
        for copies in _images(study):
            match _examine(copies, accepted_views, force):
                case Chest() as chest:
                    choice.chests.append(chest)
                case Refusal() as refusal:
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


def _examine(copies: Sequence[Instance], accepted_views: Collection[str], force: bool) -> Chest | Refusal:
    instance, header = copies[0], _header(copies[0])
    claims = read_claims(header)
    source = _source(instance, header, claims.view)
    is_expected = says_radiograph(instance) and not claims.other_part
    try:
        radiograph = read_radiograph(instance, header)
        _require_same_pixels(radiograph, copies)
    except UnfitInputError as error:
        return Refusal(instance, source.label, str(error), is_expected)
    if why := why_unscorable(claims, radiograph.sight):
        may_be_chest = _may_be_chest(claims, radiograph.sight, is_expected)
        return Refusal(instance, source.label, why if may_be_chest else _what_else(claims), may_be_chest)
    limits = tuple(broken_limits(claims, radiograph, accepted_views))
    if limits and not force:
        return Refusal(instance, source.label, " ".join(limits), True)
    return Chest(radiograph.picture, source, tuple(doubts(claims, radiograph, accepted_views)), limits)


def _may_be_chest(claims: Claims, sight: Sight, is_expected: bool) -> bool:
    if sight.is_frontal:
        return not claims.other_part
    return is_expected and (claims.is_chest or sight.subject is Subject.LATERAL)


def _what_else(claims: Claims) -> str:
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


def _no_chest(choice: Choice) -> Exception:
    if unfit := [refusal for refusal in choice.refusals if refusal.may_be_chest]:
        reasons = (f"The radiograph in {each.label} cannot be scored. {each.why}" for each in unfit[:3])
        return UnfitInputError(" ".join(reasons), choice.passed_over)
    whys = dict.fromkeys(refusal.why for refusal in choice.refusals[:3])
    return NotApplicableError(" ".join(["No image of this study is a chest radiograph.", *whys]))
