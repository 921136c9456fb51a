"""Sends chest CT and radiographs from Orthanc to a Parenchyma node. See docs/orthanc.md.

A standalone script for Orthanc's Python plugin; it does not use the `parenchyma` package. It polls
Orthanc's change log, because change events are lost in a crash and the log is not. Every call into Orthanc
holds the interpreter lock, so it reads only the index, and leaves files and the network to Orthanc's jobs.
"""

import json
import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cache
from http import HTTPStatus
from typing import Any

import orthanc  # type: ignore[import-not-found]

Json = dict[str, Any]

OWN_MANUFACTURER = "Parenchyma"
BACKLOG_PROPERTY = 50274  # any number from 1024 that no other plugin uses
POLL_SECONDS = 0.25
MAX_NODE_PAUSE_SECONDS = 60
MAX_REFUSAL_PAUSE_SECONDS = 24 * 3600


class SettingError(Exception):
    """A wrong setting. It is raised while the script loads, which stops Orthanc from starting."""


class NodeUnavailableError(Exception):
    """The node is down, out of disk or rejects Orthanc, so every study would fail."""


class RefusedError(Exception):
    """One image of this study cannot be sent."""


# Settings

# Orthanc's index stores these for each study or series.
MATCH_KEYWORDS = (
    "Modality", "BodyPartExamined", "StudyDescription", "SeriesDescription", "ProtocolName",
    "RequestedProcedureDescription", "InstitutionName", "StationName", "Manufacturer",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    node: str
    automatic: bool
    match: Mapping[str, tuple[str, ...]]

    def matches(self, tags: Mapping[str, str]) -> bool:
        return all(
            any(_matches_pattern(tags.get(keyword, ""), pattern) for pattern in patterns)
            for keyword, patterns in self.match.items()
        )


def _matches_pattern(text: str, pattern: str) -> bool:
    """As in a DICOM query, only * and ? are wildcards."""
    return fnmatchcase(text.strip().casefold(), pattern.casefold().replace("[", "[[]"))


def read_settings(configuration: Json) -> Settings:
    section = _section("Parenchyma", configuration.get("Parenchyma"), ("Node", "Automatic", "Match"))
    node, automatic = section.get("Node"), section.get("Automatic", True)
    is_named = isinstance(node, str) and re.fullmatch(r"[\w-]+", node, re.ASCII)
    may_be_added = configuration.get("DicomModalitiesInDatabase")
    if not is_named or not (may_be_added or node in configuration.get("DicomModalities", {})):
        raise SettingError(f"Parenchyma.Node is {json.dumps(node)}; it must name one of DicomModalities.")
    if not isinstance(automatic, bool):
        raise SettingError("Parenchyma.Automatic must be true or false.")
    if configuration.get("JobsHistorySize") == 0:
        raise SettingError("JobsHistorySize is 0; Parenchyma needs it to learn how a transfer ended.")
    match = _section("Parenchyma.Match", section.get("Match", {}), MATCH_KEYWORDS)
    return Settings(str(node), automatic, {key: _patterns(key, value) for key, value in match.items()})


def _section(name: str, section: object, keys: Collection[str]) -> Json:
    if not isinstance(section, dict):
        raise SettingError(f"The configuration needs {name} as a JSON object.")
    for key in section:
        if key not in keys:
            close = get_close_matches(key, keys, 1)
            advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(keys)}."
            raise SettingError(f"{name} has no key {json.dumps(key)}. {advice}")
    return section


def _patterns(keyword: str, value: object) -> tuple[str, ...]:
    patterns: list[Any] = value if isinstance(value, list) else [value]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise SettingError(f"Parenchyma.Match.{keyword} must be a string, or a list of one or more.")
    return tuple(patterns)


# Orthanc's index


def get(route: str) -> Any:
    """Return None for what does not exist: anything can be deleted between two calls."""
    try:
        return json.loads(orthanc.RestApiGet(route))
    except orthanc.OrthancException as error:
        if error.args[0] in (orthanc.ErrorCode.UNKNOWN_RESOURCE, orthanc.ErrorCode.INEXISTENT_ITEM):
            return None
        raise


def post(route: str, body: Json) -> Any:
    return json.loads(orthanc.RestApiPost(route, json.dumps(body)))


def log(message: str) -> None:
    """Orthanc shows nothing below a warning by default."""
    orthanc.LogWarning(f"Parenchyma: {message}")


# Which images are sent


