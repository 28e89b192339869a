// One slide to pan and zoom, with its layers, overview and scale bar.
// A point's lng and lat are its level-0 x and y. At zoom 0 one of those pixels is one CSS pixel.

import { element, query } from "./page.js";
import { extentOf, tileLayer } from "./tiles.js";

const PIXELS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
const PLAIN_MAP = { crs: PIXELS, zoomSnap: 0, minZoom: -20, maxZoom: 2, zoomControl: false, attributionControl: false, trackResize: false };
const STILL = { dragging: false, touchZoom: false, doubleClickZoom: false, scrollWheelZoom: false, boxZoom: false };
const AT_ONCE = { animate: false };
const MPP_AT_1X = 10, LONGEST_BAR_PX = 160, OVERVIEW_PX = 168;

export class Pane {
  #layers = new Map();

  constructor(section) {
    const parts = ["map", "overview", "scale", "caption", "message"].map((name) => [name, element("div", { className: name })]);
    this.parts = Object.fromEntries(parts);
    section.append(...Object.values(this.parts));
    this.map = L.map(this.parts.map, { ...PLAIN_MAP, keyboard: false, fadeAnimation: false, wheelPxPerZoomLevel: 45 });
    this.overview = L.map(this.parts.overview, { ...PLAIN_MAP, ...STILL, keyboard: false, fadeAnimation: false });
    for (const map of [this.map, this.overview]) map.setView([0, 0], 0);
    this.frame = L.rectangle([[0, 0], [1, 1]], { className: "frame", interactive: false }).addTo(this.overview);
    this.map.on("move zoom resize", () => this.#follow());
    for (const kind of ["pointerdown", "pointermove"]) {
      this.parts.overview.addEventListener(kind, (event) => {
        if (event.buttons) this.map.panTo(this.overview.mouseEventToLatLng(event), AT_ONCE);
      });
    }
    new ResizeObserver(() => this.resize()).observe(section);
    this.clear("");
  }

  clear(message) {
    for (const name of [...this.#layers.keys()]) this.set(name, null);
    this.slide = null;
    this.parts.overview.hidden = this.parts.scale.hidden = true;
    this.parts.caption.textContent = "";
    this.parts.message.textContent = message;
  }

  show(slide, view) {
    this.clear(slide.image.fault ?? "");
    if (slide.image.fault) return;
    this.slide = slide;
    const { width, height } = slide.image.bounds, extent = extentOf(slide.image.bounds);
    const shrink = Math.max(width, height) / OVERVIEW_PX;
    this.parts.overview.hidden = this.parts.scale.hidden = false;
    Object.assign(this.parts.overview.style, { width: `${width / shrink}px`, height: `${height / shrink}px` });
    this.overview.invalidateSize().setView(extent.getCenter(), -Math.log2(shrink), AT_ONCE);
    this.resize();
    view ? (this.view = view) : this.fit();
    this.tiles("slide", { version: slide.version });
  }

  // A slide that was fitted is fitted again. Any other view keeps its centre and its magnification.
  resize() {
    const { map, slide } = this, before = map.getSize();
    const wasFitted = slide && Math.abs(map.getZoom() - this.#fitZoom) < 0.01 && map.getBounds().contains(extentOf(slide.image.bounds));
    map.invalidateSize();
    if (slide) map.options.minZoom = Math.min(this.#fitZoom, 0) - 1.5;
    if (wasFitted && !map.getSize().equals(before)) this.fit();
  }

  // Without parameters the layer goes.
  tiles(name, parameters) {
    const key = parameters && String(query(parameters));
    if (this.#layers.get(name)?.key === key) return;
    this.set(name, parameters && this.slide && tileLayer(name, this.slide, parameters));
    const shown = this.#layers.get(name);
    if (!shown) return;
    shown.key = key;
    if (name === "mask") return;
    shown.layer.once("load", () => { // By then the server has the overview's tiles, or the finer ones that make them.
      if (this.#layers.get(name) === shown) shown.small = tileLayer(name, this.slide, parameters).addTo(this.overview);
    });
  }

  set(name, layer) {
    const old = this.#layers.get(name);
    this.#layers.delete(name);
    old?.layer.remove();
    old?.small?.remove();
    if (layer) this.#layers.set(name, { layer: layer.addTo(this.map) });
  }

  get view() {
    const { lng: x, lat: y } = this.map.getCenter();
    return { x, y, zoom: this.map.getZoom() };
  }

  set view({ x, y, zoom }) {
    this.map.setView([y, x], zoom, { reset: true });
  }

  get mpp() {
    return this.slide?.image.mpp;
  }

  zoomAt(power) {
    return this.mpp ? Math.log2((this.mpp * power) / MPP_AT_1X) : 0;
  }

  fit() {
    if (!this.slide) return;
    const { lng: x, lat: y } = extentOf(this.slide.image.bounds).getCenter();
    this.view = { x, y, zoom: this.#fitZoom };
  }

  get #fitZoom() {
    const { width, height } = this.slide.image.bounds, size = this.map.getSize();
    return Math.min(Math.log2(0.94 * Math.min(size.x / width, size.y / height)), 1);
  }

  #follow() {
    if (!this.slide) return;
    this.frame.setBounds(this.map.getBounds());
    const perPixel = (this.mpp ?? 1) / 2 ** this.map.getZoom(), longest = perPixel * LONGEST_BAR_PX;
    const decade = 10 ** Math.floor(Math.log10(longest));
    const length = decade * [5, 2, 1].find((step) => step * decade <= longest);
    const words = !this.mpp ? `${length} px` : length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
    const bar = element("i", {}, words), power = this.mpp && `${Number((MPP_AT_1X / perPixel).toPrecision(2))}×`;
    bar.style.width = `${length / perPixel}px`;
    this.parts.scale.replaceChildren(bar, power || "no µm/px");
  }
}
