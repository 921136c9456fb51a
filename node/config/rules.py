"""The config file's `rules`, and the delivery settings that a rule shares with the top level."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from node.config.conditions import Conditions
from node.config.values import NonNegativeInt, Settings, Switch

PeerNames = Annotated[tuple[str, ...], AfterValidator(lambda names: tuple(dict.fromkeys(names)))]


class DeliverySettings(Settings):
    """Where results go, and when. The top level of the file sets defaults, which each rule may override."""

    send_to: PeerNames = Field((), description="a list of peer names, such as [pacs]")
    research_scores: bool | tuple[str, ...] = Field(False, description="true, false or a list of model names")
    delivery: Literal["auto", "hold"] = Field("auto", description="auto or hold")
    hold_older_than_days: NonNegativeInt | Literal["never"] = Field(
        "never", description="a whole number of days, or never"
    )
    notify_declined: Switch = False


class Rule(DeliverySettings):
    name: str = Field(pattern=r"^[^\p{Cc}]{1,64}$", description="a name of up to 64 characters")
    match: Conditions = ()
    exclude: Conditions = ()
    analyzers: tuple[str, ...] | Literal["all"] = Field(
        "all", description="all, or a list of analyzer names, such as [copd_prm, lung_density, lung_volumes]"
    )
    priority: int = Field(0, ge=-1000, le=1000, description="a whole number from -1000 to 1000")

    def runs(self, analyzer: str) -> bool:
        return self.analyzers == "all" or analyzer in self.analyzers

    def with_defaults(self, defaults: DeliverySettings) -> "Rule":
        """Return the rule with each delivery setting that it omits copied from `defaults`."""
        omitted = DeliverySettings.model_fields.keys() - self.model_fields_set
        return self.model_copy(update={key: getattr(defaults, key) for key in omitted})
