// A rescan's first scan beside it. The two are matched by their tissue's centres and their µm per pixel, not registered.

import { byId, complain, get, nameOf } from "./page.js";
import { Pane } from "./pane.js";

export class FirstScan {
  // A shift is the point of the first scan that lies under the rescan's origin, and how much further it is zoomed in.
  #shift = null;
  #byHand = new Map();
  #isFollowing = false;

  constructor(rescan, onChange) {
    Object.assign(this, { rescan, onChange, pane: new Pane(byId("first-pane")) });
    byId("first").onchange = () => {
      this.makeRoom(this.slide);
      this.onChange();
      this.show().catch(complain);
    };
    byId("linked").onchange = () => {
      if (byId("linked").checked) this.#follow(rescan);
      else this.#measure();
      this.onChange();
    };
    for (const pane of [rescan, this.pane]) {
      pane.map.on("move zoomend", () => byId("linked").checked && this.#follow(pane));
      pane.map.on("moveend", () => byId("linked").checked || this.#measure());
    }
  }

  get alignment() {
    return this.slide && this.#byHand.get(nameOf(this.slide.ref));
  }

  makeRoom(slide, alignment) {
    this.slide = slide;
    this.#shift = null;
    if (alignment) this.#byHand.set(nameOf(slide.ref), alignment);
    this.pane.clear("");
    byId("first").closest(".row").hidden = !slide?.first_scan;
    byId("first-pane").hidden = byId("linked").closest(".row").hidden = !(slide?.first_scan && byId("first").checked);
    this.rescan.parts.caption.textContent = "";
    this.rescan.resize();
  }

  async show() {
    const { slide } = this;
    if (byId("first-pane").hidden) return;
    const [first, ...centres] = await Promise.all([
      get("slide", slide.first_scan),
      ...[slide.ref, slide.first_scan].map((ref) => get("centre", ref)),
    ]);
    if (slide !== this.slide || byId("first-pane").hidden || this.pane.slide) return;
    this.pane.show(first);
    this.rescan.parts.caption.textContent = "Rescan";
    this.pane.parts.caption.textContent = `First scan: ${nameOf(first.ref)}`;
    if (!(this.pane.slide && this.rescan.slide)) return;
    const [from, to] = [this.rescan, this.pane].map((pane, at) => {
      const { x, y, width, height } = pane.slide.image.bounds;
      return centres.every((one) => one.centre) ? centres[at].centre : [x + width / 2, y + height / 2];
    });
    this.#shift = this.alignment ?? { x: to[0] - from[0] * this.#ratio, y: to[1] - from[1] * this.#ratio, zoom: 0 };
    this.#follow(this.rescan);
  }

  get #ratio() {
    return this.rescan.mpp && this.pane.mpp ? this.rescan.mpp / this.pane.mpp : 1;
  }

  #follow(leader) {
    if (this.#isFollowing || !this.#shift) return;
    const { x, y, zoom } = leader.view, shift = this.#shift, ratio = this.#ratio;
    const closer = (byId("linked").checked ? 0 : shift.zoom) - Math.log2(ratio);
    this.#isFollowing = true;
    if (leader === this.rescan) this.pane.map.setView([shift.y + y * ratio, shift.x + x * ratio], zoom + closer, { animate: false });
    else this.rescan.map.setView([(y - shift.y) / ratio, (x - shift.x) / ratio], zoom - closer, { animate: false });
    this.#isFollowing = false;
  }

  #measure() {
    if (this.#isFollowing || !this.#shift) return;
    const from = this.rescan.view, to = this.pane.view, ratio = this.#ratio;
    this.#shift = { x: to.x - from.x * ratio, y: to.y - from.y * ratio, zoom: to.zoom - from.zoom + Math.log2(ratio) };
    this.#byHand.set(nameOf(this.slide.ref), this.#shift);
    this.onChange();
  }
}
