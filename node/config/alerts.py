"""The config file's `alerts` section, and the address of the syslog that gets the audit trail."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from node.config.values import Seconds, Settings

_MAIL_EXAMPLE = "mailto://smtp.example.org?from=node@example.org&to=pacs@example.org"


def _check_alert_url(url: SecretStr) -> SecretStr:
    from apprise import Apprise  # slow to import

    if Apprise.instantiate(url.get_secret_value()) is None:
        raise ValueError(f"Give an Apprise URL, such as {_MAIL_EXAMPLE}, or jsons://HOST/PATH for a webhook.")
    return url


class AlertSettings(Settings):
    to: dict[str, Annotated[SecretStr, AfterValidator(_check_alert_url)]] = Field(
        min_length=1, description=f'names and their URLs, such as {{mail: "{_MAIL_EXAMPLE}"}}'
    )
    after_seconds: Seconds = 900


def _check_syslog(address: str) -> str:
    server = re.fullmatch(r"(?:udp|tcp)://(?:\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address, re.ASCII)
    if not (address.startswith("/") or (server and 0 < int(server[1]) <= 65535)):
        raise ValueError("Give udp://HOST:PORT, tcp://HOST:PORT, or the path of a socket, such as /dev/log.")
    return address


SyslogAddress = Annotated[
    str, AfterValidator(_check_syslog), Field(description="an address, such as tcp://192.0.2.9:514")
]
