"""The time zone of each object, and the algorithms that it names (IHE AI Results 6.5.3.1)."""

import time
from dataclasses import replace
from datetime import UTC, datetime
from io import BytesIO

import pytest
from pydicom import dcmread

from sr_templates.header import read_header
from sr_templates.render import render, render_notice
from sr_templates.types import Notice, NoticeKind
from tests.node import tiny
from tests.reports.reading import as_file, datasets, write_objects
from tests.reports.sample_results import CHECKSUM, radiograph_result, with_scores
from tests.validators import dciodvfy

MADE = datetime(2026, 3, 4, 22, 30, tzinfo=UTC)
DECLINED = Notice(NoticeKind.DECLINED, ("The slices are too thick.",))
STUDY = {"StudyDate": "20260305", "StudyTime": "081500"}


@pytest.fixture
def node_five_hours_behind_utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        yield
    time.tzset()


def notice_for(**attributes):
    (image,) = tiny.make_series("2.25.7", slices=1, **STUDY, **attributes)
    kept = read_header(BytesIO(tiny.as_bytes(image))).as_bytes()
    return dcmread(as_file(render_notice(DECLINED, read_header(BytesIO(kept)), MADE)))


def own_times(dataset):
    kinds = ("Series", "Content", "InstanceCreation")
    return {dataset.get(f"{kind}Date") + dataset.get(f"{kind}Time") for kind in kinds}


@pytest.mark.usefixtures("node_five_hours_behind_utc")
@pytest.mark.parametrize(
    ("offset", "expected"),
    [("+1000", "20260305083000"), ("-0330", "20260304190000"), ("+0000", "20260304223000")],
)
def test_an_object_is_dated_in_the_time_zone_of_its_scan(offset, expected):
    notice = notice_for(TimezoneOffsetFromUTC=offset)

    assert (notice.TimezoneOffsetFromUTC, own_times(notice)) == (offset, {expected})
    assert {keyword: notice.get(keyword) for keyword in STUDY} == STUDY


@pytest.mark.usefixtures("node_five_hours_behind_utc")
@pytest.mark.parametrize("offset", ["", "CET", "+2500", "+0175", "0100", "+0100\\+0200"])
def test_no_offset_is_invented_for_the_study_but_the_objects_own_time_is_exact(offset):
    notice = notice_for(TimezoneOffsetFromUTC=offset)

    assert "TimezoneOffsetFromUTC" not in notice
    assert own_times(notice) == {"20260304173000"}
    assert notice.ContributingEquipmentSequence[0].ContributionDateTime == "20260304173000-0500"


@pytest.mark.usefixtures("node_five_hours_behind_utc")
def test_a_result_states_the_moment_at_which_it_was_made(tmp_path):
    before = datetime.now(UTC).replace(microsecond=0)
    rendering = render(radiograph_result(tmp_path, TimezoneOffsetFromUTC="+1245"))

    for each in datasets(rendering):
        (made,) = own_times(each)
        moment = datetime.strptime(made + each.TimezoneOffsetFromUTC, "%Y%m%d%H%M%S%z")
        assert before <= moment <= datetime.now(UTC)
    assert [error for path in write_objects(rendering, tmp_path) for error in dciodvfy(path)] == []


def texts_named(sr, code_value):
    items = (item for element in sr.iterall() if element.keyword == "ContentSequence" for item in element)
    named = (item for item in items if "ConceptNameCodeSequence" in item)
    return [
        item.get("TextValue") or item.UID
        for item in named
        if item.ConceptNameCodeSequence[0].CodeValue == code_value
    ]


@pytest.mark.slow
def test_each_object_lists_its_algorithms_as_its_content_tree_names_them(result):
    scored = with_scores(result, "copd")
    for each in datasets(render(scored)):
        items = each.ContributingEquipmentSequence
        listed = [(item.ManufacturerModelName, item.SoftwareVersions) for item in items]
        model = [(scored.scores[0].model, CHECKSUM)] if each.SeriesNumber > 9050 else []
        assert listed == [("Parenchyma", each.SoftwareVersions), (result.analyzer, result.version), *model]
        assert {item.PurposeOfReferenceCodeSequence[0].CodeValue for item in items} == {"109102"}
        assert len({item.DeviceUID for item in items}) == len(items)
        if each.Modality == "SR":
            algorithms = zip(texts_named(each, "111001"), texts_named(each, "111003"), strict=True)
            assert {(name, version.removeprefix("SHA-256 ")) for name, version in algorithms} == {listed[-1]}
            observer = [texts_named(each, code)[0] for code in ("121012", "121014", "121015")]
            assert observer == [items[0].DeviceUID, items[0].Manufacturer, items[0].ManufacturerModelName]


def test_a_models_device_uid_changes_only_with_its_weights(tmp_path):
    result = radiograph_result(tmp_path)
    retrained = replace(result, scores=(replace(result.scores[0], checksum="f" * 64),))
    first, again, other = (
        datasets(render(each))[1].ContributingEquipmentSequence[-1].DeviceUID
        for each in (result, result, retrained)
    )

    assert first == again != other
