// Open slides, take verdicts, and join the page's parts.

import { readAddress, writeAddress } from "./address.js";
import { listen } from "./keys.js";
import { Layers } from "./layers.js";
import { List } from "./list.js";
import { byId, complain, element, get, isSame, nameOf, post, toast } from "./page.js";
import { Pane } from "./pane.js";
import { choicesOf, showPrediction, showReview } from "./panel.js";
import { FirstScan } from "./rescan.js";
import { showSimilar } from "./similar.js";

const POWERS = [2, 5, 10, 20, 40], PAN_SHARE = 0.25, REFRESH_MS = 15_000;
const pane = new Pane(byId("pane"));
const layers = new Layers(pane, remember), firstScan = new FirstScan(pane, remember);
const list = new List((item) => open(item).catch(complain));
const reviewed = [];
let slide = null; // None while one is loading, so that no verdict falls on a slide that has not been shown.
let loading = new AbortController(), isSaving = false;

function remember() {
  if (slide) writeAddress(slide, layers.className, pane.slide && pane.view);
}

async function open({ ref, experiment, className, view, reason }, { isFromAddress = false, keepsComment = false } = {}) {
  const before = slide;
  if (!keepsComment && !isSame(ref, before?.ref)) byId("comment").value = "";
  slide = null;
  loading.abort();
  loading = new AbortController();
  document.body.classList.remove("listing");
  document.body.ariaBusy = true;
  list.mark({ ref, reason, experiment });
  let opened;
  try {
    opened = await get("slide", { ...ref, experiment: experiment ?? before?.prediction?.experiment }, loading.signal);
  } catch (error) {
    if (error.name !== "AbortError") showNothing(error.message);
    return;
  }
  if (reason) byId("mask").checked = reason === "mask" || (byId("mask").checked && list.lastReason !== "mask");
  list.lastReason = reason;
  document.querySelector("aside").hidden = false;
  byId("tools").hidden = Boolean(opened.image.fault);
  byId("powers").hidden = !opened.image.mpp;
  showPrediction(opened);
  showReview(opened, verdicts);
  firstScan.makeRoom(opened);
  pane.show(opened, view);
  layers.show(opened, className);
  list.mark({ ref: opened.ref, reason, experiment });
  list.reveal();
  writeAddress((slide = opened), layers.className, pane.slide && pane.view, { isNew: !isFromAddress });
  document.body.ariaBusy = false;
  showSimilar(opened, (item) => open(item).catch(complain), loading.signal).catch(complain);
  await firstScan.show(opened);
}

function showNothing(message) {
  document.querySelector("aside").hidden = byId("tools").hidden = true;
  byId("title").textContent = byId("holder").textContent = byId("patient").textContent = "";
  document.body.ariaBusy = false;
  firstScan.makeRoom(null);
  pane.clear(message);
}

async function record(verdict, values) {
  if (!slide || isSaving) return;
  const seen = slide, { ref, version } = seen, { experiment, model_version, predicted } = seen.prediction ?? {};
  isSaving = true;
  document.activeElement.blur(); // Now, since the reviewer may be typing again by the time that it is saved.
  try {
    const typed = { comment: byId("comment").value, who: byId("who").value };
    const { review } = await post("reviews", { ...ref, version, experiment, model_version, predicted, verdict, values, ...typed });
    reviewed.push({ review, item: { ...list.current, ref, experiment } });
    if (slide === seen && typed.comment) byId("comment").value = byId("comment").value.replace(typed.comment, "");
    const known = new Set([review, ...seen.reviews.map(({ id }) => id)]), { reviews } = await renew(seen);
    const other = reviews.find(({ id }) => !known.has(id)), said = reviews.find(({ id }) => id === review)?.said;
    const meanwhile = other ? ` ${other.who} reviewed it meanwhile, and both reviews are kept.` : "";
    toast(`${nameOf(ref)}: ${said}${meanwhile}`, { canUndo: true });
    const next = slide === seen && !other && list.isQueue && list.at >= 0 && list.nextWaiting();
    if (next) await open(next, { keepsComment: true });
  } finally {
    isSaving = false;
  }
}

