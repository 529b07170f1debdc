"""Checks request bodies against the parameter types of the official `openai` and `anthropic` packages.

Reads lines of {"api": ..., "body": ...} and prints a line for each: `ok`, or what is wrong. The types are walked here
because pydantic checks an `Iterable` only when it is consumed, and lets unknown keys through. Those types take any
object as a schema, so `schemas.py` checks the schemas.
"""

import collections.abc
import functools
import json
import sys
import types
import typing
from typing import Any

import schemas
import typing_extensions
from anthropic.types import message_create_params as messages
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses

# For each API, the plain request's type and then the streamed one's.
REQUESTS: dict[str, tuple[type, type]] = {
    "Chat": (chat.CompletionCreateParamsNonStreaming, chat.CompletionCreateParamsStreaming),
    "Responses": (responses.ResponseCreateParamsNonStreaming, responses.ResponseCreateParamsStreaming),
    "Anthropic": (messages.MessageCreateParamsNonStreaming, messages.MessageCreateParamsStreaming),
}
WRAPPERS: tuple[object, ...] = (typing_extensions.Required, typing_extensions.NotRequired, typing.Annotated)
LISTS: tuple[object, ...] = (list, collections.abc.Iterable, collections.abc.Sequence)


def problems(value: Any, kind: Any, path: str) -> list[str]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in WRAPPERS:
        return problems(value, arguments[0], path)
    if isinstance(kind, typing_extensions.TypeAliasType):
        return problems(value, kind.__value__, path)
    if origin in (typing.Union, types.UnionType):
        # The branch with the deepest complaint is the one that was meant.
        found = [problems(value, branch, path) for branch in arguments]
        return min(found, key=lambda branch: (bool(branch), -min(map(depth, branch), default=0), len(branch)))
    if typing_extensions.is_typeddict(kind) and isinstance(value, dict):
        return field_problems(value, kind, path)
    if (origin in LISTS or getattr(origin, "__name__", "") == "SequenceNotStr") and isinstance(value, list):
        return [problem for at, item in enumerate(value) for problem in problems(item, arguments[0], f"{path}.{at}")]
    if origin is dict and isinstance(value, dict):
        return [problem for key, item in value.items() for problem in problems(item, arguments[1], f"{path}.{key}")]
    if origin in (typing.Literal, typing_extensions.Literal):
        fits = any(type(value) is type(choice) and value == choice for choice in arguments)
    else:
        fits = kind in (object, Any, type(value)) or (kind is float and type(value) is int)
    return [] if fits else [f"{path}: {json.dumps(value)[:60]} is not allowed"]


def field_problems(value: dict[str, Any], kind: type, path: str) -> list[str]:
    fields = fields_of(kind)
    required = [name for name, field in fields.items() if typing.get_origin(field) is typing_extensions.Required]
    found = [f"{path}.{name}: missing" for name in required if name not in value]
    for name, item in value.items():
        found += problems(item, fields[name], f"{path}.{name}") if name in fields else [f"{path}.{name}: unknown key"]
    return found


@functools.cache
def fields_of(kind: type) -> dict[str, Any]:
    return typing_extensions.get_type_hints(kind, include_extras=True)


def depth(problem: str) -> int:
    return problem.split(":")[0].count(".")


def main() -> None:
    for line in sys.stdin:
        request: dict[str, Any] = json.loads(line)
        body: dict[str, Any] = request["body"]
        found = problems(body, REQUESTS[request["api"]]["stream" in body], "body")
        print("; ".join(found or schemas.problems(request["api"], body)) or "ok")


if __name__ == "__main__":
    main()
