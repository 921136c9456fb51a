"""The base of every table: which column a Python type becomes, on SQLite and PostgreSQL alike."""

import json
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, DateTime, Dialect, Enum, Integer, MetaData, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from analyzers.results import Status
from node.lifecycle import CommitmentState, DeliveryState, FetchState, JobState, ResultState


class UtcTime(TypeDecorator[datetime]):
    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class JsonText(TypeDecorator[Any]):
    """PostgreSQL's own type refuses NaN, which SQLite keeps."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


_JSON = JSON().with_variant(JsonText(), "postgresql")


def _by_value(states: type[StrEnum]) -> Enum:
    """Plain text, so that a new state needs no change of type."""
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
        int: BigInteger().with_variant(Integer(), "sqlite"),  # SQLite numbers rows only by that name
        str: Text,  # on PostgreSQL, a migration must give each such column COLLATE "C"
        datetime: UtcTime,
        list[str]: _JSON,
        dict[str, Any]: _JSON,
        list[dict[str, Any]]: _JSON,
        **{
            states: _by_value(states)
            for states in (JobState, DeliveryState, CommitmentState, FetchState, ResultState, Status)
        },
    }

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)
