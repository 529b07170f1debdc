// Keeps a page that has [data-poll] up to date. Without this script, every page still works.
"use strict";

const POLL_MS = 1500;

/**
 * Adds new items at the end and greys out those that have gone. Nothing moves, so a click never lands on a call
 * other than the one that was read, and a half-written note stays.
 * @param {Element} list
 * @param {Element} fresh
 */
function merge(list, fresh) {
  const current = new Set([...fresh.children].map((item) => item.id));
  for (const item of list.children) {
    const gone = !current.has(item.id);
    item.classList.toggle("gone", gone);
    for (const button of item.querySelectorAll("button")) button.disabled = gone;
  }
  list.append(...[...fresh.children].filter((item) => !document.getElementById(item.id)));
}

/** @returns {Promise<void>} */
async function refresh() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.title = page.title;
  // Inner parts come first, before a merge takes them out of the fresh page.
  for (const part of [...document.querySelectorAll("[data-live]")].reverse()) {
    const fresh = page.getElementById(part.id);
    if (!fresh) continue;
    if (part.getAttribute("data-live") === "merge") merge(part, fresh);
    else if (!part.isEqualNode(fresh)) part.replaceChildren(...fresh.childNodes);
  }
}

/** @returns {Promise<void>} */
async function poll() {
  while (document.querySelector("[data-poll]")) {
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? 10 * POLL_MS : POLL_MS));
    const failed = await refresh().then(() => false, () => true);
    document.getElementById("offline")?.toggleAttribute("hidden", !failed);
  }
}

// The second half of a double click would land on whichever call took the first one's place.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target instanceof HTMLButtonElement) event.preventDefault();
});

poll();
