"""Routing rules, and the settings that a rule shares with the top of the file."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PlainValidator
from pydicom.datadict import keyword_dict

from node.config.conditions import CALLER, Condition, read_condition, vr_of
from node.config.values import Amount, SettingError, Settings, Switch, did_you_mean

_DATA_SET = range(0x00080000, 0x7FE00008)  # after the file's own group, and before the pixels
_CONDITIONS = "DICOM keywords and their values, such as {Modality: CT}"
_IN_CODE_ITEMS = ("CodeValue", "CodeMeaning", "CodingSchemeDesignator")


def _check_keyword(path: str) -> None:
    *sequences, last = keywords = path.split(".")
    if ":" in path:
        raise ValueError("Put a space after the colon.")
    if unknown := [keyword for keyword in keywords if not keyword or keyword not in keyword_dict]:
        advice = did_you_mean(unknown[0], [CALLER, *keyword_dict]) or "Use one such as StudyDescription."
        raise ValueError(f"There is no such DICOM keyword. {advice}")
    if others := [keyword for keyword in sequences if vr_of(keyword) != "SQ"]:
        raise ValueError(f"{others[0]} is not a sequence, so nothing lies inside it.")
    if keyword_dict[keywords[0]] not in _DATA_SET:
        raise ValueError("Rules see only the data set's header: neither group 0002 nor the pixels.")
    if path in _IN_CODE_ITEMS:
        raise ValueError(f"Say which sequence holds it, such as ProcedureCodeSequence.{last}.")


def _read_line(keyword: str, written: object) -> Condition:
    try:
        if keyword != CALLER:
            _check_keyword(keyword)
        return read_condition(keyword, written)
    except ValueError as error:
        raise SettingError((keyword,), str(error)) from None


def _read_conditions(lines: object) -> tuple[Condition, ...]:
    if not isinstance(lines, dict):
        raise ValueError(f"It takes {_CONDITIONS}.")
    return tuple(_read_line(keyword, written) for keyword, written in lines.items())


Conditions = Annotated[
    tuple[Condition, ...], PlainValidator(_read_conditions), Field(description=_CONDITIONS)
]
PeerNames = Annotated[
    tuple[str, ...],
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
    Field(description="a list of peers' names, such as [pacs]"),
]
ResearchScores = Annotated[bool | tuple[str, ...], Field(description="true, false or a list of model names")]
Delivery = Annotated[Literal["auto", "hold"], Field(description="auto or hold")]
Days = Annotated[Amount | Literal["never"], Field(description="a whole number of days, or never")]


class DeliverySettings(Settings):
    """What becomes of results. The top of the file says it for all, and a rule for its own."""

    send_to: PeerNames = ()
    research_scores: ResearchScores = False
    delivery: Delivery = "auto"
    hold_older_than_days: Days = "never"
    notify_declined: Switch = False


class Rule(DeliverySettings):
    name: str = Field(pattern=r"^[^\p{Cc}]{1,64}$", description="a name of up to 64 characters")
    match: Conditions = ()
    exclude: Conditions = ()
    analyzers: tuple[str, ...] | Literal["all"] = Field(
        "all",
        description="all, or a list of analyzers' names, such as [copd_prm, lung_density, lung_volumes]",
    )
    priority: int = Field(0, ge=-1000, le=1000, description="a whole number from -1000 to 1000")

    def runs(self, analyzer: str) -> bool:
        return self.analyzers == "all" or analyzer in self.analyzers

    def with_defaults(self, defaults: DeliverySettings) -> "Rule":
        """Return the rule with whatever it leaves unsaid taken from the top of the file."""
        unsaid = DeliverySettings.model_fields.keys() - self.model_fields_set
        return self.model_copy(update={key: getattr(defaults, key) for key in unsaid})
