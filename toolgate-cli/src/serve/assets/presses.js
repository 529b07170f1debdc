// A press counts only on a button that was in its place, and at rest, before the press began.

/** Longer than the gap within a double click or tap. */
const REST_MS = 700;
/** @type {WeakMap<Element, number>} The time from which each guarded form takes a press. */
const readyAt = new WeakMap();
/** @type {number | null} When the press that is under way began. */
let pressedAt = null;

const guardedForms = () => [...document.querySelectorAll("form[data-guard]")];

/**
 * Has a form take no press for a moment.
 * @param {Element} form
 */
function rest(form) {
  const until = performance.now() + REST_MS;
  const buttons = form.querySelectorAll("button");
  readyAt.set(form, until);
  for (const button of buttons) button.setAttribute("aria-disabled", "true");
  setTimeout(() => {
    if (readyAt.get(form) !== until) return;
    readyAt.set(form, performance.now());
    for (const button of buttons) button.removeAttribute("aria-disabled");
  }, REST_MS);
}

const restAll = () => guardedForms().forEach(rest);

/**
 * Changes the page, and rests each form that this has moved or brought in.
 * @param {() => void} change
 */
function changePage(change) {
  const place = (form) => Math.round(form.getBoundingClientRect().bottom);
  const before = new Map(guardedForms().map((form) => [form, place(form)]));
  change();
  for (const form of guardedForms()) {
    if (before.get(form) !== place(form)) rest(form);
  }
}

addEventListener("pointerdown", () => (pressedAt = performance.now()), true);
addEventListener("pointercancel", () => (pressedAt = null), true);
addEventListener("keydown", (event) => {
  if (!event.repeat) pressedAt = performance.now();
  else if (event.target instanceof HTMLButtonElement) event.preventDefault();
}, true);

addEventListener("click", (event) => {
  // A screen reader clicks with no press.
  const began = pressedAt ?? performance.now();
  pressedAt = null;
  const form = event.target.closest?.("button")?.closest("form[data-guard]");
  if (!form) return;
  if (event.detail > 1 || began < (readyAt.get(form) ?? Infinity)) {
    event.preventDefault();
    // However long someone goes on tapping, none of it counts.
    restAll();
  }
}, true);

addEventListener("DOMContentLoaded", restAll);
addEventListener("pageshow", restAll);
addEventListener("visibilitychange", restAll);
