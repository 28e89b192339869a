// The address holds the slide and all of the view of it, after a # so that a ticket or a message can carry it.

import { byId, given, query } from "./page.js";

const LAYERS = ["heat", "mask", "annotations", "first"];

// It sets the layers' controls, and returns what to open.
export function readAddress() {
  const { cohort, inbox, inbox_id, slide, experiment, layers, opacity, ...rest } = Object.fromEntries(
    new URLSearchParams(location.hash.slice(1)),
  );
  for (const name of LAYERS) byId(name).checked = (layers ?? "heat annotations").split(" ").includes(name);
  byId("opacity").value = opacity ?? 0.4;
  byId("linked").checked = !rest.unlinked;
  const point = (prefix) => {
    const [x, y, zoom] = ["x", "y", "zoom"].map((name) => parseFloat(rest[prefix + name]));
    return [x, y, zoom].every(Number.isFinite) ? { x, y, zoom } : null;
  };
  const ref = Object.fromEntries(given({ cohort, inbox, inbox_id, slide }));
  const heat = { className: rest.class, region: parseInt(rest.region), isLifted: Boolean(rest.lifted) };
  return slide === undefined ? null : { ref, experiment, ...heat, view: point(""), alignment: point("shift_") };
}

export function writeAddress(slide, { className, region, isLifted, view, alignment }, isNew) {
  const point = (prefix, own) =>
    own && { [`${prefix}x`]: +own.x.toFixed(1), [`${prefix}y`]: +own.y.toFixed(1), [`${prefix}zoom`]: +own.zoom.toFixed(3) };
  const values = {
    ...slide.ref,
    experiment: slide.prediction?.experiment,
    class: className,
    ...point("", view),
    layers: LAYERS.filter((name) => byId(name).checked).join(" "),
    opacity: byId("opacity").value,
    region: region || null,
    lifted: isLifted ? 1 : null,
    ...point("shift_", alignment),
    unlinked: slide.first_scan && !byId("linked").checked ? 1 : null,
  };
  history[isNew ? "pushState" : "replaceState"](null, "", `#${query(values)}`);
}
