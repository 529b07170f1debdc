// Sends an answer without leaving the page, so that no other card moves and no note is lost.

/** A little more than the server gives a request. */
const ANSWER_TIMEOUT_MS = 35000;

/**
 * @param {string} url
 * @param {number} timeout
 * @param {RequestInit} options
 * @returns {Promise<{status: number, page: Document}>}
 */
async function fetchPage(url, timeout, options = {}) {
  const signal = AbortSignal.timeout(timeout);
  const response = await fetch(url, { ...options, signal, headers: { accept: "text/html" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { status: response.status, page };
}

/**
 * Notes outlast paging and reloads, for as long as the tab is open. A browser may refuse to keep them.
 * @param {(storage: Storage) => void} use
 */
function withNotes(use) {
  try {
    use(sessionStorage);
  } catch (error) {
    console.warn("notes are not kept across pages", error);
  }
}

function restoreNotes() {
  for (const note of document.querySelectorAll(".question [name=note]")) {
    withNotes((notes) => (note.value ||= notes.getItem(note.closest(".question").id) ?? ""));
  }
}

/**
 * Says something in a card's footer, in place of what was last said there.
 * @param {Element} card
 * @param {string} words
 */
function tell(card, words) {
  const notice = document.createElement("p");
  notice.className = "notice bad told lines";
  notice.setAttribute("role", "alert");
  notice.textContent = words;
  card.querySelector(".told")?.remove();
  card.querySelector("footer").append(notice);
}

/**
 * Shows what has become of a card. It keeps its height, so that the next one stays where it is.
 * @param {HTMLElement} card
 * @param {Document | null} page The card's own page.
 * @param {boolean} isOwnAnswer
 */
function settle(card, page, isOwnAnswer) {
  const note = card.querySelector("[name=note]")?.value.trim();
  const fresh = page?.getElementById(card.id);
  const receipt = page?.querySelector(".receipt, #problem");
  card.style.minHeight = `${card.getBoundingClientRect().height}px`;
  if (fresh) {
    card.className = fresh.className;
    for (const part of ["header", "footer"]) card.querySelector(part).replaceWith(fresh.querySelector(part));
  } else {
    card.classList.add("done");
    card.querySelector("header .badge").remove();
    card.querySelector("footer").replaceChildren(receipt ?? "It no longer waits.");
  }
  if (note && !isOwnAnswer) tell(card, `Your note was not recorded: ${note}`);
  withNotes((notes) => notes.removeItem(card.id));
}

/**
 * @param {HTMLElement} card
 * @param {HTMLFormElement} form
 * @param {HTMLElement} button
 */
async function sendAnswer(card, form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  // A long argument that nobody edited need not go back.
  for (const field of form.querySelectorAll(".edits textarea")) {
    if (field.value === field.defaultValue) body.delete(field.name);
  }
  restAll();
  card.setAttribute("aria-busy", "true");
  const got = await fetchPage(form.action, ANSWER_TIMEOUT_MS, { method: "POST", body }).catch(() => null);
  card.removeAttribute("aria-busy");

  changePage(() => {
    const problem = got?.page.getElementById("problem")?.textContent;
    if (got?.status === 200) {
      settle(card, got.page, true);
      card.querySelector(".receipt")?.focus({ preventScroll: true });
    } else if (got?.status === 401) {
      tell(card, "Your answer was not recorded, since you are signed out. Reload the page to sign in. Your note is kept.");
    } else if (problem && got.status < 500 && got.status !== 408) {
      tell(card, `Your answer was not recorded: ${problem}`);
    } else {
      tell(card, "The server did not confirm your answer. Your note is kept. If this card still waits once the page updates, answer again.");
    }
  });
}

addEventListener("submit", (event) => {
  const card = event.target.closest(".question");
  if (event.target.matches(".who")) withNotes((notes) => notes.clear());
  if (!card) return;
  event.preventDefault();
  if (!card.hasAttribute("aria-busy")) sendAnswer(card, event.target, event.submitter);
});

addEventListener("input", ({ target }) => {
  if (target.name === "note") withNotes((notes) => notes.setItem(target.closest(".question").id, target.value));
});

addEventListener("DOMContentLoaded", restoreNotes);
