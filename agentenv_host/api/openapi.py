"""The OpenAPI document, made from the same models that parse and render."""

import inspect
import itertools
import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from agentenv_host.api.replies import Error, NamedError
from agentenv_host.plugin.idempotency import KEY_HEADER
from agentenv_host.plugin.operations import BINARY, Operation

Json = dict[str, Any]


def document(operations: Iterable[Operation]) -> Json:
    schemas: Json = {}
    paths: dict[str, Json] = {}
    for operation in operations:
        paths.setdefault(operation.path.replace(":.+", ""), {})[operation.method.lower()] = _describe(
            operation, schemas
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "agentenv-host", "version": version("agentenv-host")},
        "paths": paths,
        "security": [{"apiKey": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"}},
        },
    }


def _describe(operation: Operation, schemas: Json) -> Json:
    def schema_of(adapter: TypeAdapter[Any]) -> Json:
        """Plugins may give different models the same name. The later ones get a number after it."""
        for suffix in itertools.chain([""], map(str, itertools.count(2))):
            schema = adapter.json_schema(ref_template="#/components/schemas/{model}" + suffix)
            parts = {name + suffix: part for name, part in schema.pop("$defs", {}).items()}
            if all(schemas.get(name, part) == part for name, part in parts.items()):
                break
        schemas.update(parts)
        return schema

    def content(adapter: TypeAdapter[Any] | None) -> Json:
        return {"content": {"application/json": {"schema": schema_of(adapter)}}} if adapter else {}

    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)", operation.path)
    ]
    if operation.idempotent:
        parameters.append({"name": KEY_HEADER, "in": "header", "required": False, "schema": {"type": "string"}})
    if operation.query:
        query = schema_of(TypeAdapter(operation.query))
        parameters += [
            {
                "name": name,
                "in": "query",
                "required": name in query.get("required", ()),
                "schema": field,
                "explode": False,
            }
            for name, field in query["properties"].items()
        ]
    done = (
        {"content": {BINARY: {"schema": {"type": "string", "format": "binary"}}}}
        if operation.is_binary
        else content(operation.reply)
    )
    responses = {str(status): {"description": "Done"} | done for status in operation.statuses}
    error = NamedError if operation.names_errors else Error
    responses["default"] = {"description": "Refused or failed"} | content(TypeAdapter(error))
    described = {"summary": inspect.getdoc(operation.function), "parameters": parameters, "responses": responses}
    if operation.access:
        described["x-access"] = operation.access
    if not operation.needs_key:
        described["security"] = []
    return described | ({"requestBody": content(TypeAdapter(operation.body))} if operation.body else {})
