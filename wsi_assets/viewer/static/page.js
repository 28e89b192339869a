// Small things that every part of the page uses.

export const byId = (id) => document.getElementById(id);

// Children that are strings become text, so an id or a comment is never read as markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const given = (values) => Object.entries(values).filter(([, value]) => value !== null && value !== undefined);
export const query = (values) => new URLSearchParams(given(values));
export const nameOf = (ref) => `${ref.cohort ?? ref.inbox}/${ref.slide}`;
export const isSame = (one, other) => ["cohort", "inbox", "slide"].every((key) => one?.[key] === other?.[key]);

async function answer(address, options) {
  const response = await fetch(address, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The viewer does not answer. Is it still running?", { cause: error });
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export const get = (path, values = {}, signal = null) => answer(`api/${path}?${query(values)}`, { signal });
export const post = (path, body) =>
  answer(`api/${path}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

function flash(box, text, seconds) {
  box.firstElementChild.textContent = text;
  box.hidden = false;
  clearTimeout(box.timer);
  box.timer = setTimeout(() => (box.hidden = true), 1000 * seconds);
}

// This tells what became of a verdict. Any other fault has a box of its own, so that it is never taken for that.
export function toast(text, { canUndo = false, isFault = false } = {}) {
  byId("toast").lastElementChild.hidden = !canUndo;
  byId("toast").classList.toggle("fault", isFault);
  flash(byId("toast"), text, isFault ? 15 : 6);
}

export function complain(error) {
  if (error.name !== "AbortError") flash(byId("trouble"), error.message, 10);
}
