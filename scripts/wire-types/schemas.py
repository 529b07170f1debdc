"""Checks the schemas in a request body.

Each must be valid in draft 2020-12, with patterns that Python compiles. A strict one must also be what the vendor's own
package would send, so that package's rewriting must find nothing in it to change.
"""

import copy
from typing import Any

import anthropic
import jsonschema
from openai.lib._pydantic import _ensure_strict_json_schema

Schema = dict[str, Any]

ROOT_UNIONS: tuple[str, ...] = ("oneOf", "anyOf", "allOf", "enum", "not", "$ref")


def problems(api: str, body: dict[str, Any]) -> list[str]:
    found: list[str] = []
    for at, tool in enumerate(body.get("tools", [])):
        function: dict[str, Any] = tool.get("function", tool)
        schema: Schema = function.get("parameters") or function["input_schema"]
        found += [f"body.tools.{at}: {problem}" for problem in check(api, schema, function.get("strict", False))]
    for output in (
        body.get("response_format", {}).get("json_schema"),
        body.get("text", {}).get("format"),
        body.get("output_config", {}).get("format"),
    ):
        if output:
            found += [f"body.output: {problem}" for problem in check(api, output["schema"], output.get("strict", True))]
    return found


def check(api: str, schema: Schema, strict: bool) -> list[str]:
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        return [error.message]
    if schema.get("type") != "object" or any(keyword in schema for keyword in ROOT_UNIONS):
        return ["the root is not a plain object"]
    if not strict:
        return []
    if api == "Anthropic":
        ours = comparable(schema)
        is_unchanged = anthropic.transform_schema(copy.deepcopy(ours)) == ours
    else:
        theirs = copy.deepcopy(schema)
        # The package leaves an open object for the API to refuse.
        is_closed = schema.get("additionalProperties") is False
        rewritten = _ensure_strict_json_schema(theirs, path=(), root=theirs)
        is_unchanged = is_closed and unordered(rewritten) == unordered(schema)
    return [] if is_unchanged else ["the vendor's package would rewrite this strict schema"]


def unordered(value: Any) -> Any:
    """A schema with each `required` as a set. The bodies come here with their keys sorted, and those lists do not."""
    if isinstance(value, list):
        return [unordered(item) for item in value]
    if isinstance(value, dict):
        return {
            key: set(item) if key == "required" and isinstance(item, list) else unordered(item)
            for key, item in value.items()
        }
    return value


def comparable(schema: Schema) -> Schema:
    """A schema without two things that Anthropic's API takes and its package removes: a pattern, and an enum's type."""
    plain = {keyword: value for keyword, value in schema.items() if keyword != "pattern"}
    if "enum" in plain or "const" in plain:
        del plain["type"]
    if "properties" in plain:
        plain["properties"] = {name: comparable(field) for name, field in plain["properties"].items()}
    if "items" in plain:
        plain["items"] = comparable(plain["items"])
    if "anyOf" in plain:
        plain["anyOf"] = [comparable(variant) for variant in plain["anyOf"]]
    return plain
