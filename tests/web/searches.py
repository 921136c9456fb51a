"""One search of each kind. Each finds the same number of results in a filled ledger of any size."""

from tests.filled_ledger import identity

KNOWN = identity(60)  # a CT
STUDY = f"/studies/{KNOWN['StudyInstanceUID']}"
PAGE = "limit=10"


def indexed_searches(series_uid, sop_instance_uid):
    by_key = ("StudyInstanceUID", "AccessionNumber", "PatientID", "PatientName")
    return {
        "Default listing": f"/studies?{PAGE}",
        "Third page": f"/studies?{PAGE}&offset=20",
        **{key: f"/studies?{key}={KNOWN[key]}" for key in by_key},
        "Beginning of a name": f"/studies?PatientName=mül*&{PAGE}",
        "Beginning of an ID": f"/studies?PatientID={KNOWN['PatientID'][:8]}*",
        "Beginning of an accession number": f"/studies?AccessionNumber=A0*&{PAGE}",
        "A name that nobody has": "/studies?PatientName=Nobody*",
        "Part of a name that nobody has": "/studies?PatientName=*nobody*",
        "Part of a name": f"/studies?PatientName=*{KNOWN['PatientName'][-10:]}*",
        "Part of an ID": f"/studies?PatientID=*{KNOWN['PatientID'][1:9]}*",
        "Part of an accession number": f"/studies?AccessionNumber=*{KNOWN['AccessionNumber'][3:12]}*",
        "One day": f"/studies?StudyDate={KNOWN['StudyDate']}&{PAGE}",
        "Years of dates": f"/studies?StudyDate=20200101-&{PAGE}",
        "Dates and times": f"/studies?StudyDate=20251230-20251231&StudyTime=2200-0600&{PAGE}",
        "Name and dates": f"/studies?PatientName={KNOWN['PatientName']}&StudyDate=20200101-20301231",
        "ModalitiesInStudy": f"/studies?ModalitiesInStudy=CT&{PAGE}",
        "A modality that no study has": "/studies?ModalitiesInStudy=MR",
        "Modality of results": f"/studies?ModalitiesInStudy=SEG&{PAGE}",
        "A study's series": f"{STUDY}/series",
        "A study's instances": f"{STUDY}/instances?{PAGE}",
        "All series": f"/series?{PAGE}",
        "SeriesInstanceUID": f"/series?SeriesInstanceUID={series_uid}",
        "SOPInstanceUID": f"/instances?SOPInstanceUID={sop_instance_uid}",
    }


def searches_for(web):
    (image,) = web.search(f"{STUDY}/instances", limit=1)
    return indexed_searches(image.SeriesInstanceUID, image.SOPInstanceUID)
