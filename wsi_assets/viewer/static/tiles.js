// The server's tiles as a layer of the map.

import { complain, query } from "./page.js";

const ORDER = ["slide", "heat", "mask"];
const DENSEST = 1.5, MOST_STRETCH = 1.15;

export const extentOf = ({ x, y, width, height }) => L.latLngBounds([y, x], [y + height, x + width]);

const Tiles = L.TileLayer.extend({
  // Leaflet would take the nearest level, and so often stretch a coarse one where the slide has finer pixels to give.
  _clampZoom() {
    const wanted = this._map.getZoom() + Math.log2(Math.min(devicePixelRatio, DENSEST) / MOST_STRETCH);
    return Math.min(0, Math.max(-this.options.coarsestLevel, Math.ceil(wanted)));
  },
  getTileUrl({ x, y, z }) {
    return `tiles/${this.options.className}/${-z}/${x}/${y}.png?${query(this.options.parameters)}`;
  },
  getEvents() {
    const zoomend = () => this.getContainer().querySelectorAll("img").forEach(closeSeams);
    return { ...L.TileLayer.prototype.getEvents.call(this), zoomend };
  },
});

export function tileLayer(name, { ref, image }, parameters) {
  const layer = new Tiles("", {
    className: name,
    zIndex: ORDER.indexOf(name),
    parameters: { ...ref, ...parameters },
    bounds: extentOf(image.bounds),
    tileSize: image.tile_px,
    coarsestLevel: image.coarsest_level,
    minZoom: -Infinity,
    updateWhenIdle: false,
    updateWhenZooming: false,
  });
  layer.on("tileload", ({ tile }) => tile.parentNode && closeSeams(tile));
  // A tile that is left blank in silence would pass for glass.
  layer.on("tileerror", ({ tile }) => tile.classList.add("failed"));
  return layer.once("tileerror", ({ tile }) => explain(tile.src));
}

// At a fractional zoom two tiles share a pixel of the screen, and show a seam unless each covers all of it.
function closeSeams(tile) {
  const scale = new DOMMatrix(tile.parentNode.style.transform).a, { x, y } = L.DomUtil.getPosition(tile);
  const stretch = scale === 1 ? 1 : 1 + 1 / (parseInt(tile.style.width) * scale);
  tile.style.transform = `translate(${x}px, ${y}px) scale(${stretch})`;
}

async function explain(address) {
  const told = (response) => (response.ok ? "" : response.text());
  const why = await fetch(address).then(told, () => "The viewer does not answer.");
  complain(new Error(`The hatched part cannot be shown. ${why}`));
}
