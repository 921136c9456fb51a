"""Makes a study's comparison and writes its objects. It needs no image, and no transaction is open."""

import logging
from dataclasses import replace
from io import BytesIO

from analyzers import follow_up
from analyzers.product import VERSION
from analyzers.results import Result, Status
from node.assignments import ResultContent, write_object
from node.ledger.comparisons import MadeComparison, PendingComparison
from node.site import Site
from sr_templates.header import read_header
from sr_templates.render import render
from sr_templates.types import Policy, RenderedObject

log = logging.getLogger(__name__)


def make_comparison(due: PendingComparison, site: Site, folder: str) -> MadeComparison | None:
    """A fault gives a failed result, so that the study needs attention and its notices are still made."""
    try:
        made, objects = _compare_and_render(due, site)
    except Exception as error:
        log.exception("A comparison could not be made")
        reason = f"The comparison raised {type(error).__name__}."
        failed = ResultContent.of(Result(follow_up.NAME, VERSION, Status.FAILED, reason=reason), None)
        return MadeComparison(follow_up.NAME, failed, list(due.headers))
    written = tuple(write_object(obj, site.data, f"{folder}/{obj.name}.dcm") for obj in objects)
    return replace(made, objects=written) if made else None


def _compare_and_render(
    due: PendingComparison, site: Site
) -> tuple[MadeComparison | None, tuple[RenderedObject, ...]]:
    own = [due.visits[key] for key in due.headers]
    if not own or (result := follow_up.compare(own, due.visits.values())) is None:
        return None, ()
    sources = [next(key for key, each in due.visits.items() if each == visit) for visit in result.compared]
    made = MadeComparison(result.analyzer, ResultContent.of(result, None), sources)
    if result.status is not Status.DONE or made.fingerprint in due.known:
        return made, ()
    policy = Policy(site.config.palette, version=due.version)
    if old := due.replaces:
        policy = replace(policy, replaces=old.report, follows_withdrawal=old.state.is_taken_back)
    return made, render(result, policy, read_header(BytesIO(due.headers[sources[-1]]))).objects
