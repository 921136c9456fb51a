"""`parenchyma studies choose`, `send`, `cancel` and `resume`. Each says what it will do, and asks first."""

import getpass
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from parenchyma.cli.common import DEFAULT_CONFIG, ConfigFile, StudyArgument, Yes, confirm, fail
from parenchyma.cli.ledger import open_site

if TYPE_CHECKING:
    from node.ledger.admin_actions import Action
    from node.ledger.database import Transaction
    from node.ledger.reports import StudyReport
    from node.site import Site
    from node.web.console.previews import Choice, Preview


def choose(
    study: StudyArgument,
    config: ConfigFile = DEFAULT_CONFIG,
    patient: Annotated[
        int | None, typer.Option(metavar="N", help="Keep this listed patient, and delete the other images.")
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="The copied images are this patient's.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="They are the other study's patient's.")] = False,
    yes: Yes = False,
) -> None:
    """Say whose a blocked study's images are. With no option, list the choices."""
    from node.ledger.admin_actions import Action
    from node.web.console.previews import KEEP, REMOVE

    values = [KEEP] * keep + [REMOVE] * remove + [str(patient)] * (patient is not None)
    if len(values) > 1:
        raise typer.BadParameter("Give only one of --patient, --keep and --remove.")
    with open_site(config) as site:
        shown = read_preview(site, study, Action.CHOOSE)
        if not shown.choices:
            fail(nothing_to("choose", shown.report))
        _print(_copy_lines(shown))
        if values and values[0] in shown.choices:
            _print(_choice_lines(shown.choices[values[0]]))
            confirm("Choose this?", yes=yes)
            _perform(site, shown, values)
            return
    for value, choice in shown.choices.items():
        _print(_choice_lines(choice, f"--{value}: " if shown.copies else f"--patient {value}: "))
    if values:
        fail("That is not one of these choices.")
    typer.echo("To choose, run this command again with one of these options.")


def send(
    study: StudyArgument,
    to: Annotated[str, typer.Option(metavar="PEER", help="The peer's name in the config.")],
    config: ConfigFile = DEFAULT_CONFIG,
    yes: Yes = False,
) -> None:
    """Send a study's valid results to a peer that does not have them, whether or not it is a destination."""
    from node.ledger.admin_actions import Action

    with open_site(config) as site:
        if to not in site.config.peers:
            fail(f"The config has no peer named {to}. Its peers: {', '.join(site.config.peers) or 'none'}.")
        if not site.config.peers[to].can_be_called:
            fail(f"The node cannot call {to}, because the config gives it no port.")
        shown = read_preview(site, study, Action.SEND)
        if to not in shown.choices:
            fail(_why_no_send(shown.report, to))
        if shown.needs_patient_check:
            check_patient(shown, [to], yes=yes)
        _perform(site, shown, [to])
        if site.data.pause_marker.exists():
            typer.echo("Delivery is paused until `parenchyma studies resume`.")


def _why_no_send(report: "StudyReport", peer: str) -> str:
    from node.lifecycle import StudyState

    valid = [r for r in report.results if r.is_valid and r.version]
    if report.state is StudyState.BLOCKED or not valid:
        return nothing_to("send", report)
    if not any(result.folder for result in valid):
        return "Retention has freed the results' files. Send the study again, and then run `retry --rerun`."
    return f"Nothing to send: {peer} already has, or is about to get, every object that it may be sent."


def cancel(
    study: StudyArgument,
    config: ConfigFile = DEFAULT_CONFIG,
    to: Annotated[
        str | None, typer.Option(metavar="PEER", help="Only for this destination.", show_default="each")
    ] = None,
    yes: Yes = False,
) -> None:
    """Stop trying to send a study's waiting objects. `send` can still send its valid results later."""
    from node.ledger.admin_actions import Action

    with open_site(config) as site:
        shown = read_preview(site, study, Action.CANCEL)
        if not shown.choices:
            fail(nothing_to("cancel", shown.report))
        if to is not None and to not in shown.choices:
            fail(f"Nothing waits for {to}. Objects wait for {', '.join(shown.choices)}.")
        peers = [to] if to else list(shown.choices)
        for peer in peers:
            _print(_choice_lines(shown.choices[peer]))
        confirm("Cancel the delivery?", yes=yes)
        _perform(site, shown, peers)


def resume(config: ConfigFile = DEFAULT_CONFIG, yes: Yes = False) -> None:
    """Start sending again. A node that was restored from a backup sends nothing until then."""
    from node.ledger import admin_actions
    from node.web.console.previews import resume_consequences

    with open_site(config) as site:
        if not site.data.pause_marker.exists():
            fail("Delivery is not paused.")
        with site.ledger.read() as ledger:
            _print(resume_consequences(ledger))
        confirm("Resume delivery?", yes=yes)
        with site.ledger.write() as ledger:
            admin_actions.resume_delivery(ledger, site.data, getpass.getuser())
    typer.echo("Delivery is resumed.")


def read_preview(site: "Site", name: str, action: "Action") -> "Preview":
    """The transaction ends before a person is asked, since the answer may take long."""
    from node.ledger import reports
    from node.web.console.previews import preview

    with site.ledger.read() as ledger:
        return preview(ledger, reports.find(ledger, name), action, site.config)


def fail_if_changed(site: "Site", ledger: "Transaction", shown: "Preview") -> None:
    from node.ledger import reports
    from node.web.console.previews import preview

    study = reports.find(ledger, shown.report.uid)
    if preview(ledger, study, shown.action, site.config).digest != shown.digest:
        fail(f"Study {shown.report.uid} changed meanwhile, so nothing was done to it. Run the command again.")


def check_patient(shown: "Preview", destinations: Sequence[str], *, yes: bool) -> None:
    from node.web.console.previews import UPLOAD_WARNING, describe_patient

    _print([f"Study    {shown.report.uid}"])
    _print(f"Patient  {describe_patient(patient.details)}" for patient in shown.report.patients)
    _print([f"To       {', '.join(destinations)}", UPLOAD_WARNING])
    _print(["The uploaded images are sent with the results."] * shown.report.sends_images)
    confirm("Send the results?", yes=yes)


def nothing_to(verb: str, report: "StudyReport") -> str:
    return f"Nothing to {verb}: study {report.uid} is {report.state}. {report.reason or ''}".strip()


def _perform(site: "Site", shown: "Preview", values: Sequence[str]) -> None:
    from node.ledger import reports
    from node.web.console.previews import perform_choice

    with site.ledger.write() as ledger:
        fail_if_changed(site, ledger, shown)
        study, user = reports.find(ledger, shown.report.uid), getpass.getuser()
        done = [perform_choice(ledger, study, user, shown.action, value, site.config) for value in values]
    _print(done)


def _copy_lines(shown: "Preview") -> Iterator[str]:
    from node.web.console.previews import describe_patient

    for patient in shown.report.patients if shown.copies else ():
        yield f"This patient: {describe_patient(patient.details)}"
    for copy in shown.copies:
        series = copy.series
        yield f"Series {series.number} {series.description} is also in study {series.copied_to}"
        yield f"  {copy.other_patient}"


def _choice_lines(choice: "Choice", option: str = "") -> list[str]:
    return [
        f"{option}{choice.label}",
        *(f"  {text}" for text in (choice.consequence, choice.warning) if text),
    ]


def _print(lines: Iterable[str]) -> None:
    from analyzers.input_checks import printable

    for line in lines:
        typer.echo(printable(line))
