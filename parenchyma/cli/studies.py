"""`parenchyma studies`: the commands that list studies and act on them."""

import getpass
import json
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from analyzers.output import counted
from node.lifecycle import DeliveryState, StudyState
from parenchyma.cli.common import DEFAULT_CONFIG, STUDY_HELP, ConfigFile, StudyArgument, Yes, confirm, fail
from parenchyma.cli.decisions import check_patient, fail_if_changed, nothing_to, read_preview
from parenchyma.cli.ledger import open_site
from sr_templates.types import RejectionReason

if TYPE_CHECKING:
    from node.ledger.reports import StudyReport
    from node.site import Site
    from node.web.console.previews import Preview

studies = typer.Typer(
    help="See what happened to each study, and release, send, retry or retract its results.",
    no_args_is_help=True,
)


@studies.command("list")
def list_studies(
    config: ConfigFile = DEFAULT_CONFIG,
    patient: Annotated[str | None, typer.Option(metavar="ID", help="Only this patient's studies.")] = None,
    state: Annotated[
        list[StudyState] | None, typer.Option(help="Only studies in this state. Repeat it for several.")
    ] = None,
    attention: Annotated[
        bool, typer.Option("--attention", help="Only failed, parked, stalled, blocked or held ones.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="How many to list.")] = 20,
) -> None:
    """List the latest studies and their states, newest first."""
    from node.ledger import reports
    from parenchyma.cli.study_text import list_lines

    wanted = {*(state or ()), *(each for each in StudyState if attention and each.needs_attention)}
    with open_site(config) as site, site.ledger.read() as ledger:
        found = reports.latest(ledger, limit, patient, wanted)
    if_none = "No study matches." if wanted or patient else "No studies."
    typer.echo("\n".join(list_lines(found)) if found else if_none)


@studies.command()
def show(study: StudyArgument, config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Show a study's state, series, results, deliveries and timeline."""
    from node.ledger import reports
    from parenchyma.cli.study_text import show_lines

    with open_site(config) as site, site.ledger.read() as ledger:
        report = reports.report(ledger, reports.find(ledger, study))
    typer.echo("\n".join(show_lines(report, site.config)))


@studies.command()
def release(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[STUDY]...", help="Study Instance UIDs or accession numbers."),
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    release_all: Annotated[bool, typer.Option("--all", help="Every held study but uploads.")] = False,
    research: Annotated[
        bool,
        typer.Option("--research", help="Send held-back research scores instead, if the config allows them."),
    ] = False,
    yes: Yes = False,
) -> None:
    """Send held results: those of a back-fill or an upload, or those made under `delivery: hold`."""
    from node.ledger import admin_actions, reports

    if release_all == bool(names):
        raise typer.BadParameter("Name studies, or give --all, but not both.")
    with open_site(config) as site:
        with site.ledger.read() as ledger:  # look up all names first, so that a typo releases nothing
            named = [reports.find(ledger, name).uid for name in names or ()]
            uids = admin_actions.releasable(ledger, research=research) if release_all else named
        checked = {uid: _check_upload(site, uid, research, yes=yes) for uid in dict.fromkeys(named)}
        counts = [
            _release(site, uid, research, checked.get(uid), is_named=not release_all)
            for uid in dict.fromkeys(uids)
        ]
        for uid in _held_uploads(site) if release_all and not research else ():
            typer.echo(f"Study {uid} still waits, because it was uploaded. Release it by name.")
    if release_all and not any(counts):
        fail("Nothing to release.")
    if not any(counts):
        raise typer.Exit(1)
    released = sum(map(bool, counts))
    of_studies = f" of {released} studies" if released > 1 else ""
    typer.echo(f"Released {counted(sum(counts), 'object')}{of_studies}.")


def _held_uploads(site: "Site") -> Sequence[str]:
    from sqlalchemy import select

    from node.ledger.tables import DeliveryRow, ObjectRow, SeriesRow, StudyRow

    held = StudyRow.id.in_(select(ObjectRow.study_id).join(DeliveryRow).filter_by(state=DeliveryState.HELD))
    uploaded = StudyRow.id.in_(select(SeriesRow.study_id).where(SeriesRow.is_uploaded))
    with site.ledger.read() as ledger:
        return ledger.scalars(select(StudyRow.uid).where(held, uploaded).order_by(StudyRow.id)).all()


def _check_upload(site: "Site", uid: str, research: bool, *, yes: bool) -> "Preview | None":
    """If the study is an upload, ask about its patient, and return what was shown."""
    from node.ledger.admin_actions import Action

    shown = read_preview(site, uid, Action.RELEASE_RESEARCH if research else Action.RELEASE)
    if shown.needs_patient_check and shown.destinations:
        check_patient(shown, shown.destinations, yes=yes)
    return shown if shown.needs_patient_check else None


def _release(site: "Site", uid: str, research: bool, shown: "Preview | None", *, is_named: bool) -> int:
    """Use one transaction for each study, so that a long list does not block incoming images."""
    from node.ledger import admin_actions, reports

    with site.ledger.write() as ledger:
        if shown:
            fail_if_changed(site, ledger, shown)
        study = reports.find(ledger, uid)
        if research:
            count = admin_actions.release_research(ledger, study, getpass.getuser(), site.config)
        else:
            count = admin_actions.release(ledger, study, getpass.getuser())
        if is_named and not count:
            typer.echo(nothing_to("release", reports.report(ledger, study)), err=True)
    return count


@studies.command()
def retry(
    study: StudyArgument,
    config: ConfigFile = DEFAULT_CONFIG,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Make a new version of the results, even from the same images.")
    ] = False,
) -> None:
    """Retry a study's unsent objects, and analyse it again if it failed or no routing rule matched it."""
    from node.ledger import admin_actions, reports

    done = []
    with open_site(config) as site, site.ledger.write() as ledger:
        row = reports.find(ledger, study)
        if count := admin_actions.resend(ledger, row, getpass.getuser()):
            done.append(f"{counted(count, 'unsent object')} will be tried again.")
        if admin_actions.reanalyse(ledger, row, getpass.getuser(), rerun=rerun):
            done.append("The study will be analysed again.")
        report = reports.report(ledger, row)
    _print_or_fail(done, _why_no_retry(report))


def _why_no_retry(report: "StudyReport") -> str:
    if report.is_purged:
        return "Retention has freed the study's images. Send the study again, and then retry."
    advice = " --rerun makes a new version." if report.state is StudyState.DONE else ""
    return nothing_to("retry", report) + advice


@studies.command()
def retract(
    study: StudyArgument,
    config: ConfigFile = DEFAULT_CONFIG,
    reason: Annotated[
        RejectionReason,
        typer.Option(help="The reason on the rejection note: patient safety, quality or a wrong worklist."),
    ] = RejectionReason.SAFETY,
) -> None:
    """Retract a study's results. Destinations that have any get a rejection note and a withdrawal page."""
    from node.ledger import admin_actions, reports

    with open_site(config) as site, site.ledger.write() as ledger:
        row = reports.find(ledger, study)
        retraction = admin_actions.retract(ledger, row, getpass.getuser(), reason)
        report = reports.report(ledger, row)
    done = [retraction.summary] if retraction else []
    if retraction and retraction.destinations:
        when = "after `parenchyma studies resume`" if site.data.pause_marker.exists() else "shortly"
        done.append(f"The running node sends a rejection note and a withdrawal page {when}.")
    _print_or_fail(done, nothing_to("retract", report))


def _print_or_fail(done: Sequence[str], otherwise: str) -> None:
    if not done:
        fail(otherwise)
    typer.echo("\n".join(done))


def delete(
    study: StudyArgument,
    config: ConfigFile = DEFAULT_CONFIG,
    yes: Yes = False,
    force: Annotated[
        bool, typer.Option("--force", help="Delete it even if an analysis or a delivery is unfinished.")
    ] = False,
) -> None:
    """Remove a study's images, results and patient details from the node, but not from the PACS."""
    from node import retention

    with open_site(config) as site:
        try:
            found = retention.preview_deletion(site, study, force=force)
            typer.echo("\n".join(found.consequences))
            confirm("Delete it?", yes=yes)
            retention.delete_study(site, found.uid, getpass.getuser(), force=force)
        except retention.UnfinishedStudyError as error:
            fail(f"{error} See `parenchyma studies show`, or add --force.")
    typer.echo("Deleted.")


def audit(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY]", help=STUDY_HELP)] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="Only this AE title or user.")] = None,
    since: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help="From this day: YYYY-MM-DD.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")] = False,
) -> None:
    """Show the audit trail, oldest first: who sent, read, released, retracted or deleted each study."""
    from analyzers.input_checks import printable
    from node.ledger.database import audit_entries

    with open_site(config) as site, site.ledger.read() as ledger:
        row = None
        for row in audit_entries(ledger, study, actor, since):
            at = row.at.astimezone().isoformat(timespec="seconds")
            if as_json:
                entry = {"at": at, "actor": row.actor, "action": row.action, "study": row.study_uid}
                typer.echo(json.dumps(entry | {"detail": row.detail}))
            else:
                line = f"{at}  {row.actor:16}  {row.action:9}  {row.study_uid or '-'}  {row.detail}"
                typer.echo(printable(line).rstrip())
    if row is None:
        advice = " A deleted study is found only by its UID." if study else ""
        typer.echo(f"No entry matches.{advice}", err=True)
