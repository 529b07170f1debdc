// Keeps a page that has [data-poll] up to date. Without this script, every page still works.

const POLL_MS = 1500;
/** A server that takes longer than this is taken to be hung. */
const POLL_TIMEOUT_MS = 8000;

/**
 * Adds new items at the end, and leaves the others where they are.
 * @param {Element} list
 * @param {Element} fresh
 */
function merge(list, fresh) {
  const current = new Set([...fresh.children].map((item) => item.id));
  for (const row of list.querySelectorAll(":scope > tr")) row.classList.toggle("done", !current.has(row.id));
  list.append(...[...fresh.children].filter((item) => !document.getElementById(item.id)));
}

/**
 * Shows what became of each card that no longer waits.
 * @param {Document} page
 */
async function settleCards(page) {
  const isOpen = (card) => card?.matches(":not(.done, [aria-busy])");
  const cards = [...document.querySelectorAll(".question")];
  for (const card of cards.filter((card) => isOpen(card) && !isOpen(page.getElementById(card.id)))) {
    const own = card.dataset.href ? await fetchPage(card.dataset.href, POLL_TIMEOUT_MS) : null;
    const stillWaits = own && (own.status >= 500 || own.status === 401 || isOpen(own.page.getElementById(card.id)));
    if (isOpen(card) && !stillWaits) changePage(() => settle(card, own?.page, false));
  }
}

/** @returns {Promise<string>} Why the page is out of date, or nothing. */
async function refresh() {
  // A timeline that follows its run asks only for the events that it lacks.
  const timeline = document.querySelector("[data-follow]");
  const url = timeline ? `?from=${timeline.dataset.next}` : location.href;
  const { status, page } = await fetchPage(url, POLL_TIMEOUT_MS);
  if (status === 401) return "You are signed out. Reload the page to sign in.";
  if (status !== 200) return page.getElementById("problem")?.textContent ?? "The server does not answer.";

  await settleCards(page);
  document.title = page.title;
  changePage(() => {
    if (timeline) Object.assign(timeline.dataset, page.getElementById(timeline.id).dataset);
    // Inner parts come first, before a merge takes them out of the fresh page.
    for (const part of [...document.querySelectorAll("[data-live]")].reverse()) {
      const fresh = page.getElementById(part.id);
      if (!fresh) continue;
      if (part.dataset.live === "merge") merge(part, fresh);
      else if (!part.isEqualNode(fresh)) part.replaceChildren(...fresh.childNodes);
    }
    restoreNotes();
  });
  return "";
}

function isLive() {
  const timeline = document.querySelector("[data-follow]")?.dataset;
  return document.querySelector("[data-poll]") || timeline?.next !== timeline?.events;
}

/** @returns {Promise<void>} */
async function poll() {
  const notice = document.getElementById("offline");
  let updatedAt = new Date();
  while (isLive()) {
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? 10 * POLL_MS : POLL_MS));
    const cause = await refresh().catch(() => "The server does not answer.");
    if (!cause) updatedAt = new Date();
    const words = cause && `This page is as of ${updatedAt.toISOString().slice(11, 19)} UTC. ${cause}`;
    if (notice.textContent !== words) notice.textContent = words;
    notice.hidden = !cause;
  }
}

addEventListener("DOMContentLoaded", poll);
