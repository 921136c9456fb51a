"""Whether a radiograph can be scored, in a radiographer's words."""

from collections.abc import Collection, Iterator

from analyzers.radiograph.check import Sight, Subject
from analyzers.radiograph.reading import Radiograph
from analyzers.radiograph.tags import Claims

ADULT_YEARS = 18
LEAST_SIDE = 128


def why_unscorable(claims: Claims, sight: Sight) -> str | None:
    """Say what no option can lift."""
    if claims.is_for_processing:
        return "It is a raw image (FOR PROCESSING): send the one for presentation."
    if sight.subject is Subject.LATERAL:
        return "It looks like a lateral view, and a frontal view of the whole chest is needed."
    if not sight.is_frontal:
        return "It does not show a frontal view of the whole chest."
    if sight.quarter_turns:
        lies = "is upside down" if sight.quarter_turns == 2 else "lies on its side"
        return f"The chest {lies}: turn it upright, or correct its Patient Orientation, and send it again."
    if sight.is_negative:
        return "It is a negative, with black bones: send it with white bones."
    return None


def broken_limits(claims: Claims, radiograph: Radiograph, accepted_views: Collection[str]) -> Iterator[str]:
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


def doubts(claims: Claims, radiograph: Radiograph, accepted_views: Collection[str]) -> Iterator[str]:
    yield from radiograph.warnings
    if claims.view is None:
        yield f"The view is not stated. The score holds only for {' or '.join(accepted_views)} views."
    if claims.age_years is None:
        yield "The patient's age is not stated. The score holds only for adults."
    if radiograph.sight.subject is Subject.MIRRORED:
        yield "The heart seems to lie on the patient's right: check that the image is not mirrored."