class Kind(Enum):
    CT = auto()
    RADIOGRAPH = auto()
    CAPTURE = auto()  # a secondary capture with no modality, which film scanners write for radiographs
    SEGMENTATION = auto()


def _storage_classes(*endings: str) -> set[str]:
    return {f"1.2.840.10008.5.1.4.1.1.{ending}" for ending in endings}


CT_CLASSES = _storage_classes("2", "2.1", "2.2")
RADIOGRAPH_CLASSES = _storage_classes("1", "1.1", "1.1.1")
CAPTURE_CLASSES = _storage_classes("7", "7.2", "7.3", "7.4")


def kind_of(instance_id: str, series: Json) -> Kind | None:
    """Return None if no analyzer can use it. Results are recognised by Manufacturer, as UIDs may change."""
    tags = series["MainDicomTags"]
    if tags.get("Manufacturer", "").strip() == OWN_MANUFACTURER:
        return None
    modality = tags.get("Modality", "").strip().upper()
    sop_class = (get(f"/instances/{instance_id}/metadata?expand") or {}).get("SopClassUid")
    is_capture = sop_class in CAPTURE_CLASSES
    if sop_class in CT_CLASSES and modality in ("CT", ""):
        return Kind.CT
    if sop_class in RADIOGRAPH_CLASSES or (is_capture and modality in ("CR", "DX", "DR", "RG")):
        return Kind.RADIOGRAPH
    if is_capture and modality in ("", "OT", "SC"):
        return Kind.CAPTURE
    return Kind.SEGMENTATION if modality == "SEG" else None


def usable_images(study_id: str) -> list[str]:
    """Return the whole study's usable images: the node may have deleted the scan that a late series needs."""
    kinds = {
        instance_id: kind_of(instance_id, series)
        for series in get(f"/studies/{study_id}/series") or []
        for instance_id in series["Instances"]
    }
    # In a CT study, captures are scouts and renderings. Without a CT, a segmentation is of no use.
    unusable = (None, Kind.CAPTURE if Kind.CT in kinds.values() else Kind.SEGMENTATION)
    return [instance_id for instance_id, kind in kinds.items() if kind not in unusable]


def study_matches(study_id: str, settings: Settings) -> bool:
    study, all_series = get(f"/studies/{study_id}"), get(f"/studies/{study_id}/series")
    return any(
        settings.matches(study["MainDicomTags"] | series["MainDicomTags"])
        and any(kind_of(instance_id, series) for instance_id in series["Instances"])
        for series in (study and all_series) or []
    )


def studies_with_new_images(changes: list[Json], settings: Settings) -> Iterator[str]:
    """Yield the study of each new image to send. Orthanc also logs a corrected image as new."""
    get_series = cache(get)
    wanted = cache(lambda study_id: set(usable_images(study_id) if study_matches(study_id, settings) else ()))
    for instance_id in (change["ID"] for change in changes if change["ChangeType"] == "NewInstance"):
        instance = get(f"/instances/{instance_id}")
        series = instance and get_series(f"/series/{instance['ParentSeries']}")
        if series and kind_of(instance_id, series) and instance_id in wanted(series["ParentStudy"]):
            yield series["ParentStudy"]


# The backlog


@dataclass
class PendingStudy:
    due: float  # on the monotonic clock
    requested: bool = False
    refusals: int = 0
    error: str | None = None


