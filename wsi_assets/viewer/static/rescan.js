// A rescan's first scan beside it. The two are matched by their tissue's centres and their µm per pixel, not registered.

import { byId, complain, get, nameOf } from "./page.js";
import { Pane } from "./pane.js";

export class FirstScan {
  #anchors = null;
  #isFollowing = false;

  constructor(rescan, onChange) {
    Object.assign(this, { rescan, onChange, pane: new Pane(byId("first-pane")) });
    byId("first").onchange = () => this.show(this.slide).catch(complain);
    byId("linked").onchange = () => this.#anchors && (this.#anchors = new Map([rescan, this.pane].map((one) => [one, one.view])));
    rescan.map.on("move zoomend", () => this.#follow(rescan, this.pane));
    this.pane.map.on("move zoomend", () => this.#follow(this.pane, rescan));
  }

  // This comes before the rescan is fitted to its pane.
  makeRoom(slide) {
    this.slide = slide;
    this.#anchors = null;
    this.pane.clear("");
    byId("first").closest(".row").hidden = !slide?.first_scan;
    byId("first-pane").hidden = byId("linked").closest(".row").hidden = !(slide?.first_scan && byId("first").checked);
  }

  async show(slide) {
    this.makeRoom(slide);
    this.onChange();
    this.rescan.parts.caption.textContent = "";
    if (byId("first-pane").hidden) return;
    const [first, ...centres] = await Promise.all([
      get("slide", slide.first_scan),
      ...[slide.ref, slide.first_scan].map((ref) => get("centre", ref)),
    ]);
    if (slide !== this.slide) return;
    this.pane.show(first);
    this.rescan.parts.caption.textContent = "Rescan";
    this.pane.parts.caption.textContent = `First scan: ${nameOf(first.ref)}`;
    if (!(this.pane.slide && this.rescan.slide)) return;
    const anchors = [this.rescan, this.pane].map((pane, at) => {
      const { x, y, width, height } = pane.slide.image.bounds;
      const centre = centres.every((one) => one.centre) ? centres[at].centre : [x + width / 2, y + height / 2];
      return [pane, { x: centre[0], y: centre[1] }];
    });
    this.#anchors = new Map(anchors);
    this.#follow(this.rescan, this.pane);
  }

  #follow(leader, other) {
    if (this.#isFollowing || !this.#anchors || !byId("linked").checked) return;
    const ratio = leader.mpp && other.mpp ? leader.mpp / other.mpp : 1;
    const [from, to] = [leader, other].map((pane) => this.#anchors.get(pane)), { x, y, zoom } = leader.view;
    this.#isFollowing = true;
    other.map.setView([to.y + (y - from.y) * ratio, to.x + (x - from.x) * ratio], zoom - Math.log2(ratio), { animate: false });
    this.#isFollowing = false;
  }
}
