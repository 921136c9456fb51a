"""The templates' filters. Each returns plain text, which the template then escapes."""

import re
from collections.abc import Callable
from datetime import datetime

from analyzers.input_checks import printable
from node.ledger.study_states import StudyState
from node.wording.counts import counted
from sr_templates.person import SEXES, dicom_date, written_name

MEANINGS = {
    StudyState.SETTLING: "It waits for more images.",
    StudyState.QUEUED: "It waits for a worker.",
    StudyState.ANALYSING: "A worker is analysing it.",
    StudyState.SENDING: "Its results are on their way.",
    StudyState.HELD: "Its results wait on the node.",
    StudyState.DONE: "It is analysed, and nothing is left to send.",
}
_AS_BUTTONS = {  # the ledger's advice is written for the command line
    "`parenchyma studies release`": "“Release”",
    "run `parenchyma studies release --research` on this study": "release it here",
    "`parenchyma studies retry --rerun`": "“Rerun”",
    "`parenchyma studies retry`": "“Analyse”",
}


def advice(reason: str | None, state: StudyState | None = None) -> str:
    text = reason or (MEANINGS.get(state, "") if state else "")
    for command, button in _AS_BUTTONS.items():
        text = text.replace(command, button)
    return text


def person(name: str) -> str:
    """An = parts a name's forms in other scripts. In a name that has none, it is shown as it was typed."""
    forms = [name.rstrip("=")] if name.isascii() else name.split("=")
    return printable(" · ".join(filter(None, map(written_name, forms)))) or "No name"


def local(moment: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return moment.astimezone().strftime(pattern)


def recent(moment: datetime) -> str:
    is_today = moment.astimezone().date() == datetime.now().date()
    return local(moment, "Today %H:%M" if is_today else "%Y-%m-%d %H:%M")


def duration(seconds: float) -> str:
    units = ((86_400, "d"), (3600, "h"), (60, "min"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "s"))
    return f"{seconds // size:.0f} {unit}"


def unbroken(text: str) -> str:
    """Keep each number on a line with its unit."""
    return re.sub(r"(?<=\d) (?=(%|HU|L|mm)(\W|$))", "\u00a0", text)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


_BY_NAME = (advice, person, local, recent, duration, counted, sentence, unbroken, dicom_date)
FILTERS: dict[str, Callable[..., object]] = {**{each.__name__: each for each in _BY_NAME}, "sex": SEXES.get}
