"""Reads the form that an answer must have: from OpenAI's field, vLLM's, or its older `guided_*`."""

import json
from typing import Any

from warmroute_core.errors import ApiError
from warmroute_replica.api.fields import GenerationFields, ResponseFormat
from warmroute_replica.engine.grammar import Constraint, ConstraintKind, Schema

_ANY_OBJECT = {"type": "object"}


def read_constraint(fields: GenerationFields) -> Constraint | None:
    """Several may be given if they agree, as by a client that suits any version of vLLM."""
    format, outputs = fields.response_format, fields.structured_outputs
    forms: list[tuple[ConstraintKind, Any, str]] = [
        ("json", _schema_in(format) if format else None, "response_format"),
        ("json", outputs.json, "structured_outputs.json"),
        ("json", _ANY_OBJECT if outputs.json_object else None, "structured_outputs.json_object"),
        ("regex", outputs.regex, "structured_outputs.regex"),
        ("choice", outputs.choice, "structured_outputs.choice"),
        ("grammar", outputs.grammar, "structured_outputs.grammar"),
        ("json", fields.guided_json, "guided_json"),
        ("regex", fields.guided_regex, "guided_regex"),
        ("choice", fields.guided_choice, "guided_choice"),
        ("grammar", fields.guided_grammar, "guided_grammar"),
    ]
    given = [
        Constraint(kind, _parsed(value, param) if kind == "json" else value, param)
        for kind, value, param in forms
        if value is not None
    ]
    for other in given[1:]:
        if (other.kind, other.value) != (given[0].kind, given[0].value):
            message = f"`{given[0].param}` and `{other.param}` differ. Send one of them."
            raise ApiError(message, other.param)
    return given[0] if given else None


def _schema_in(format: ResponseFormat) -> Schema | None:
    if format.type != "json_schema":
        if format.json_schema:
            message = "`response_format` has a `json_schema`, so its `type` must be that too."
            raise ApiError(message, "response_format")
        return _ANY_OBJECT if format.type == "json_object" else None
    if not format.json_schema:
        raise ApiError("`response_format` has no `json_schema`.", "response_format")
    return format.json_schema.schema


def _parsed(given: Schema | str, param: str) -> Schema:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise ApiError(f"`{param}` is not a JSON object. Send a JSON schema.", param)
    return schema
