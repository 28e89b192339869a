// Every action by its key, and the list of them that ? shows.

import { byId, complain, element } from "./page.js";

const KEYS = [
  ["J K", "The next or the previous slide", { j: "next", k: "previous" }],
  ["/", "Search all slides. Enter opens the first", { "/": "search" }],
  ["← ↑ → ↓", "Pan", { ArrowLeft: "left", ArrowUp: "up", ArrowRight: "right", ArrowDown: "down" }],
  ["+ - F", "Zoom in, zoom out, or fit the slide", { "+": "in", "=": "in", "-": "out", f: "fit" }],
  ["H Shift+H", "The next hottest region, or the one before", { h: "cooler", "Shift+h": "hotter" }],
  ["O M D", "The heatmap, the mask or the annotations", { o: "heat", m: "mask", d: "annotations" }],
  ["V", "The heatmap of the next class", { v: "nextClass" }],
  ["[ ]", "The heatmap's opacity", { "[": "fainter", "]": "stronger" }],
  ["R L", "The first scan beside a rescan; whether they move together", { r: "first", l: "linked" }],
  ["T", "Type a comment, which goes with your next verdict", { t: "comment" }],
  ["A", "Agree", { a: "agree" }],
  ["0 … 9", "Correct to the class that shows that key", Object.fromEntries([..."0123456789"].map((digit) => [digit, "choose"]))],
  ["C", "Correct a number or a follow-up", { c: "type" }],
  ["U", "Mark the slide unfit", { u: "unfit" }],
  ["Z", "Undo your last review", { z: "undo" }],
  ["E", "Earlier reviews, to find and undo", { e: "reviews" }],
  ["?", "This list", { "?": "help" }],
];
const ACTIONS = Object.assign({}, ...KEYS.map((row) => row[2]));
const NEVER_REPEATED = new Set(["agree", "choose", "unfit", "undo"]);
const BEGINS_TEXT = new Set(["comment", "type", "search"]), ENDS_TEXT = new Set(["Enter", "Escape", "Tab"]);
const TEXT_FIELD = "input:not([type=checkbox], [type=range])";
// Only the reviewer ends a text, by a key or a click. Its field may go at any time, or may never have been there.
let isTyping = false;

export function listen(perform) {
  for (const [keys, meaning] of KEYS) {
    const caps = keys.split(" ").map((key) => (key === "…" ? key : element("kbd", {}, key)));
    byId("help").querySelector("dl").append(element("dt", {}, ...caps), element("dd", {}, meaning));
  }
  // By the second click of two, another slide's button, or another review's, may lie under the pointer.
  document.addEventListener("click", (event) => {
    if (event.detail < 2 || !event.target.closest(":is(#review, #toast, #list div) button")) return;
    event.preventDefault();
    event.stopPropagation();
    document.activeElement.blur();
  }, true);
  document.addEventListener("click", ({ target }) => {
    const action = target.closest("[data-do]")?.dataset.do;
    if (action) perform(action);
  });
  document.addEventListener("pointerdown", ({ target }) => (isTyping = target.matches(TEXT_FIELD)), true);
  document.addEventListener("focusin", ({ target }) => (isTyping ||= target.matches(TEXT_FIELD)));
  // A drop-down that was clicked gives the keys back. One that is being typed in keeps them.
  document.addEventListener("change", ({ target }) => target.matches("select") && !target.form && !isTyping && target.blur());
  document.addEventListener("keydown", (event) => {
    const { key, target } = event, letter = key.length === 1 ? key.toLowerCase() : key;
    if (target.matches("select") && key === "Enter") { // It opens the choices, and never sends their form.
      event.preventDefault();
      isTyping = false;
      return target.showPicker?.();
    }
    if (target.matches(`select, ${TEXT_FIELD}`)) {
      isTyping = event.isComposing || !ENDS_TEXT.has(key);
      if (!isTyping && key === "Enter" && target.type === "search" && target.value.trim()) perform("found");
      if (!isTyping && (key === "Escape" || (key === "Enter" && !target.form))) target.blur();
      return;
    }
    const isTheBrowsers = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    if (isTheBrowsers || byId("help").open || (target.type === "range" && key.startsWith("Arrow"))) return;
    if (isTyping) {
      if (key.length === 1 || key === "Enter") event.preventDefault();
      isTyping = !ENDS_TEXT.has(key);
      if (isTyping) complain(new Error("There is no field to type in now. Press Esc to use the keys again."));
      return;
    }
    const action = (event.shiftKey && ACTIONS[`Shift+${letter}`]) || ACTIONS[letter];
    if (!action) return;
    event.preventDefault();
    isTyping = BEGINS_TEXT.has(action);
    if (!(event.repeat && NEVER_REPEATED.has(action))) perform(action, key);
  });
}
