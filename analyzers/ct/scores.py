"""The networks' scores, added to a CT result that is already whole."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from analyzers.ct.phases import Phase
from analyzers.ct.registered_pair import MeasuredPair
from analyzers.inputs.cells import PlacedInput
from analyzers.inputs.pair import pair_input
from analyzers.inputs.volume import volume_input
from analyzers.models.card import InputSpec
from analyzers.models.folder import chosen_folder
from analyzers.models.inference import load_model
from analyzers.models.tasks import TASKS
from analyzers.protocol import Case
from analyzers.results import Result

log = logging.getLogger(__name__)

Input = Callable[[InputSpec], PlacedInput]


def inspiration_inputs(inspiration: Phase) -> dict[str, Input]:
    return dict.fromkeys(("copd_ct", "emphysema_ct"), partial(volume_input, inspiration))


def pair_inputs(pair: MeasuredPair) -> dict[str, Input]:
    return {"copd": partial(pair_input, pair), **inspiration_inputs(pair.inspiration)}


def with_scores(result: Result, inputs: Mapping[str, Input], case: Case) -> Result:
    """Score each task that has a model. A score that fails costs only itself, and leaves a warning."""
    for task, make_input in inputs.items():
        try:
            result = _with_score(result, task, make_input, case)
        except Exception:
            log.exception("The %s score failed on study %s", task, case.study.uid)
            # The warning goes to the PACS, and the cause may name the server's folders.
            warning = f"{TASKS[task].title}: not computed, but the measurements are unaffected."
            result = replace(result, warnings=(*result.warnings, warning))
    return result


def _with_score(result: Result, task: str, make_input: Input, case: Case) -> Result:
    if (folder := chosen_folder(task, case.options.models)) is None:
        return result
    with case.stage("score"):
        model = load_model(folder, case.options.device)
        placed = make_input(model.card.input)
        probability, heat = model.explain(placed.values)
    attention, findings = placed.place(heat), result.findings
    if findings and case.options.maps:
        findings = replace(findings, maps={**findings.maps, f"{task}_attention": attention})
    return replace(result, findings=findings, scores=(*result.scores, model.as_score(probability, attention)))
