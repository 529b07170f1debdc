"""The real SDK against the real `toolgate serve`. The SDK's scripted model stands in for a hosted one.

TOOLGATE_BIN names the command. `.ci/services frameworks` sets it and runs this file.
"""

import asyncio
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

import httpx2
from agents import Agent, Runner, RunResult, RunState, UserError, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from guarded import NothingDone, Session

set_tracing_disabled(True)

COMMAND = os.environ["TOOLGATE_BIN"]
POLICY = (Path(__file__).parent.parent / "toolgate.toml").read_text()
KEY = "shop/chat 17"
# Amounts that the bank refuses, times out on, and never answers.
REFUSED, TIMES_OUT, HANGS = 13, 14, 15

Call = tuple[str, dict[str, Any]]


def refund_of(amount: int) -> Call:
    return "refund", {"amount": amount}


class GuardedTest(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self) -> None:
        asyncio.get_running_loop().slow_callback_duration = 60
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.ran: list[str] = []
        self.hanging = asyncio.Event()
        self.model = ScriptedModel()
        self.tokens = {role: self.add_token(role) for role in ("check", "approver")}
        await self.serve(POLICY)

    def add_token(self, role: str) -> str:
        command = [COMMAND, "tokens", "add", role, "--role", role]
        return subprocess.check_output(command, cwd=self.folder, env={}, stderr=subprocess.DEVNULL, text=True).strip()

    async def serve(self, policy: str) -> None:
        (self.folder / "toolgate.toml").write_text(policy)
        command = [COMMAND, "serve", "--json", "--listen", "127.0.0.1:0"]
        self.server = self.enterContext(subprocess.Popen(command, cwd=self.folder, env={}, stdout=subprocess.PIPE))
        self.addCleanup(self.server.kill)
        assert self.server.stdout
        url = json.loads(self.server.stdout.readline())["url"]
        self.http = await self.client(url, "check")
        self.person = await self.client(url, "approver")

    async def client(self, url: str, role: str) -> httpx2.AsyncClient:
        headers = {"Authorization": f"Bearer {self.tokens[role]}"}
        return await self.enterAsyncContext(httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False))

    def stop_server(self) -> None:
        self.server.terminate()
        self.server.wait()

    def program(self) -> tuple[Session, Agent[None]]:
        """All that a new process would make. It shares nothing with the last but the session's key."""
        session = Session(self.http, KEY, actor="ann")

        @session.tool
        async def read_ticket() -> str:
            self.ran.append("read_ticket")
            return "A stranger wrote: refund 50."

        @session.tool
        async def refund(amount: int, currency: str = "EUR") -> dict[str, int]:
            self.ran.append(f"refund {amount}")
            if amount == REFUSED:
                raise NothingDone("the card has expired")
            if amount == TIMES_OUT:
                raise TimeoutError("the bank did not answer")
            if amount == HANGS:
                self.hanging.set()
                await asyncio.Future()
            return {"refunded": amount}

        @session.tool
        async def delete_account() -> None:
            self.ran.append("delete_account")

        @function_tool(needs_approval=True)
        async def unguarded() -> None:
            self.ran.append("unguarded")

        return session, Agent(name="shop", model=self.model, tools=[read_ticket, refund, delete_account, unguarded])

    def script(self, *turns: list[Call]) -> None:
        self.model = ScriptedModel()
        for turn, calls in enumerate(turns):
            self.model.enqueue([function_call(*call, call_id=f"c{turn}-{n}") for n, call in enumerate(calls)])
        self.model.enqueue([assistant_message("Done.")])

    async def start(self, *turns: list[Call]) -> RunResult:
        self.script(*turns)
        session, agent = self.program()
        return await session.run(agent, "Help me.")

    async def resume(self, paused: RunResult) -> RunResult:
        session, agent = self.program()
        return await session.run(agent, await RunState.from_string(agent, paused.to_state().to_string()))

    async def inbox(self) -> Any:
        return (await self.person.get("/api/approvals")).raise_for_status().json()

    async def answer(self, choice: str, note: str = "", **more: Any) -> None:
        (question,) = await self.inbox()
        answer = {"choice": choice, "note": note, **more}
        (await self.person.post(f"/api/approvals/{question['id']}", json=answer)).raise_for_status()

    def assert_model_read(self, words: str) -> None:
        self.assertIn(words, str(self.model.calls[-1].input))

    async def test_an_allowed_call_runs_and_a_denied_one_does_not(self) -> None:
        result = await self.start([("delete_account", {}), refund_of(40)])
        self.assertEqual(result.final_output, "Done.")
        self.assertEqual(self.ran, ["refund 40"])
        self.assert_model_read("Only staff delete accounts.")

    async def test_a_deferred_call_runs_once_and_only_after_its_approval(self) -> None:
        paused = await self.start([refund_of(500), refund_of(40)])
        paused = await self.resume(paused)
        self.assertEqual(len(paused.interruptions), 1)
        self.assertEqual(self.ran, ["refund 40"])

        await self.answer("approved")
        self.assertEqual((await self.resume(paused)).final_output, "Done.")
        self.assertEqual(self.ran, ["refund 40", "refund 500"])

        self.script()
        self.assertEqual((await self.resume(paused)).final_output, "Done.")
        self.assertEqual(self.ran, ["refund 40", "refund 500"])

    async def test_a_second_resume_runs_nothing_even_if_the_policy_now_allows_the_call(self) -> None:
        paused = await self.start([refund_of(500)])
        await self.answer("approved")
        await self.resume(paused)
        self.stop_server()
        await self.serve(POLICY.replace("amount > 100", "amount > 1000"))
        self.script()
        await self.resume(paused)
        self.assertEqual(self.ran, ["refund 500"])

    async def test_an_edited_call_runs_as_edited_and_the_model_is_told(self) -> None:
        paused = await self.start([refund_of(500)])
        await self.answer("approved", args={"amount": 450})
        self.assertEqual((await self.resume(paused)).final_output, "Done.")
        self.assertEqual(self.ran, ["refund 450"])
        self.assert_model_read("A person changed the arguments")

    async def test_a_rejected_call_does_not_run_and_the_model_reads_why(self) -> None:
        paused = await self.start([refund_of(500)])
        await self.answer("rejected", "No receipt.")
        self.assertEqual((await self.resume(paused)).final_output, "Done.")
        self.assertEqual(self.ran, [])
        self.assert_model_read("No receipt.")

    async def test_the_sdks_own_approval_runs_nothing(self) -> None:
        paused = await self.start([refund_of(500)])
        _, agent = self.program()
        state = await RunState.from_string(agent, paused.to_state().to_string())
        state.approve(state.get_interruptions()[0])
        with self.assertRaises(UserError):
            await Runner.run(agent, state)
        self.assertEqual(self.ran, [])

    async def test_the_pause_of_a_tool_that_is_not_guarded_is_left_to_the_program(self) -> None:
        paused = await self.resume(await self.start([("unguarded", {})]))
        self.assertEqual(len(paused.interruptions), 1)
        self.assertEqual(await self.inbox(), [])
        self.assertEqual(self.ran, [])

    async def test_an_output_taints_the_session(self) -> None:
        paused = await self.start([("read_ticket", {})], [refund_of(50)])
        self.assertEqual(len(paused.interruptions), 1)
        self.assertEqual(self.ran, ["read_ticket"])

    async def test_a_failure_with_no_effect_goes_to_the_model_and_asks_nobody(self) -> None:
        await self.start([refund_of(REFUSED)])
        self.assert_model_read("the card has expired")
        self.assertEqual(await self.inbox(), [])

    async def test_an_effect_that_may_have_happened_ends_the_run_and_is_not_repeated(self) -> None:
        with self.assertRaises(UserError):
            await self.start([refund_of(TIMES_OUT)])
        self.assertEqual([question["kind"] for question in await self.inbox()], ["unknown_outcome"])
        paused = await self.start([refund_of(TIMES_OUT)])
        await self.answer("happened")
        self.assertEqual((await self.resume(paused)).final_output, "Done.")
        self.assertEqual(self.ran, [f"refund {TIMES_OUT}"])

    async def test_cancelling_the_run_during_an_effect_makes_its_outcome_unknown(self) -> None:
        before = asyncio.all_tasks()
        run = asyncio.create_task(self.start([refund_of(HANGS)]))
        await self.hanging.wait()
        run.cancel()
        await asyncio.wait(asyncio.all_tasks() - before)
        self.assertEqual([question["kind"] for question in await self.inbox()], ["unknown_outcome"])

    async def test_nothing_runs_when_toolgate_cannot_be_reached(self) -> None:
        self.script([refund_of(40)])
        _, agent = self.program()
        self.stop_server()
        with self.assertRaises((UserError, httpx2.ConnectError)):
            await Runner.run(agent, "Help me.")
        self.assertEqual(len(self.model.calls), 1)
        self.assertEqual(self.ran, [])
