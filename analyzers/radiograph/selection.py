"""Choosing, from a study's radiographs, every frontal chest that is fit to score."""

import filecmp
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from analyzers.dicom.files import about, read_contents
from analyzers.dicom.headers import Header, without_pydicom_warnings
from analyzers.dicom.instances import Instance, UnreadableFileError
from analyzers.dicom.studies import Study
from analyzers.errors import NotApplicableError, UnfitInputError
from analyzers.geometry import Floats
from analyzers.radiograph.check import Subject
from analyzers.radiograph.fitness import NOT_A_CHEST, doubts, limits_passed, why_unscorable
from analyzers.radiograph.kinds import may_be_radiograph, says_radiograph
from analyzers.radiograph.reading import Radiograph, describe_pixels, read_radiograph
from analyzers.radiograph.tags import Claims, read_claims
from analyzers.volumes import Frame, Source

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
        return {
            each.instance.sop_instance_uid
            if each.instance.series_uid in used
            else each.instance.series_uid: each.why
            for each in self.refusals
        }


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
    if (
        force
        and any(c.lifted_limits for c in choice.chests)
        and not all(c.lifted_limits for c in choice.chests)
    ):
        return choose_chests(study, accepted_views)
    return choice


def _images(study: Study) -> list[list[Instance]]:
    """Return the files of each SOP instance."""
    copies: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in filter(may_be_radiograph, study.instances):
        copies[instance.sop_instance_uid].append(instance)
    if len(copies) > MAX_RADIOGRAPHS:  # such as a scanned record, beside a radiograph or a CT
        copies = defaultdict(list, {uid: each for uid, each in copies.items() if says_radiograph(each[0])})
    if len(copies) > MAX_RADIOGRAPHS:
        raise UnfitInputError(
            f"The study has {len(copies)} radiographs, past the limit of {MAX_RADIOGRAPHS}."
        )
    return list(copies.values())


def _examine(copies: Sequence[Instance], accepted_views: Collection[str], force: bool) -> Chest | Refusal:
    instance, header = copies[0], _header(copies[0])
    claims, source = read_claims(header), _source(instance, header)
    is_expected = says_radiograph(instance) and not claims.other_part
    try:
        radiograph = read_radiograph(instance, header)
        _require_same_pixels(radiograph, copies)
    except UnfitInputError as error:
        return Refusal(instance, source.label, str(error), is_expected)
    if why := why_unscorable(claims, radiograph.sight):
        if not _may_be_chest(claims, radiograph, is_expected):
            return Refusal(instance, source.label, NOT_A_CHEST, False)
        return Refusal(instance, source.label, why, True)
    limits = tuple(limits_passed(claims, radiograph, accepted_views))
    if limits and not force:
        return Refusal(instance, source.label, " ".join(limits), True)
    return Chest(radiograph.picture, source, tuple(doubts(claims, radiograph, accepted_views)), limits)


def _may_be_chest(claims: Claims, radiograph: Radiograph, is_expected: bool) -> bool:
    if radiograph.sight.is_frontal:
        return not claims.other_part
    return is_expected and (
        claims.is_chest or claims.is_for_processing or radiograph.sight.subject is Subject.LATERAL
    )


def _header(instance: Instance) -> Header:
    try:
        return read_contents(instance.path).header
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
            raise UnfitInputError(about(copy.path, "has the UID of another image, and different pixels"))


def _source(instance: Instance, header: Header) -> Source:
    number, description = header.integer("SeriesNumber"), header.text("SeriesDescription")
    label = "an unnumbered series" if number is None else f"series {number}"
    label += f' "{description}"' if description else ""
    if (image := header.integer("InstanceNumber")) not in (None, 1):
        label += f", image {image}"
    frame = Frame(instance.path, instance.sop_class_uid, instance.sop_instance_uid, None, (0, 0, 0))
    acquisition = ", ".join(filter(None, (read_claims(header).view, describe_pixels(header))))
    return Source(instance.series_uid, label, acquisition, (frame,))


def _no_chest(choice: Choice) -> Exception:
    if unfit := [refusal for refusal in choice.refusals if refusal.may_be_chest]:
        return UnfitInputError(" ".join(_sentences(unfit[:3])), choice.passed_over)
    return NotApplicableError("No image of this study is a chest radiograph.")


def _sentences(refusals: Sequence[Refusal]) -> Iterator[str]:
    for refusal in refusals:
        yield f"The radiograph in {refusal.label} cannot be scored. {refusal.why}"
