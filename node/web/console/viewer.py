"""The slice viewer: its page, and each slice of a scan or label map as a PNG. Nothing is kept in memory."""

from io import BytesIO

from fastapi import APIRouter, HTTPException
from fastapi.responses import Response
from PIL import Image

from node.config.access import Role
from node.ledger import reports, results
from node.ledger.tables import ResultRow
from node.slices import read_index, read_slice
from node.web.console.pages import ConsoleDep, study_or_404
from node.web.console.study import do_not_use, heading_context
from node.web.dependencies import STUDY, PathUidsDep
from node.web.roles import requires

VIEWER = STUDY + "/slices/{result_id:int}"
MAX_RESULT_ID = 2**63 - 1  # the databases refuse to look for a larger one
_FILE_IS_GONE = "The file with this result’s slices is no longer on the node."

router = APIRouter()


@router.get(VIEWER)
@requires(Role.READ)
def show_viewer(console: ConsoleDep, uids: PathUidsDep, result_id: int) -> Response:
    with console.site.ledger.read() as ledger:
        study = study_or_404(ledger, uids.study)
        report = reports.report(ledger, study)
        if not (result := next((each for each in report.results if each.id == result_id), None)):
            raise HTTPException(404, "The study has no such result.")
        console.audit_reading(study.uid)
        warning, path = do_not_use(result, report), result.slices_path
        try:
            index = read_index(console.site.data.root / path) if path and not warning else None
        except FileNotFoundError:
            raise HTTPException(410, _FILE_IS_GONE) from None
        context = heading_context(console, ledger, study, report)
        return console.page("viewer", **context, result=result, do_not_use=warning, index=index)


@router.get(VIEWER + "/{layer:int}/{axis:int}/{position:int}")
@requires(Role.READ)
def show_slice(
    console: ConsoleDep, uids: PathUidsDep, result_id: int, layer: int, axis: int, position: int
) -> Response:
    """An invalid result has no slices, since they may be another patient's."""
    with console.site.ledger.read() as ledger:
        study = study_or_404(ledger, uids.study)
        row = ledger.get(ResultRow, min(result_id, MAX_RESULT_ID))
        if row is None or row.study_id != study.id:
            raise HTTPException(404, "The study has no such result.")
        if not (row.id in results.valid_ids(ledger, study) and row.slices_path):
            raise HTTPException(410, "The result is no longer valid, or its slices are not on the node.")
        console.audit_reading(study.uid)
        path, file = console.site.data.root / row.slices_path, BytesIO()
    try:
        Image.fromarray(read_slice(path, layer, axis, position)).save(file, "PNG", compress_level=1)
    except IndexError as error:
        raise HTTPException(404, str(error)) from None
    except FileNotFoundError:
        raise HTTPException(410, _FILE_IS_GONE) from None
    return Response(file.getvalue(), media_type="image/png")