// Show its reviews as they are now, and leave the view as it is.
async function renew(seen) {
  const [{ label, reviews }] = await Promise.all([get("slide", { ...seen.ref, experiment: seen.prediction?.experiment }), list.refresh()]);
  Object.assign(seen, { label, reviews });
  if (slide === seen) showReview(seen, verdicts);
  return seen;
}

async function undo(review, item) {
  await post("undo", { review, who: byId("who").value });
  const at = reviewed.findIndex((one) => one.review === review);
  if (at >= 0) reviewed.splice(at, 1);
  toast("The review is undone.");
  if (item && !isSame(item.ref, slide?.ref)) await open(item);
  if (slide) await renew(slide);
}

const verdicts = {
  undo: (review) => undo(review).catch(complain),
  correct(typed) {
    const values = Object.fromEntries((slide?.label.fields ?? []).map(({ column }, at) => [column, typed[at].trim()]));
    const isAgreed = Object.entries(values).every(([column, value]) => slide.label.agreed[column] === value);
    return record(isAgreed ? "agree" : "correct", values).catch(complain);
  },
};

function pan(across, down) {
  const { x, y } = pane.map.getSize().multiplyBy(PAN_SHARE);
  pane.map.panBy([across * x, down * y]);
}

const step = (by) => list.neighbour(by) && open(list.neighbour(by));
const actions = {
  next: () => step(1),
  previous: () => step(-1),
  list: () => document.body.classList.toggle("listing"),
  queue: () => list.switchTo(true),
  search() {
    document.body.classList.add("listing");
    const switching = list.switchTo(false);
    byId("search").focus();
    return switching;
  },
  help: () => byId("help").showModal(),
  left: () => pan(-1, 0),
  right: () => pan(1, 0),
  up: () => pan(0, -1),
  down: () => pan(0, 1),
  in: () => pane.map.zoomIn(),
  out: () => pane.map.zoomOut(),
  fit: () => pane.fit(),
  cooler: () => slide && layers.step(1),
  hotter: () => slide && layers.step(-1),
  ...Object.fromEntries(["heat", "mask", "annotations", "first", "linked"].map((name) => [name, () => layers.toggle(name)])),
  nextClass: () => slide && layers.nextClass(),
  fainter: () => layers.changeOpacity(-2),
  stronger: () => layers.changeOpacity(2),
  comment: () => byId("comment").focus(),
  type: () => byId("correction").querySelector("input")?.select(),
  agree: () => record("agree", slide?.label.agreed),
  unfit: () => record("unfit", {}),
  choose(key) {
    const choice = slide && choicesOf(slide.label)?.[key - 1];
    return choice && verdicts.correct([choice]);
  },
  undo: () => reviewed.length && undo(reviewed.at(-1).review, reviewed.at(-1).item),
};

async function start() {
  const asked = readAddress(), opening = asked && open(asked, { isFromAddress: true });
  const { login, notice } = await list.refresh();
  byId("notice").textContent = notice;
  byId("who").placeholder = login;
  if (opening) return opening;
  if (!list.items.length) await list.switchTo(false);
  const first = list.nextWaiting() ?? list.items[0];
  return first ? open(first, { isFromAddress: true }) : showNothing("The study has no slide or scan yet.");
}

listen((action, key) => (async () => actions[action](key))().catch(complain));
pane.map.on("moveend", remember);
for (const power of POWERS) {
  byId("powers").append(element("button", { onclick: () => pane.map.setZoom(pane.zoomAt(power)) }, `${power}×`));
}
byId("experiment").onchange = ({ target }) => {
  target.blur();
  if (slide) open({ ...list.current, experiment: target.value, view: pane.slide && pane.view }).catch(complain);
};
byId("who").value = localStorage.getItem("who") ?? "";
byId("who").oninput = ({ target }) => localStorage.setItem("who", target.value);
addEventListener("hashchange", () => start().catch(complain));
setInterval(() => document.hidden || list.refresh().catch(complain), REFRESH_MS);
start().catch(complain);