class Backlog:
    """The studies still to send and the last change read, saved as one value in Orthanc's database."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        if text := orthanc.GetGlobalProperty(BACKLOG_PROPERTY, ""):
            saved = json.loads(text)
        else:
            saved = {"LastChange": get("/changes?last")["Last"], "Owed": []}
        self.last_change: int = saved["LastChange"]
        self._pending = {study_id: PendingStudy(0) for study_id in saved["Owed"]}
        self._save(self.last_change)

    def pending(self) -> list[tuple[str, PendingStudy]]:
        """Return the pending studies in the order in which they are sent."""
        with self._lock:
            return sorted(self._pending.items(), key=lambda item: item[1].due)

    def add(self, study_ids: Collection[str], last_change: int) -> None:
        with self._lock:
            self._pending |= {study_id: PendingStudy(time.monotonic()) for study_id in study_ids}
            self._save(last_change)

    def request(self, study_id: str) -> None:
        with self._lock:
            self._pending[study_id] = PendingStudy(-1, requested=True)
            self._save(self.last_change)

    def remove(self, study_id: str, entry: PendingStudy) -> None:
        with self._lock:
            if self._pending[study_id] is entry:  # otherwise it was requested again during the transfer
                del self._pending[study_id]
                self._save(self.last_change)

    def _save(self, last_change: int) -> None:
        saved = {"LastChange": last_change, "Owed": list(self._pending)}
        orthanc.SetGlobalProperty(BACKLOG_PROPERTY, json.dumps(saved))
        self.last_change = last_change


# Sending


class Forwarder(threading.Thread):
    """Sends one study at a time, so that Orthanc's other jobs keep a worker."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(name="parenchyma")
        self._settings, self._backlog, self._stopping = settings, Backlog(), threading.Event()
        self._sent = self._failures = 0
        self._resume_at = 0.0
        self._error: str | None = None

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._read_changes()
                if not self._send_next():
                    self._stopping.wait(POLL_SECONDS)
            except Exception as error:  # noqa: BLE001 - a temporary fault must not end the thread
                self._stopping.wait(self._back_off(f"The plugin failed: {error!r}"))

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def request(self, study_id: str) -> None:
        self._backlog.request(study_id)
        self._resume_at = 0.0

    def status(self) -> Json:
        pending = self._backlog.pending()
        return {
            "Node": self._settings.node,
            "Error": self._error,
            "Owed": [study_id for study_id, _ in pending],
            "Refused": {study_id: entry.error for study_id, entry in pending if entry.error},
            "Sent": self._sent,
            "LastChange": self._backlog.last_change,
        }

    def _read_changes(self) -> None:
        while not self._stopping.is_set():
            page = get(f"/changes?since={self._backlog.last_change}&limit=1000")
            if changes := page["Changes"]:
                study_ids = (
                    studies_with_new_images(changes, self._settings) if self._settings.automatic else ()
                )
                self._backlog.add(list(study_ids), page["Last"])
            if page["Done"]:
                return

    def _send_next(self) -> bool:
        """Try to send the next study that is due, and say whether there was one."""
        now = time.monotonic()
        for study_id, entry in self._backlog.pending() if now >= self._resume_at else ():
            if entry.due <= now and (entry.requested or not _is_arriving(study_id)):
                self._attempt(study_id, entry)
                return True
        return False

    def _attempt(self, study_id: str, entry: PendingStudy) -> None:
        try:
            self._send(study_id)
        except NodeUnavailableError as error:
            # It goes to the back of the queue, in case the study itself is the cause.
            entry.due = self._resume_at = time.monotonic() + self._back_off(str(error))
        except RefusedError as error:
            self._failures, self._error = 0, None
            entry.refusals, entry.error = entry.refusals + 1, str(error)
            pause_seconds = min(8**entry.refusals, MAX_REFUSAL_PAUSE_SECONDS)
            entry.due = time.monotonic() + pause_seconds
            log(f"Study {study_id} was only partly sent, and is tried again in {pause_seconds} s. {error}")
        else:
            self._backlog.remove(study_id, entry)

    def _back_off(self, error: str) -> int:
        self._failures, self._error = self._failures + 1, error
        pause_seconds: int = min(2 ** (self._failures - 1), MAX_NODE_PAUSE_SECONDS)
        if not self._stopping.is_set():
            log(f"Sending is paused for {pause_seconds} s. {error}")
        return pause_seconds

    def _send(self, study_id: str) -> None:
        if not (images := usable_images(study_id)):
            return
        try:
            self._store(images, permissive=False)
        except RefusedError:
            # A strict job stops at the first refusal. A permissive one sends the rest, but hides failures.
            self._store(usable_images(study_id), permissive=True)
            raise
        self._sent, self._failures, self._error = self._sent + 1, 0, None
        log(f"Sent {len(images)} images of study {study_id}.")

    def _store(self, images: list[str], *, permissive: bool) -> None:
        order = {"Resources": images, "Asynchronous": True, "Permissive": permissive}
        try:
            route = post(f"/modalities/{self._settings.node}/store", order)["Path"]
        except orthanc.OrthancException as error:  # an image or the modality has just been deleted
            raise NodeUnavailableError(f"Orthanc cannot start the transfer: {error.args[1]}") from error
        while (job := get(route)) and job["State"] not in ("Success", "Failure"):
            if self._stopping.wait(POLL_SECONDS / 5):
                post(f"{route}/cancel", {})
                raise NodeUnavailableError("Orthanc is stopping.")
        _check_outcome(job)


