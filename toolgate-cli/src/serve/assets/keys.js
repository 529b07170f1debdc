// The inbox's keyboard shortcuts. None of them answers: `a` and `r` only go to a button, which Enter then presses.

/**
 * Goes to the next or the previous call.
 * @param {Element | null} from
 * @param {number} step
 */
function goToCall(from, step) {
  const calls = [...document.querySelectorAll("#questions > *")];
  const next = from ? calls[calls.indexOf(from) + step] : calls[0];
  next?.focus({ preventScroll: true });
  next?.scrollIntoView({ block: next.matches("tr") ? "nearest" : "start" });
}

/** @type {Record<string, (call: Element | null) => void>} */
const SHORTCUTS = {
  j: (call) => goToCall(call, 1),
  k: (call) => goToCall(call, -1),
  o: (call) => call?.querySelector("a.address")?.click(),
  n: (call) => call?.querySelector("[name=note]")?.focus(),
  a: (call) => call?.querySelector("[value=approved]")?.focus(),
  r: (call) => call?.querySelector("[value=rejected]")?.focus(),
  "/": () => document.querySelector("[name=q]")?.focus(),
  "?": () => document.getElementById("shortcuts")?.togglePopover(),
};

addEventListener("keydown", (event) => {
  if (!document.getElementById("questions") || event.ctrlKey || event.metaKey || event.altKey) return;
  const call = event.target.closest("#questions > *");
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "Escape") (call ?? document.querySelector("#questions > *"))?.focus({ preventScroll: true });
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    event.preventDefault();
    SHORTCUTS[event.key](call);
  }
});
