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
    throw error.name === "AbortError" ? error : new Error("The viewer does not answer. Is it still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export const get = (path, values = {}, signal = null) => answer(`api/${path}?${query(values)}`, { signal });
export const post = (path, body) =>
  answer(`api/${path}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

let toastTimer;

export function toast(text, { canUndo = false, isFault = false } = {}) {
  const box = byId("toast");
  box.firstElementChild.textContent = text;
  box.lastElementChild.hidden = !canUndo;
  box.classList.toggle("fault", isFault);
  box.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (box.hidden = true), isFault ? 15_000 : 6000);
}

export function complain(error) {
  if (error.name !== "AbortError") toast(error.message, { isFault: true });
}
