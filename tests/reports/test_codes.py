import re
from dataclasses import is_dataclass
from pathlib import Path

from pydicom.sr.codedict import codes as dictionary

from analyzers.ct import measures, segments
from analyzers.models.tasks import TASKS
from analyzers.results import PRIVATE_SCHEME, Code
from analyzers.thresholds import STANDARD_THRESHOLDS
from sr_templates.objects import codes


def codes_in(value):
    if isinstance(value, Code):
        return {value}
    parts = vars(value).values() if is_dataclass(value) else value if isinstance(value, tuple) else ()
    return {code for part in parts for code in codes_in(part)}


USED = codes_in(tuple(value for module in (measures, segments, codes) for value in vars(module).values()))
USED |= codes_in((segments.prm_classes(STANDARD_THRESHOLDS), segments.density_classes(STANDARD_THRESHOLDS)))
USED |= codes_in(measures.lobar_difference(STANDARD_THRESHOLDS.emphysema_hu))
# The tasks' SNOMED CT diseases are not in DICOM's subset of SNOMED CT, which is all that pydicom has.
USED |= {task.finding for task in TASKS.values() if task.finding.scheme == PRIVATE_SCHEME}


def test_standard_codes_match_pydicoms_dictionary():
    standard = {code for code in USED if code.scheme in ("DCM", "SCT", "LN")}
    schemes = (dictionary.DCM, dictionary.SCT, dictionary.LN)
    known = {code[:3] for scheme in schemes for code in scheme.concepts.values()}

    assert len(standard) > 30
    assert standard - known == set()


def test_the_manual_lists_exactly_the_private_codes():
    manual = (Path(__file__).parents[2] / "docs" / "objects.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \|", manual.partition("## Private codes")[2], re.MULTILINE)

    assert sorted(rows) == sorted(
        (code.value, code.meaning) for code in USED if code.scheme == PRIVATE_SCHEME
    )
