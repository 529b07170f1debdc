"""Puts the tool calls of an OpenAI Agents SDK agent to `toolgate serve`. A failed request ends the run."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import httpx2
from agents import Agent, FunctionTool, RunContextWrapper, Runner, RunResult, RunState, function_tool
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

EDITED = "A person changed the arguments of this call. The result is for these, and not for yours."


class NothingDone(Exception):
    """A tool raises this if it failed with no effect. Any other exception makes the outcome unknown."""


class Session:
    def __init__(self, http: httpx2.AsyncClient, key: str, actor: str) -> None:
        self.http = http
        self.actor = actor
        self.path = f"/api/sessions/{quote(key, safe='')}"
        self.tool_names: set[str] = set()
        self.decisions: dict[str, dict[str, Any]] = {}  # By the model's call id. Each is used once.

    def tool(self, function: Callable[..., Any]) -> FunctionTool:
        """Use this in place of `function_tool`, which would pass an exception off as output."""
        inner = function_tool(function, failure_error_function=None)
        self.tool_names.add(inner.name)

        async def must_wait(_: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> bool:
            self.decisions[call_id] = await self._ask(call_id, inner.name, args)
            return bool(self.decisions[call_id]["verdict"] == "DEFER")

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            # Only toolgate's ALLOW runs a tool. The SDK's own `state.approve` is not enough.
            decision = self.decisions.pop(context.tool_call_id)
            if decision["verdict"] != "ALLOW":
                return decision["reason"]
            result = f"calls/{decision['call']}/result"
            edited = decision.get("args")
            try:
                output = await inner.on_invoke_tool(context, arguments if edited is None else json.dumps(edited))
            except NothingDone as error:
                await self._post(result, error=str(error))
                return f"Error: {error}"
            except BaseException as error:  # Cancellation too.
                await self._post(result, unknown=repr(error))
                raise
            await self._post(result, output=to_jsonable_python(output, fallback=str))
            if edited is None:
                return output
            return json.dumps({"edit": {"note": EDITED, "arguments": edited}, "result": output}, default=str)

        return FunctionTool(inner.name, inner.description, inner.params_json_schema, invoke, needs_approval=must_wait)

    async def run(self, agent: Agent[Any], start: str | RunState[Any]) -> RunResult:
        """Starts from the user's text, or resumes a paused state. A call that nobody has answered pauses again."""
        try:
            if isinstance(start, str):
                await self._post("input", text=start, actor=self.actor)
            else:
                await self._take_answers(start)
            return await Runner.run(agent, start)
        finally:
            unused, self.decisions = self.decisions, {}
            for decision in unused.values():
                if decision["verdict"] == "ALLOW":
                    await self._post(f"calls/{decision['call']}/result", error="the run ended before it started")

    async def _take_answers(self, state: RunState[Any]) -> None:
        for item in [item for item in state.get_interruptions() if item.name in self.tool_names]:
            decision = await self._ask(str(item.call_id), str(item.name), json.loads(item.arguments or "{}"))
            self.decisions[str(item.call_id)] = decision
            if decision["verdict"] != "DEFER":
                state.approve(item)

    async def _ask(self, call_id: str, tool: str, args: dict[str, Any]) -> dict[str, Any]:
        """The decision on a call. It has `args` if an approver has edited the call, and those are what must run."""
        decision: dict[str, Any] = await self._post("calls", id=call_id, tool=tool, args=args)
        if (edited := decision.get("args")) is not None:
            decision = await self._post("calls", id=call_id, tool=tool, args=edited)
            decision["args"] = edited
        return decision

    async def _post(self, route: str, **body: Any) -> Any:
        response = await self.http.post(f"{self.path}/{route}", json=body, timeout=35)
        return response.raise_for_status().json()
