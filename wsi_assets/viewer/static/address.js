// The address holds the slide and the view of it, after a # so that a ticket or a message can carry it.

import { byId, given, query } from "./page.js";

const LAYERS = ["heat", "mask", "annotations", "first"];

// It sets the layers' controls, and returns what to open.
export function readAddress() {
  const { cohort, inbox, inbox_id, slide, experiment, layers, opacity, ...rest } = Object.fromEntries(
    new URLSearchParams(location.hash.slice(1)),
  );
  for (const name of LAYERS) byId(name).checked = (layers ?? "heat annotations").split(" ").includes(name);
  byId("opacity").value = opacity ?? 0.4;
  const [x, y, zoom] = [rest.x, rest.y, rest.zoom].map(parseFloat);
  const view = [x, y, zoom].every(Number.isFinite) ? { x, y, zoom } : null;
  const ref = Object.fromEntries(given({ cohort, inbox, inbox_id, slide }));
  return slide === undefined ? null : { ref, experiment, className: rest.class, view };
}

export function writeAddress(slide, className, view, { isNew = false } = {}) {
  const rounded = (value, digits) => value === undefined ? null : Number(value.toFixed(digits));
  const values = {
    ...slide.ref,
    experiment: slide.prediction?.experiment,
    class: className,
    x: rounded(view?.x, 1),
    y: rounded(view?.y, 1),
    zoom: rounded(view?.zoom, 3),
    layers: LAYERS.filter((name) => byId(name).checked).join(" "),
    opacity: byId("opacity").value,
  };
  history[isNew ? "pushState" : "replaceState"](null, "", `#${query(values)}`);
}
