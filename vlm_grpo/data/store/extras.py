"""Arrow types for extra columns, which are known only once every row has been seen."""

import json
from typing import Any

import pyarrow as pa
from datasets import Features

UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError, RecursionError)


class ExtraTypes:
    """A column has the one type that fits all its values, and is JSON where none does."""

    def __init__(self) -> None:
        self.types: dict[str, pa.DataType] = {}

    def observe(self, rows: list[dict[str, Any]]) -> None:
        for name in dict.fromkeys(name for row in rows for name in row):
            known = self.types.get(name, pa.null())
            self.types[name] = known if known == pa.json_() else _widen(known, [row.get(name) for row in rows])

    def schema(self) -> pa.Schema:
        # Parquet cannot store a struct with no fields.
        return pa.schema({name: pa.json_() if "struct<>" in str(kind) else kind for name, kind in self.types.items()})


def _widen(known: pa.DataType, values: list[Any]) -> pa.DataType:
    try:
        schemas = [pa.schema({"cell": kind}) for kind in (known, pa.array(values).type)]
        unified = pa.unify_schemas(schemas, promote_options="permissive")
        Features.from_arrow_schema(unified)
    except UNFIT:
        return pa.json_()
    return unified.types[0]


def extra_table(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    columns = []
    for column in schema:
        values = [row.get(column.name) for row in rows]
        if column.type == pa.json_():
            values = [None if value is None else _as_json(value) for value in values]
        columns.append(pa.array(values, column.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _as_json(value: Any) -> str:
    """`datasets` reads no integer beyond 64 bits, so one stays text."""
    fitted = json.loads(json.dumps(value, default=str), parse_int=lambda it: int(it) if abs(int(it)) < 2**63 else it)
    return json.dumps(fitted)
