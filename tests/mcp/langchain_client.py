"""Makes some calls with LangChain's default client, which connects anew for each, and prints what the model is told.

Its argument is JSON: `command`, and `calls` as pairs of name and arguments.
"""

import asyncio
import json
import sys
from typing import Any

from langchain_core.tools import ToolException
from langchain_mcp_adapters.client import MultiServerMCPClient


async def main(order: dict[str, Any]) -> None:
    program, *args = order["command"]
    client = MultiServerMCPClient({"bank": {"transport": "stdio", "command": program, "args": args}})
    tools = {tool.name: tool for tool in await client.get_tools()}
    told: list[str] = []
    for name, arguments in order["calls"]:
        try:
            told.append(str(await tools[name].ainvoke(arguments)))
        except ToolException as error:
            told.append(str(error))
    print(json.dumps(told))


asyncio.run(main(json.loads(sys.argv[1])))
