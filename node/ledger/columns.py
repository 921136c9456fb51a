"""The base class of the tables, and the column type of each Python type on SQLite and PostgreSQL."""

import json
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, Enum, Integer, MetaData, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from analyzers.results import Status
from node.lifecycle import CommitmentState, DeliveryState, FetchState, JobState, Reason, ResultState
from sr_templates.types import NoticeKind


class UtcTime(TypeDecorator[datetime]):
    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class JsonText(TypeDecorator[Any]):
    """JSON stored as text, because PostgreSQL's JSON type refuses NaN, which SQLite accepts."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


_ENUMS = (JobState, ResultState, DeliveryState, CommitmentState, FetchState, Reason, Status, NoticeKind)
_JSON = JSON().with_variant(JsonText(), "postgresql")


def _enum_as_text(states: type[StrEnum]) -> Enum:
    """Store an enum's values as text, so that adding a state needs no migration."""
    return Enum(states, native_enum=False, length=16, values_callable=lambda kind: [str(s) for s in kind])


class BaseRow(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: BigInteger().with_variant(Integer(), "sqlite"),  # SQLite auto-increments only INTEGER keys
        str: Text,  # on PostgreSQL, a migration must give each such column COLLATE "C"
        datetime: UtcTime,
        list[str]: _JSON,
        list[list[str]]: _JSON,
        dict[str, Any]: _JSON,
        list[dict[str, Any]]: _JSON,
        **{enum: _enum_as_text(enum) for enum in _ENUMS},
    }

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)
