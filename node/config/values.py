"""The value types that settings share, and the helpers that word their errors.

The `description` of each type completes the error message "Expected …".
"""

import ipaddress
import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationInfo

MB = 2**20
REFERENCE = re.compile(r"\$\{[^{}]*\}")  # ${NAME} or ${file:PATH}

Key = tuple[str | int, ...]  # the path to a value in the file, such as ("rules", 0, "name")


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, hide_input_in_errors=True
    )


class SettingError(ValueError):
    """An error in a nested setting. `key` is relative to the setting whose validator raises it."""

    def __init__(self, key: Key, advice: str) -> None:
        super().__init__(advice)
        self.key = key


def did_you_mean(unknown: str, known: Collection[str]) -> str | None:
    by_folded = {name.casefold(): name for name in known}
    close = get_close_matches(unknown.casefold(), by_folded, n=1)
    return f"Did you mean {by_folded[close[0]]}?" if close else None


def is_single_host(host: str) -> bool:
    """Say whether the text is one IP address or host name, with no port or subnet prefix."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(re.fullmatch(r"(?=.*[A-Za-z])[\w-]{1,63}(\.[\w-]{1,63})*\.?", host, re.ASCII))
    return True


def _check_host(host: str) -> str:
    if not is_single_host(host):
        raise ValueError("Give one IP address or host name, with no port, such as 192.0.2.7.")
    return host


def _check_ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise ValueError("An AE title has 1 to 16 ASCII characters, and no backslash.")
    return title


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """A relative path starts from the config file's folder, which is the validation context."""
    expanded = os.path.expanduser(path)  # noqa: PTH111  (pathlib raises for an unknown user)
    return (Path(info.context or "") / expanded).absolute()


LocalPath = Annotated[Path, AfterValidator(_resolve_path)]
Secret = Annotated[SecretStr, Field(min_length=1)]
AeTitle = Annotated[str, AfterValidator(_check_ae_title), Field(description="an AE title, such as PACS")]
Host = Annotated[str, AfterValidator(_check_host), Field(description="an IP address or a host name")]
Port = Annotated[int, Field(ge=0, le=65535, description="a port number up to 65535")]
Seconds = Annotated[float, Field(gt=0, le=604_800, description="a number of seconds over 0, up to a week")]
PositiveInt = Annotated[int, Field(ge=1, description="a whole number, 1 or more")]
NonNegativeInt = Annotated[int, Field(ge=0, description="a whole number, 0 or more")]
Switch = Annotated[bool, Field(description="true or false")]
