// A comment goes with its slide's next verdict. Until then it is kept, whichever slides are opened.

import { byId, isSame, nameOf, toast } from "./page.js";

const field = byId("comment"), kept = new Map();
const joined = (...texts) => texts.filter(Boolean).join(" ");
let owner = null; // None between two slides, when what is typed belongs to the next.

export const hasComment = (ref) => kept.has(nameOf(ref));

export function take() {
  const text = field.value.trim();
  field.value = "";
  return text;
}

export function giveBack(ref, text) {
  if (isSame(ref, owner)) field.value = joined(text, field.value);
  else if (text) kept.set(nameOf(ref), joined(text, kept.get(nameOf(ref))));
}

export function leave({ unless, quietly = false }) {
  const ref = owner;
  if (!ref || isSame(ref, unless)) return;
  owner = null;
  giveBack(ref, take());
  if (hasComment(ref) && !quietly) toast(`Your comment on ${nameOf(ref)} is kept, and is saved once you give it a verdict.`);
}

export function arriveAt(ref) {
  owner = ref;
  if (hasComment(ref)) giveBack(ref, kept.get(nameOf(ref)));
  kept.delete(nameOf(ref));
}

addEventListener("beforeunload", (event) => (kept.size || field.value.trim()) && event.preventDefault());