def _is_arriving(study_id: str) -> bool:
    study = get(f"/studies/{study_id}")
    return bool(study and not study["IsStable"])


def _check_outcome(job: Json | None) -> None:
    if job is None:
        raise NodeUnavailableError("Orthanc no longer has the transfer's job. Raise JobsHistorySize.")
    if job["State"] == "Failure":
        # Orthanc 1.10 gives one error code for every network failure, so its text is the only evidence.
        # A wrong guess changes only when the study is tried again.
        cause = job.get("ErrorDetails") or job["ErrorDescription"]
        affects_every_study = re.search("DicomAssociation|DIMSE status 0xA7", cause)
        raise NodeUnavailableError(cause) if affects_every_study else RefusedError(cause)


# The Explorer button and the REST routes

BUTTON = """
$('#study').live('pagebeforecreate', function () {
  var refusals = {404: 'The study no longer exists.', 422: 'It has no CT or radiograph.'};
  var note = $('<p id="parenchyma-note" role="status">').css({margin: '.4em 0 0', whiteSpace: 'normal'});
  var button = $('<a href="#" id="parenchyma-analyse">').text('Analyse lungs').append(note.hide());
  $('#study-store').closest('li').after($('<li data-icon="gear">').append(button));
  $(window).bind('hashchange pagebeforeshow', function () { note.hide(); });
  button.click(function () {
    $.ajax({
      type: 'POST',
      url: '../parenchyma/studies/' + encodeURIComponent($.mobile.pageData.uuid) + '/analyse',
      contentType: 'application/json',
      data: '{}',
      dataType: 'json',
      success: function (status) {
        var delay = 'Queued, but the node is unavailable. The study is sent once it is back.';
        note.text(status.Error ? delay : 'Queued. Reload in a few minutes for any new results.').show();
      },
      error: function (answer) {
        note.text('Not queued. ' + (refusals[answer.status] || 'HTTP status ' + answer.status)).show();
      }
    });
    return false;
  });
});
"""


class Plugin:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._forwarder: Forwarder | None = None  # Orthanc's database opens after its plugins load

    def on_change(self, change: int, level: int, resource_id: str) -> None:
        if change == orthanc.ChangeType.ORTHANC_STARTED:
            self._forwarder = Forwarder(self._settings)
            self._forwarder.start()
        elif change == orthanc.ChangeType.ORTHANC_STOPPED and self._forwarder:
            self._forwarder.stop()

    def on_status(self, output: Any, uri: str, **request: Any) -> None:
        if request["method"] != "GET":
            output.SendMethodNotAllowed("GET")
        elif not self._forwarder:
            output.SendHttpStatusCode(HTTPStatus.SERVICE_UNAVAILABLE)
        else:
            output.AnswerBuffer(json.dumps(self._forwarder.status(), indent=2), "application/json")

    def on_analyse(self, output: Any, uri: str, **request: Any) -> None:
        (study_id,) = request["groups"]
        if request["method"] != "POST":
            output.SendMethodNotAllowed("POST")
        elif not self._forwarder:
            output.SendHttpStatusCode(HTTPStatus.SERVICE_UNAVAILABLE)
        elif refusal := _refuse_caller(request["headers"]) or _refuse_study(study_id):
            output.SendHttpStatusCode(refusal)
        else:
            self._forwarder.request(study_id)
            output.AnswerBuffer(json.dumps(self._forwarder.status(), indent=2), "application/json")


def _refuse_caller(headers: Mapping[str, str]) -> HTTPStatus | None:
    """Block cross-site requests. A form cannot send JSON, and a browser marks other cross-site calls."""
    if headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return HTTPStatus.FORBIDDEN
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    return None if is_json else HTTPStatus.UNSUPPORTED_MEDIA_TYPE


def _refuse_study(study_id: str) -> HTTPStatus | None:
    if not get(f"/studies/{study_id}"):
        return HTTPStatus.NOT_FOUND
    return None if usable_images(study_id) else HTTPStatus.UNPROCESSABLE_ENTITY


plugin = Plugin(read_settings(json.loads(orthanc.GetConfiguration())))
orthanc.RegisterOnChangeCallback(plugin.on_change)
orthanc.RegisterRestCallback("/parenchyma/status", plugin.on_status)
orthanc.RegisterRestCallback("/parenchyma/studies/([0-9a-f-]+)/analyse", plugin.on_analyse)
orthanc.ExtendOrthancExplorer(BUTTON)
