"""`parenchyma studies fetch`: request back-fills, show their progress, or cancel them."""

import getpass
from datetime import date, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, fail
from parenchyma.cli.ledger import open_site

if TYPE_CHECKING:
    from node.backfill.source import StudyQuery
    from node.site import Site

FORMATS = ["%Y-%m-%d", "%Y%m%d"]
MODALITIES = ("CT", "CR", "DX")
MAX_DAYS = 3660
BATCH_STUDIES = 200  # per transaction, since intake waits for each


def fetch(
    config: ConfigFile = DEFAULT_CONFIG,
    accession: Annotated[list[str] | None, typer.Option(metavar="NUMBER", help="May be repeated.")] = None,
    patient: Annotated[list[str] | None, typer.Option(metavar="ID", help="May be repeated.")] = None,
    since: Annotated[
        datetime | None, typer.Option(formats=FORMATS, metavar="DATE", help="First study date: 2024-01-31.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=FORMATS, metavar="DATE", help="Last date. Default: today.")
    ] = None,
    modality: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="May be repeated. Default: CT, CR and DX.")
    ] = None,
    peer: Annotated[
        str | None, typer.Option("--from", metavar="PEER", help="Needed if several peers have a port or url.")
    ] = None,
    send: Annotated[bool, typer.Option("--send", help="Send the results, instead of holding them.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Include studies received before.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the studies, and fetch none.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel all waiting back-fills.")] = False,
) -> None:
    """Find earlier studies on a peer. The running node retrieves them while it has no new work.

    Without --accession, --patient or --since, show the progress of back-fills.
    """
    from node.ledger import fetches

    query = _build_query(accession or [], patient or [], since, until, modality or list(MODALITIES))
    if cancel and (query or peer or dry_run):
        raise typer.BadParameter("It cancels every back-fill, so use it alone.", param_hint="--cancel")
    with open_site(config, calls_peers=bool(query)) as site:
        if query:
            _request(site, query, _chosen_peer(site, peer), send=send, again=again, dry_run=dry_run)
        elif cancel:
            with site.ledger.write() as ledger:
                count = fetches.cancel(ledger)
            if not count:
                fail("No back-fill is waiting.")
            typer.echo(f"Back-fills cancelled: {count}.")
        else:
            with site.ledger.read() as ledger:
                groups = fetches.progress(ledger)
            lines = "\n".join(f"{g.peer}: {g.studies} {g.state}. {g.note or ''}".strip() for g in groups)
            typer.echo(lines or "No back-fills were requested. Give --accession, --patient or --since.")


def _build_query(
    numbers: list[str], patients: list[str], since: datetime | None, until: datetime | None, codes: list[str]
) -> "StudyQuery | None":
    from node.backfill.source import StudyQuery

    _check_values("--accession", numbers)
    _check_values("--patient", patients)
    if until and not since:
        raise typer.BadParameter("Give --since too.", param_hint="--until")
    dates = (since.date(), until.date() if until else date.today()) if since else None
    if dates and not 0 <= (dates[1] - dates[0]).days <= MAX_DAYS:
        raise typer.BadParameter("Give a date in the ten years up to --until or today.", param_hint="--since")
    if not (numbers or patients or dates):
        return None
    modalities = frozenset(code.upper() for each in codes for code in each.replace(",", " ").split())
    return StudyQuery(tuple(map(str.strip, numbers)), tuple(map(str.strip, patients)), dates, modalities)


def _check_values(option: str, values: list[str]) -> None:
    """An empty value or a wildcard would ask for the whole archive."""
    if any(not value.strip() or not value.isprintable() or set(value) & set("*?\\") for value in values):
        raise typer.BadParameter("Give a whole value, with no *, ? or backslash.", param_hint=option)


def _chosen_peer(site: "Site", name: str | None) -> str:
    names = [name for name, peer in site.config.peers.items() if peer.can_be_called]
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    choice = ", ".join(names) or "there is none"
    raise typer.BadParameter(f"Name a peer that has a port or a url: {choice}.", param_hint="--from")


def _request(site: "Site", query: "StudyQuery", peer: str, *, send: bool, again: bool, dry_run: bool) -> None:
    from analyzers.input_checks import printable
    from node.backfill.fetcher import source_for
    from node.backfill.source import FetchError
    from node.errors import UnreachableError
    from node.intake.receiving import Intake
    from node.ledger import fetches

    try:
        matches = query.run(source_for(peer, site, Intake(site)))
    except (FetchError, UnreachableError) as error:
        fail(str(error))
    if not matches:
        fail(f"{peer} has no such study of modality {', '.join(sorted(query.modalities))}.")
    with site.ledger.read() as ledger:
        wanted = [match for match in matches if again or fetches.needs_fetching(ledger, match.study_uid)]
    typer.echo(f"Found {len(matches)} in {peer}, of which {len(wanted)} to fetch.")
    if len(wanted) < len(matches):
        typer.echo("The others were already received or requested, and are skipped without --again.")
    if dry_run:
        for match in wanted:
            typer.echo(printable(f"{match.date:8}  {match.accession_number:16}  {match.study_uid}"))
    elif wanted:
        study_uids, user = [match.study_uid for match in wanted], getpass.getuser()
        for start in range(0, len(study_uids), BATCH_STUDIES):
            with site.ledger.write() as ledger:
                fetches.request(ledger, study_uids[start : start + BATCH_STUDIES], peer, user, send=send)
        outcome = "are sent" if send else "wait for `parenchyma studies release`"
        typer.echo(f"The node retrieves them while it has no new work. Their results {outcome}.")
