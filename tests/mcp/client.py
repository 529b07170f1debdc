"""Lists a server's tools and makes some calls with the official client, and prints what came back.

Its argument is JSON: `calls` as pairs of name and arguments, and either `command` or `url` and `token`. With `mode`, it
speaks that version. With `user`, it has a user, who says yes to every question.
"""

import asyncio
import json
import sys
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult


async def agree(context: Any, question: Any) -> ElicitResult:
    return ElicitResult(action="accept", content={"sure": True})


def connect(order: dict[str, Any]) -> Client:
    options = {"mode": order.get("mode", "auto"), "elicitation_callback": agree if "user" in order else None}
    if "command" in order:
        return Client(StdioServerParameters(command=order["command"][0], args=order["command"][1:]), **options)
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {order['token']}"}, trust_env=False, timeout=60)
    return Client(streamable_http_client(order["url"], http_client=http), **options)


async def main(order: dict[str, Any]) -> None:
    async with connect(order) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        results = [await client.call_tool(name, arguments) for name, arguments in order["calls"]]
        version = client.protocol_version
    dumped = [result.model_dump(mode="json", by_alias=True) for result in results]
    print(json.dumps({"version": version, "tools": tools, "results": dumped}))


asyncio.run(main(json.loads(sys.argv[1])))
