"""Independent DICOM validators: dicom3tools, DCMTK and PixelMed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from pydicom import dcmread

PIXELMED = Path("/usr/share/java/pixelmed.jar")
# PixelMed's rules are one large stylesheet, which exceeds Java's default limits.
JAVA_OPTIONS = [
    *(f"-Djdk.xml.xpath{limit}Limit=0" for limit in ("ExprOp", "ExprGrp", "TotalOp")),
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:MaxRAMPercentage=60",  # a report with lobes and dense lung needs over 6 GB
]
# Their exit codes are unreliable, and dciodvfy may put an element's name before "Error".
ERROR_LINE = re.compile(r"^(Error|Abort|Exception|[EF]: )| - Error - ")


def validation_errors(paths) -> list[str]:
    """Return every error that the four validators find in the objects of one study."""
    paths = [Path(path) for path in paths]
    reports = [path for path in paths if dcmread(path, specific_tags=["Modality"]).get("Modality") == "SR"]
    return [
        *(error for path in paths for error in dciodvfy(path)),
        *dcentvfy(paths),
        *(error for path in reports for error in dsrdump(path) + pixelmed(path)),
    ]


def dciodvfy(path):
    return _errors(f"dciodvfy {path.name}", _run("dciodvfy", path))


def dcentvfy(paths):
    return _errors("dcentvfy", _run("dcentvfy", *paths))


def dsrdump(path):
    return _errors(f"dsrdump {path.name}", _run("dsrdump", path))


def pixelmed(path):
    _require(PIXELMED.exists(), "PixelMed")
    output = _run("java", *JAVA_OPTIONS, "-cp", PIXELMED, "com.pixelmed.validate.DicomSRValidator", path)
    if "Root Template Validation Complete" not in output:
        output += "\nError: no root template was checked"
    return _errors(f"PixelMed {path.name}", output)


def _require(is_installed, program):
    if not is_installed:
        stop = pytest.fail if "CI" in os.environ else pytest.skip
        stop(f"{program} is missing: apt-get install dicom3tools dcmtk pixelmed-apps")


def _run(program, *arguments):
    _require(shutil.which(program), program)
    done = subprocess.run([program, *arguments], capture_output=True, errors="replace", timeout=300)
    crash = f"\nError: ended by signal {-done.returncode}" if done.returncode < 0 else ""
    return f"{done.stdout}\n{done.stderr}{crash}"


def _errors(validator, output):
    return [f"{validator}: {line}" for line in output.splitlines() if ERROR_LINE.search(line)]
