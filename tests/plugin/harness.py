"""Debian's Orthanc, running the plugin with the example configuration."""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from tests.node import tiny
from tests.peers import LOOPBACK, Orthanc, Serve, free_port, wait_for, write_config

DEPLOY = Path(__file__).parents[2] / "deploy" / "orthanc"
PYTHON_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancPython.so")


def example_settings(node_port):
    if not PYTHON_PLUGIN.exists():
        (pytest.fail if "CI" in os.environ else pytest.skip)("Debian's orthanc-python is not installed.")
    settings = json.loads((DEPLOY / "parenchyma.json").read_text())
    settings["DicomModalities"]["parenchyma"] |= {"Host": LOOPBACK, "Port": node_port}
    script = DEPLOY / Path(settings["PythonScript"]).name
    return settings | {"Plugins": [str(PYTHON_PLUGIN)], "PythonScript": str(script), "StableAge": 1}


class PluginOrthanc(Orthanc):
    """Leaving the context kills Orthanc with SIGKILL. Entering it again restarts Orthanc."""

    def __init__(self, folder, node_port=None, plugin=None, **settings):
        self.folder, self.node_port = Path(folder), node_port or free_port()
        super().__init__(self.folder / "orthanc", example_settings(self.node_port) | settings)
        self.settings["Parenchyma"] |= plugin or {}

    def __enter__(self):
        super().__enter__()
        try:
            if self.settings["Plugins"]:
                wait_for(self.status)
        except BaseException:
            self.__exit__()
            raise
        return self

    @property
    def log(self):
        return (self.folder / "orthanc" / "orthanc.log").read_text()

    def node(self, *, real=False, **settings):
        settings["dicom"] = {"port": self.node_port}
        config_file = write_config(self.folder, self.dicom_port, self.ae_title, **settings)
        return Serve(config_file, None if real else tiny.installed(self.folder))

    def stop(self):
        self._process.terminate()
        return self._process.wait(60)

    def status(self):
        with suppress(OSError):
            return self.call("GET", "/parenchyma/status")

    def add(self, images):
        """Upload data sets of one study, and return Orthanc's ID of it."""
        return [self.call("POST", "/instances", tiny.as_bytes(image)) for image in images][-1]["ParentStudy"]

    def pending_studies(self):
        """Return the studies still to send, once the plugin has seen every image now in Orthanc."""
        changes = self.call("GET", "/changes?last")["Changes"]
        last = changes[0]["Seq"] if changes else 0
        wait_for(lambda: self.status()["LastChange"] >= last)
        return self.status()["Owed"]

    def wait_until_sent(self):
        wait_for(lambda: not self.pending_studies())

    def results(self, study_uid):
        return [series for series in self.series(study_uid) if series.get("Manufacturer") == "Parenchyma"]

    def reports(self, study_uid):
        found = [series for series in self.results(study_uid) if series["Modality"] == "SR"]
        return [self.download(instance) for series in found for instance in series["Instances"]]


def ct(study_uid, number=2, slices=2, **attributes):
    return tiny.make_series(study_uid, number, slices=slices, **attributes)


def uids(images):
    return sorted(image.SOPInstanceUID for image in images)
