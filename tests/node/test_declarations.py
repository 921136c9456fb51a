"""The node goes by what an analyzer declares, and not by its name or the images' modality."""

from dataclasses import replace

from pydicom import dcmread
from pydicom.uid import DigitalXRayImageStorageForPresentation, generate_uid

from analyzers.dicom.studies import find_studies
from analyzers.pipeline import analyze
from node.ledger import jobs
from tests.node import tiny


class QuickCt(tiny.TinySingle):
    name, fallback_for, quick, window_hu = "quick_ct", None, True, (-160, 240)

    def correction_tags(self, instance):
        return ["ProtocolName"]

    def run(self, case):
        protocol = dcmread(case.study.instances[0].path).get("ProtocolName")
        return [replace(result, warnings=(f"The protocol is {protocol}.",)) for result in super().run(case)]


class SlowRadiograph(tiny.TinySingle):
    name, fallback_for, quick = "slow_radiograph", None, False

    def accepts(self, instance):
        return instance.modality == "DX"


def test_the_quick_worker_takes_a_quick_ct_and_not_a_slow_radiograph(make_bench, uid):
    bench = make_bench(analyzers=[QuickCt(), SlowRadiograph()])
    radiograph = {"SOPClassUID": DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    bench.receive([tiny.dose_screen(generate_uid(), **radiograph), *tiny.make_series(uid)])
    bench.pass_time(seconds=30)
    bench.do(jobs.advance, 3)

    claimed = [bench.do(jobs.claim, "quick", only_quick=True) for _ in range(2)]
    assert (claimed[0].study_uid, claimed[1]) == (uid, None)


def test_a_change_to_a_declared_tag_makes_a_new_version_and_to_another_does_not(make_bench, uid):
    bench = make_bench(analyzers=[QuickCt()])
    bench.analyse(series := tiny.make_series(uid, ProtocolName="FIRST"))
    bench.deliver()
    bench.receive(tiny.changed(series, OperatorsName="Other"))
    assert bench.claim() is None

    bench.analyse(tiny.changed(series, ProtocolName="SECOND"))
    bench.deliver()
    assert bench.versions(uid) == [("quick_ct", 1, "replaced"), ("quick_ct", 2, "current")]
    assert {dcmread(path).ProtocolName for path in bench.stored_files()} == {"SECOND"}


def test_a_result_gets_its_analyzers_window_or_else_a_lung_window(bench, uid):
    bench.receive(tiny.make_series(uid))
    (study,) = find_studies(bench.stored_files())
    windows = [
        analyze(study, analyzers=[each]).results[0].window_hu for each in (QuickCt(), tiny.TinySingle())
    ]
    assert windows == [(-160, 240), (-1350, 150)]
