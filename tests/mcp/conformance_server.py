"""The tools that the conformance suite's progress and elicitation scenarios expect of a server, on the official SDK."""

import asyncio
from typing import Any

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("fixtures")


async def ask(context: Context, message: str, properties: dict[str, Any]) -> str:
    schema = {"type": "object", "properties": properties}
    answer = await context.session.elicit_form(message, schema, related_request_id=context.request_id)
    return f"Elicitation completed: action={answer.action}, content={answer.content}"


def titled(names: list[str]) -> list[dict[str, str]]:
    return [{"const": name, "title": name.title()} for name in names]


@server.tool()
async def test_tool_with_progress(context: Context) -> str:
    for done in (0, 50, 100):
        await context.report_progress(done, 100)
        # The suite's client drops progress that it reads together with the result.
        await asyncio.sleep(0.05)
    return "Done."


@server.tool()
async def test_elicitation(message: str, context: Context) -> str:
    return await ask(context, message, {"username": {"type": "string"}, "email": {"type": "string"}})


@server.tool()
async def test_elicitation_sep1034_defaults(context: Context) -> str:
    properties = {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    }
    return await ask(context, "Check these.", properties)


@server.tool()
async def test_elicitation_sep1330_enums(context: Context) -> str:
    options = ["option1", "option2", "option3"]
    values = ["value1", "value2", "value3"]
    properties = {
        "untitledSingle": {"type": "string", "enum": options},
        "titledSingle": {"type": "string", "oneOf": titled(values)},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
        "untitledMulti": {"type": "array", "items": {"type": "string", "enum": options}},
        "titledMulti": {"type": "array", "items": {"anyOf": titled(values)}},
    }
    return await ask(context, "Choose.", properties)


server.run()
