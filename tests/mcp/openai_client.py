"""Makes one call with the OpenAI Agents SDK's client and its default time-out, and prints what the model is told.

Its argument is JSON: `command`, and `call` as a name and arguments.
"""

import asyncio
import json
import sys
from typing import Any

from agents import set_tracing_disabled
from agents.mcp import MCPServerStdio


async def main(order: dict[str, Any]) -> None:
    program, *args = order["command"]
    async with MCPServerStdio(params={"command": program, "args": args}) as server:
        result = await server.call_tool(*order["call"])
    print(json.dumps(result.content[0].text))


set_tracing_disabled(True)
asyncio.run(main(json.loads(sys.argv[1])))
