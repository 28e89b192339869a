// What lies over the slide: its heatmap with the hottest regions, its mask and its annotations.

import { byId, complain, element, get } from "./page.js";

const DRAWN_COLOURS = ["#e69f00", "#00bfff", "#d55e00", "#f0e442", "#009e73", "#000000"];
const REGION_POWER = 20, HEAT_RETURNS_BELOW = 1.5;
const css = (rgb) => `rgb(${rgb.join(" ")})`;

function swatch(background, className = "") {
  const made = element("i", { className });
  made.style.background = background;
  return made;
}

export class Layers {
  #loading = new AbortController();

  constructor(pane, onChange) {
    Object.assign(this, { pane, onChange });
    for (const name of ["heat", "mask", "annotations"]) byId(name).onchange = () => this.draw();
    byId("opacity").oninput = () => this.draw();
    byId("class").onchange = () => this.#chooseClass();
    pane.map.on("zoomend", () => {
      if (this.isHeatLifted && pane.view.zoom < pane.zoomAt(REGION_POWER) - HEAT_RETURNS_BELOW) this.#lift(false);
    });
  }

  show(slide, { className, region, isLifted, view }) {
    const { prediction } = (this.slide = slide), classes = prediction?.classes ?? [];
    byId("class").replaceChildren(...classes.map((name) => new Option(name, name)));
    byId("class").hidden = !classes.length;
    // What is asked of a detector is where its finding is, whatever it has called the slide.
    const usual = prediction?.task === "detection" ? classes.at(-1) : prediction?.predicted;
    byId("class").value = [className, usual, classes[0]].find((name) => classes.includes(name));
    byId("heat").disabled = !(prediction && this.pane.slide);
    byId("mask").disabled = !slide.image.mask;
    byId("annotations").disabled = !(slide.has_annotations && this.pane.slide);
    this.regions = null;
    this.#forgetHeat();
    if (region > 0) this.#frame(() => region, { moves: !view, isLifted: isLifted || !view }).catch(complain);
  }

  // Regions count from 1, and 0 is none.
  get state() {
    return { className: this.className, region: this.region, isLifted: this.isHeatLifted };
  }

  get className() {
    return byId("class").value || null;
  }

  isOn = (name) => byId(name).checked && !byId(name).disabled;

  toggle(name) {
    if (name === "heat" && this.isHeatLifted) this.#lift(false);
    else byId(name).click();
  }

  nextClass() {
    const select = byId("class");
    if (!select.length) return;
    select.selectedIndex = (select.selectedIndex + 1) % select.length;
    this.#chooseClass();
  }

  changeOpacity(steps) {
    byId("opacity").stepUp(steps);
    this.draw();
  }

  step(by) {
    const next = (count) => ((Math.max(this.region - 1 + by, -1) + count) % count) + 1;
    return this.#frame(next, { moves: true, isLifted: true });
  }

  // Frame a region, and lift the heatmap off it until the reviewer zooms out again.
  async #frame(among, { moves, isLifted }) {
    const heat = byId("heat").disabled ? null : await this.#heat();
    if (!heat?.hottest.length) return;
    this.region = Math.min(among(heat.hottest.length), heat.hottest.length);
    const { x, y, side_px: side } = heat.hottest[this.region - 1];
    this.pane.set("region", L.rectangle([[y, x], [y + side, x + side]], { className: "region", interactive: false }));
    if (moves) this.pane.view = { x: x + side / 2, y: y + side / 2, zoom: this.pane.zoomAt(REGION_POWER) };
    byId("hottest").textContent = `Hottest ${this.region} of ${heat.hottest.length} ›`;
    this.#lift(isLifted);
  }

  draw() {
    document.body.style.setProperty("--heat", byId("opacity").value);
    this.onChange();
    if (!this.slide) return;
    this.pane.tiles("mask", this.isOn("mask") ? { version: this.slide.image.mask } : null);
    this.#drawHeat();
    this.#drawAnnotations().catch(complain);
  }

  #lift(isLifted) {
    this.isHeatLifted = document.body.classList.toggle("lifted", isLifted);
    this.onChange();
  }

  #chooseClass() {
    byId("heat").checked = true;
    this.#forgetHeat();
  }

  #forgetHeat() {
    this.#loading.abort();
    this.#loading = new AbortController();
    Object.assign(this, { heat: null, region: 0 });
    this.#lift(false);
    this.pane.set("heat", null);
    this.pane.set("region", null);
    byId("hottest").textContent = "Hottest region ›";
    byId("hot-steps").hidden = byId("heat").disabled;
    byId("legend").replaceChildren();
    byId("heat-note").textContent = "";
    this.draw();
  }

  get #asked() {
    return { experiment: this.slide.prediction.experiment, class_name: this.className };
  }

  // It gives nothing where there is no heatmap, or the page has moved on.
  #heat() {
    const { signal } = this.#loading;
    if (!this.heat) byId("heat-note").textContent = "Drawing the heatmap…";
    return (this.heat ??= get("heat", { ...this.slide.ref, ...this.#asked }, signal).then(
      (heat) => {
        describe(heat);
        return heat;
      },
      (error) => {
        if (signal.aborted) return;
        byId("heat-note").textContent = error.message;
        byId("hot-steps").hidden = true;
      },
    ));
  }

  async #drawHeat() {
    const { signal } = this.#loading, heat = this.isOn("heat") && (await this.#heat());
    if (!signal.aborted) this.pane.tiles("heat", heat && this.isOn("heat") ? { ...this.#asked, version: heat.version } : null);
  }

  async #drawAnnotations() {
    const { slide } = this, regions = this.isOn("annotations") && (await (this.regions ??= get("annotations", slide.ref)));
    if (slide !== this.slide) return;
    const colours = new Map(), nameOf = ({ properties }) => `${properties.group} (${properties.annotator})`;
    const features = regions && this.isOn("annotations") ? regions.features : [];
    for (const name of new Set(features.map(nameOf))) colours.set(name, DRAWN_COLOURS[colours.size % DRAWN_COLOURS.length]);
    const style = (feature) => ({ color: colours.get(nameOf(feature)), weight: 3, fill: false, smoothFactor: 0.25 });
    this.pane.set("annotations", L.geoJSON(features, { style, interactive: false }));
    byId("drawn").replaceChildren(...[...colours].map(([name, colour]) => element("span", {}, swatch(colour), name)));
  }
}

function describe({ kind, colours, note, hottest }) {
  const words = () => colours.map(([name, rgb]) => element("span", {}, swatch(css(rgb)), name));
  const ends = kind === "probability" ? ["0", "1"] : ["low", "high"];
  const ramp = () => [ends[0], swatch(`linear-gradient(to right, ${colours.map(css)})`, "ramp"), `${ends[1]} ${kind}`];
  byId("legend").replaceChildren(...(kind === "word" ? words() : ramp()));
  byId("heat-note").textContent = note;
  byId("hot-steps").hidden = !hottest.length;
}
