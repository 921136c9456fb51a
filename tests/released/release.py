"""A node restored from what release 0.1.0 wrote. `write_fixture` made the archive, and describes it."""

import csv
import io
import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import psycopg
from pydicom import dcmread

from node.config import load_config
from tests.node.bench import run
from tests.peers import LOOPBACK, write_config

ARCHIVE = Path(__file__).with_name("release-0.1.0.tar.xz")
TOKEN = "token-of-the-upgrade-test"


class ReleasedSite:
    """A copy of one of the archive's nodes. Each study's accession number says what happened to it."""

    def __init__(self, release, folder, pacs_port, analyzers, postgresql=None):
        self._release, source = release, release / ("postgresql" if postgresql else "sqlite")
        self.reported = json.loads((source / "reported.json").read_text())
        self.uids = self.reported["uids"]
        shutil.copytree(source / "data", folder / "data", copy_function=os.link)  # the node edits no file
        dump, settings = (source / "ledger.sql").read_text(), {}
        if postgresql:
            settings["ledger"] = postgresql.new_database()
            with psycopg.connect(settings["ledger"]) as connection:
                connection.execute(dump)
        else:
            with closing(sqlite3.connect(folder / "data/ledger.sqlite")) as connection:
                connection.executescript(f"PRAGMA synchronous = OFF; {dump}")
        self.config_file = write_config(
            folder,
            pacs_port,
            notify_declined=True,
            quiet_seconds=30,
            retention={"headroom_mb": 0},
            web={"port": 0, "tokens": {"admin": TOKEN}},
            **settings,
        )
        self.config = load_config(self.config_file, analyzers)
        self._images = [dcmread(path) for path in sorted(source.glob("data/images/*/*/*"))]

    def studies(self, *arguments):
        outcome = run("studies", *arguments, "--config", self.config_file)
        assert outcome.exit_code == 0, outcome.output
        return outcome.stdout

    def shown(self, name):
        return parse_show(self.studies("show", name))

    def shown_by_release(self, name):
        return parse_show(self.reported["show"][name])

    def images(self, name):
        """Return a study's images as the release last received them."""
        freed = [dcmread(path) for path in sorted(self._release.glob(f"sent/{name}/*"))]
        return freed or [image for image in self._images if image.StudyInstanceUID == self.uids[name]]


def signed_in(port):
    origin = f"http://{LOOPBACK}:{port}"
    browser = httpx.Client(base_url=origin, headers={"Origin": origin}, trust_env=False, timeout=60)
    assert browser.post("/sign-in", data={"name": "admin", "token": TOKEN}).status_code == 303
    return closing(browser)


def parse_show(text):
    """Return the facts in the output of `studies show`, without the advice, whose wording may change."""
    heading, series, *blocks, timeline = text.strip().split("\n\n")
    results = [block for block in blocks if re.match(r"\w+(, version \d+)?: ", block)]
    return {
        "state": re.search(r"^State +(\w+)", heading, re.MULTILINE)[1],
        "is_back_fill": "\nBack-fill" in heading,
        "series": re.findall(r"^  (\d+) +(\w+) .* (\d+) images?", series, re.MULTILINE),
        # Unlike the release, later versions hide an analyzer's decline if its fallback ran.
        "results": [_parse_result(r) for r in results if r is results[-1] or not _is_declined(r)],
        "notices": [" ".join(block.split()) for block in blocks if block not in results],
        "timeline": [" ".join(line.split()) for line in timeline.splitlines()[1:]],
    }


def _parse_result(block):
    return {
        "title": block.splitlines()[0],
        "numbers": re.findall(r"\w+=-?[\d.]+|SHA-256 \w+", block),
        "warnings": re.findall(r"Warning: .*", block),
        "deliveries": re.findall(r"pacs: \d+ [a-z ]+", block),
        "files": re.findall(r"/data/results/.*", block),
    }


def _is_declined(block):
    return block.splitlines()[0].endswith(": declined")


def parse_export(text):
    """Return the rows of the console's CSV by study and region, without their empty cells."""
    rows = [row for row in csv.DictReader(io.StringIO(text)) if row["status"] == "done"]
    rows = [row | {"state_reason": ""} for row in rows]  # the release has no such column
    return {(row["study"], row["region"]): {key: cell for key, cell in row.items() if cell} for row in rows}
