// The slides and scans most like the one that is shown. Its look-alikes come first, and say what they are.

import { byId, element, get, nameOf } from "./page.js";

export async function showSimilar({ ref }, open, signal) {
  byId("similar").hidden = true;
  const { items } = await get("similar", ref, signal);
  byId("similar").hidden = !items.length;
  byId("similar-list").replaceChildren(...items.map((item) => similarItem(item, open)));
}

function similarItem({ ref, similarity, look_alike }, open) {
  const words = element("span", {}, nameOf(ref), look_alike && element("b", {}, "Looks like this slide, under another patient"));
  const button = element("button", { onclick: () => open({ ref }) }, words, element("small", {}, similarity.toFixed(2)));
  return element("li", { className: look_alike ? "look-alike" : "" }, button);
}
