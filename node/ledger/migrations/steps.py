"""The column types and steps that migrations share. Released migrations use them, so only add to this file.

Keys and constraints get their names from the naming convention in `node.ledger.columns`.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.types import TypeEngine

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
JSON = sa.JSON().with_variant(sa.Text(collation="C"), "postgresql")
TIME, STATE, BOOLEAN, BYTES = sa.DateTime(), sa.String(16), sa.Boolean(), sa.LargeBinary()

Columns = list[sa.Column[Any]]


def required(kind: TypeEngine[Any], *names: str, **options: Any) -> Columns:
    return [sa.Column(name, kind, nullable=False, **options) for name in names]


def optional(kind: TypeEngine[Any], *names: str) -> Columns:
    return [sa.Column(name, kind) for name in names]


def flags(*names: str) -> Columns:
    return required(BOOLEAN, *names, server_default=sa.false())


def reference(name: str, table: str, on_delete: str | None = "CASCADE") -> Columns:
    key = sa.ForeignKey(f"{table}.id", ondelete=on_delete)
    return [sa.Column(name, INTEGER, key, nullable=on_delete == "SET NULL")]


def create_table(table: str, *groups: Columns, unique: tuple[str, ...] = ()) -> sa.Table:
    columns = [sa.Column("id", INTEGER, primary_key=True), *(each for group in groups for each in group)]
    return op.create_table(table, *columns, *([sa.UniqueConstraint(*unique)] if unique else []))


def add_columns(table: str, *groups: Columns) -> None:
    for column in (each for group in groups for each in group):
        op.add_column(table, column)


def create_indexes(table: str, *indexes: str | tuple[str, ...]) -> None:
    for columns in ((each,) if isinstance(each, str) else each for each in indexes):
        op.create_index("_".join(["ix", table, *columns]), table, columns)
