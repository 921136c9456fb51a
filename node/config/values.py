"""The kinds of value that settings take. Each description finishes the sentence "It takes …" in an error."""

import ipaddress
import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationInfo


def _check_ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise ValueError("An AE title has 1 to 16 ASCII characters, and no backslash.")
    return title


def _check_host(host: str) -> str:
    if not re.fullmatch(r"(?=.*[A-Za-z])[\w-]{1,63}(\.[\w-]{1,63})*\.?", host, re.ASCII):
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise ValueError("Give one IP address or host name, with no port, such as 192.0.2.7.") from None
    return host


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    expanded = os.path.expanduser(path)  # noqa: PTH111  (pathlib raises for an unknown user)
    return (Path(info.context or "") / expanded).absolute()


LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
Secret = Annotated[SecretStr, Field(min_length=1)]
AeTitle = Annotated[str, AfterValidator(_check_ae_title), Field(description="an AE title, such as PACS")]
Host = Annotated[str, AfterValidator(_check_host), Field(description="an IP address or a host name")]
Port = Annotated[int, Field(ge=0, le=65535, description="a port number up to 65535")]
Seconds = Annotated[float, Field(gt=0, le=604_800, description="a number of seconds over 0, up to a week")]
Count = Annotated[int, Field(ge=1, description="a whole number, 1 or more")]
Amount = Annotated[int, Field(ge=0, description="a whole number, 0 or more")]
Switch = Annotated[bool, Field(description="true or false")]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, hide_input_in_errors=True
    )


Key = tuple[str | int, ...]


MB = 2**20


REFERENCE = re.compile(r"\$\{[^{}]*\}")


# MERGED: What is said of a wrong setting, with a suggestion and never a secret.


class SettingError(ValueError):
    """Advice on a value that lies further in than the setting whose validator finds it."""

    def __init__(self, key: Key, advice: str) -> None:
        super().__init__(advice)
        self.key = key


def did_you_mean(unknown: str, known: Collection[str]) -> str | None:
    by_folded = {name.casefold(): name for name in known}
    close = get_close_matches(unknown.casefold(), by_folded, n=1)
    return f"Did you mean {by_folded[close[0]]}?" if close else None


def no_such(kind: str, unknown: str, known: Collection[str]) -> str:
    listed = f"Use these names: {', '.join(known)}." if known else "There are none yet."
    return f"No {kind} is named {unknown!r}. {did_you_mean(unknown, known) or listed}"


def no_such_key(unknown: str, known: Collection[str]) -> str:
    if ":" in unknown:
        return "Put a space after the colon."
    listed = f"The keys here are {', '.join(known)}."
    return f"There is no such key. {did_you_mean(unknown, known) or listed}"


def without_credentials(value: str) -> str:
    """Leave out a URL's user, password and query, however wrongly the rest is written."""
    if "@" in value and ":" in value:
        scheme = re.match(r"\w+://", value)
        value = f"{scheme[0] if scheme else ''}…@{value.rpartition('@')[2]}"
    address, _, query = value.partition("?")
    return f"{address}?…" if query and ("=" in query or "://" in address) else value
