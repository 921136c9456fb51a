"""Who may use the web port: the roles, and the tokens that have them."""

from enum import StrEnum
from typing import Annotated

from pydantic import Discriminator, Field, Tag

from node.config.values import Secret, Settings


class Role(StrEnum):
    STORE = "store"
    READ = "read"
    OPERATE = "operate"
    ADMIN = "admin"

    def includes(self, needed: "Role") -> bool:
        """`store` and `read` are separate, so that a scanner cannot read and a viewer cannot store."""
        return self in (needed, Role.ADMIN) or (self is Role.OPERATE and needed is not Role.ADMIN)


class Token(Settings):
    token: Secret
    role: Role = Field(description="the role store, read, operate or admin")


TokenSetting = Annotated[
    Annotated[Secret, Tag("bare")] | Annotated[Token, Tag("with_role")],
    Discriminator(lambda value: "with_role" if isinstance(value, dict | Token) else "bare"),
]
