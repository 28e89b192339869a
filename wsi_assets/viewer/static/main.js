// Open slides, keep what is shown of them true, and join the page's parts.

import { readAddress, writeAddress } from "./address.js";
import { arriveAt, leave } from "./comments.js";
import { listen } from "./keys.js";
import { Layers } from "./layers.js";
import { List } from "./list.js";
import { byId, complain, element, get, toast } from "./page.js";
import { Pane } from "./pane.js";
import { showPanel } from "./panel.js";
import { FirstScan } from "./rescan.js";
import { showSimilar } from "./similar.js";
import { Verdicts } from "./verdicts.js";

const POWERS = [2, 5, 10, 20, 40], PAN_SHARE = 0.25, RENEW_PANEL_MS = 5000, RENEW_LIST_MS = 15_000;
const pane = new Pane(byId("pane"));
const layers = new Layers(pane, remember), firstScan = new FirstScan(pane, remember);
const list = new List((item) => goTo(item).catch(complain), (review) => verdicts.undo(review));
const desk = {
  slide: null, // None while one is loading, so that no verdict falls on a slide that has not been shown.
  moves: 0, // How often the reviewer has chosen a slide. Nothing that began before may then open another.
  list,
  open,
  renew: () => Promise.all([renewPanel(), list.refresh()]),
};
const verdicts = new Verdicts(desk);
let loading = new AbortController(), lastAsked = 0, lastAnswered = 0;

function remember({ isNew = false } = {}) {
  if (desk.slide) writeAddress(desk.slide, { ...layers.state, view: pane.slide && pane.view, alignment: firstScan.alignment }, isNew);
}

function goTo(item, options) {
  desk.moves++;
  leave({ unless: item.ref });
  return open(item, options);
}

async function open(item, { isNew = true } = {}) {
  const { ref, reason, experiment } = item;
  desk.slide = null;
  loading.abort();
  loading = new AbortController();
  document.body.classList.remove("listing");
  document.body.ariaBusy = true;
  list.mark(item);
  let slide;
  try {
    slide = await get("slide", { ...ref, experiment: experiment ?? byId("experiment").value }, loading.signal);
  } catch (error) {
    if (error.name !== "AbortError") showNothing(error.message);
    return;
  }
  if (reason) byId("mask").checked = reason === "mask" || (byId("mask").checked && list.lastReason !== "mask");
  list.lastReason = reason;
  document.querySelector("aside").hidden = false;
  byId("tools").hidden = byId("layers").hidden = Boolean(slide.image.fault);
  byId("powers").hidden = !slide.image.mpp;
  showPanel(slide, verdicts, { isAfresh: true });
  arriveAt(slide.ref);
  firstScan.makeRoom(slide, item.alignment);
  pane.show(slide, item.view);
  layers.show(slide, item);
  list.mark({ id: item.id, ref: slide.ref, reason, experiment: item.experiment });
  list.reveal();
  desk.slide = slide;
  remember({ isNew });
  document.body.ariaBusy = false;
  showSimilar(slide, list.open, loading.signal).catch(complain);
  firstScan.show().catch(complain);
}

// The next verdict is meant for what was sought, so the slide that is shown takes no more.
async function openFound() {
  const moves = ++desk.moves;
  desk.slide = null;
  loading.abort();
  leave({});
  document.body.ariaBusy = true;
  let fault = "Nothing matches that search.";
  const first = await list.first().catch((error) => void (fault = error.message));
  if (moves === desk.moves) return first ? goTo(first) : showNothing(fault);
}

function showNothing(message) {
  document.querySelector("aside").hidden = byId("tools").hidden = true;
  byId("title").textContent = byId("holder").textContent = byId("patient").textContent = "";
  document.body.ariaBusy = false;
  firstScan.makeRoom(null);
  pane.clear(message);
}

// Show what reviewers, runs and edits have changed since it was opened, and leave the view as it is.
async function renewPanel() {
  const seen = desk.slide, asked = ++lastAsked, experiment = seen?.prediction?.experiment;
  const now = seen && (await get("slide", { ...seen.ref, experiment }));
  if (!seen || desk.slide !== seen || asked < lastAnswered) return;
  lastAnswered = asked;
  const drawnFrom = ({ version, image, prediction: own }) =>
    JSON.stringify([version, image, own?.experiment, own?.model_version, own?.predicted, own?.probabilities]);
  if (drawnFrom(now) === drawnFrom(seen)) return showPanel(Object.assign(seen, now), verdicts);
  const view = now.version === seen.version && pane.slide ? pane.view : null;
  await open({ ...list.current, experiment, view }, { isNew: false });
  toast("Its file or its prediction has changed. This is how it stands now.");
}

function pan(across, down) {
  const { x, y } = pane.map.getSize().multiplyBy(PAN_SHARE);
  pane.map.panBy([across * x, down * y]);
}

function showList(tab) {
  document.body.classList.add("listing");
  return list.switchTo(tab);
}

const step = (by) => list.neighbour(by) && goTo(list.neighbour(by));
const actions = {
  next: () => step(1),
  previous: () => step(-1),
  list: () => document.body.classList.toggle("listing"),
  queue: () => showList("queue"),
  reviews: () => showList("reviews"),
  search: () => Promise.all([showList("slides"), byId("search").select()]),
  found: openFound,
  help: () => byId("help").showModal(),
  left: () => pan(-1, 0),
  right: () => pan(1, 0),
  up: () => pan(0, -1),
  down: () => pan(0, 1),
  in: () => pane.map.zoomIn(),
  out: () => pane.map.zoomOut(),
  fit: () => pane.fit(),
  cooler: () => desk.slide && layers.step(1),
  hotter: () => desk.slide && layers.step(-1),
  ...Object.fromEntries(["heat", "mask", "annotations", "first", "linked"].map((name) => [name, () => layers.toggle(name)])),
  nextClass: () => desk.slide && layers.nextClass(),
  fainter: () => layers.changeOpacity(-2),
  stronger: () => layers.changeOpacity(2),
  comment: () => byId("comment").focus(),
  type: () => byId("correction").querySelector("input")?.select(),
  agree: () => verdicts.agree(),
  unfit: () => verdicts.unfit(),
  choose: (key) => verdicts.choose(key),
  undo: () => verdicts.undo(),
};

async function start() {
  const asked = readAddress(), moves = desk.moves;
  await Promise.all([asked && goTo(asked, { isNew: false }), list.refresh()]);
  if (desk.moves !== moves) return;
  if (!list.items.length) await list.switchTo("slides");
  const first = list.nextWaiting() ?? list.items[0];
  return first ? goTo(first, { isNew: false }) : showNothing("The study has no slide or scan yet.");
}

listen((action, key) => (async () => actions[action](key))().catch(complain));
pane.map.on("moveend", () => remember());
for (const power of POWERS) {
  byId("powers").append(element("button", { onclick: () => pane.map.setZoom(pane.zoomAt(power)) }, `${power}×`));
}
byId("experiment").onchange = ({ target }) => list.open({ ...list.current, experiment: target.value, view: pane.slide && pane.view });
addEventListener("hashchange", () => start().catch(complain));
document.addEventListener("visibilitychange", () => document.hidden || desk.renew().catch(complain));
setInterval(() => document.hidden || renewPanel().catch(complain), RENEW_PANEL_MS);
setInterval(() => document.hidden || list.refresh().catch(complain), RENEW_LIST_MS);
start().catch(complain);
