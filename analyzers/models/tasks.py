"""The classification tasks that a model can be trained for."""

from dataclasses import dataclass

from analyzers.results import PRIVATE_SCHEME, Code

PAIR_KINDS = ("prm", "in", "ex", "in_ex", "jacobian", "adi", "sri", "air_change")


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    takes: str  # the images that it needs, in words
    kinds: tuple[str, ...]  # the values that `InputSpec.kind` may have
    finding: Code  # reported only by a validated model
    caveats: tuple[str, ...]
    definition: str = ""  # spells out an ambiguous abbreviation in the title


_COPD = Code("13645005", "SCT", "Chronic obstructive lung disease")
_SPIROMETRY = "COPD is diagnosed by spirometry, not by CT."

TASKS = {
    task.name: task
    for task in (
        Task("copd", "COPD score", "an inspiratory and an expiratory CT", PAIR_KINDS, _COPD, (_SPIROMETRY,)),
        Task(
            "cf_ild",
            "CF-ILD score",
            "an adult frontal chest radiograph",
            ("radiograph",),
            Code("CFILD", PRIVATE_SCHEME, "Chronic fibrosing interstitial lung disease"),
            (
                "Masses, pleural effusion, emphysema and bronchiectasis can raise the score.",
                "A low score does not rule out fibrosis.",
            ),
            definition="chronic fibrosing interstitial lung disease",
        ),
        Task("copd_ct", "COPD score, inspiratory CT", "one inspiratory CT", ("ct",), _COPD, (_SPIROMETRY,)),
        Task(
            "emphysema_ct",
            "Emphysema score",
            "one inspiratory CT",
            ("ct",),
            Code("87433001", "SCT", "Pulmonary emphysema"),
            ("The score says how likely emphysema is, not how much of it there is.",),
        ),
    )
}
