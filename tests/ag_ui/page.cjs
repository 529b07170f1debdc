// Uses the chat page of examples/support_server in Chromium.
const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { chromium } = require("playwright-core");

const url = process.argv[2];
const manager = { Authorization: "Bearer morgan-token", "Content-Type": "application/json" };

/** @param {import("playwright-core").Page} page @param {string} text */
async function say(page, text) {
  await page.getByLabel("Your message").fill(text);
  await page.getByRole("button", { name: "Send" }).click();
}

async function main() {
  const browser = await chromium.launch({
    executablePath: execFileSync("which", ["chromium"]).toString().trim(),
    args: ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  });
  const context = await browser.newContext();
  const [page, secondTab] = [await context.newPage(), await context.newPage()];
  await page.goto(url);

  await say(page, "<b>Hello</b>");
  await page.getByText("I can show").waitFor();
  assert.doesNotMatch(await page.locator(".assistant").innerText(), /nothing is lost/);
  await Promise.all([page.reload(), secondTab.goto(url)]);
  for (const tab of [page, secondTab]) {
    await tab.getByText("nothing is lost.").waitFor();
    const lines = await tab.locator("#log p").allInnerTexts();
    assert.equal(lines.length, 2);
    assert.equal(lines[0], "<b>Hello</b>");
    assert.equal(lines[1].match(/I can show you/g).length, 1);
  }

  await say(page, "Refund 250 on A-1");
  await page.getByText("refund: waiting for a manager").waitFor();
  await say(page, "Show A-1");
  await page.getByText('"refunded":0').waitFor();

  const [call] = await (await fetch(`${url}/approvals`, { headers: manager })).json();
  await fetch(`${url}/approvals/${call.id}`, { method: "POST", headers: manager, body: '{"approve": true}' });
  await page.getByText('"refunded":250').waitFor();
  await page.getByText("refund: done").waitFor();
  assert.equal(await page.locator("#problem").innerText(), "");
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });
  await browser.close();
}

main();
