"""The console's worklist with 100,000 studies, against 1,000: python -m benchmarks.worklist [--postgresql]"""

import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

from sqlalchemy import update

from benchmarks.ledger_size import SIZES, compare, filled
from benchmarks.runs import Scoreboard
from node.ledger.tables import StudyRow
from node.ledger.worklist import PageCursor
from tests.console.harness import ConsoleHarness, listed
from tests.filled_ledger import LAST_DAY, identity

KNOWN, HELD_EVERY = identity(40), 30
VIEWS = {  # a search's text, and a state
    "The worklist": ("", ""),
    "Needs attention": ("", "attention"),
    "The commonest state": ("", "done"),
    "A state that no study is in": ("", "failed"),
    "A common family name": ("müller", ""),
    "A common family name that needs attention": ("müller", "attention"),
    "A whole name": (KNOWN["PatientName"], ""),
    "A patient ID": (KNOWN["PatientID"], ""),
    "A patient ID, in the commonest state": (KNOWN["PatientID"], "done"),
    "An accession number": (KNOWN["AccessionNumber"], ""),
    "The beginning of every accession number": ("A", ""),
    "A study UID": (KNOWN["StudyInstanceUID"], ""),
    "A name that nobody has": ("Nobody", ""),
    "A family name and an initial": ("Smith, T", ""),
    "Within names, common": ("*ll", ""),
    "Within names, one in a hundred": ("*ith, t", ""),
    "Within names, absent": ("*nobody", ""),
}


def prepare(console, studies):
    console.now = LAST_DAY
    with console.ledger.write() as ledger:
        is_held = (studies - StudyRow.id) % HELD_EVERY == 0
        ledger.execute(update(StudyRow).where(is_held).values(state="held"))


def seconds_to_open(urls, console):
    began = time.perf_counter()
    console.page(urls[console])
    return time.perf_counter() - began


def timed(view, consoles):
    answers = {console: console.find(*view) for console in consoles}
    ratio, times = compare(
        partial(seconds_to_open, {console: a.url for console, a in answers.items()}), consoles
    )
    small, large = (len(listed(answer.text)) for answer in answers.values())
    return ratio, f"{times}, for {large} rows" + f" against {small}" * (small != large)


def main():
    with ExitStack() as running, Scoreboard() as board:
        consoles = filled(running, ConsoleHarness)
        for console, studies in zip(consoles, SIZES, strict=True):
            prepare(console, studies)
        for name, view in VIEWS.items():
            ratio, times = timed(view, consoles)
            board.at_most(name, ratio, 2, times)
        page = f"/?before={PageCursor(LAST_DAY - timedelta(days=8), 0)}"
        ratio, times = compare(partial(seconds_to_open, dict.fromkeys(consoles, page)), consoles)
        board.at_most("The 33rd page", ratio, 2, times)


if __name__ == "__main__":
    main()
