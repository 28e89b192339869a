// The review queue, the slides or the reviews, whichever is shown, and the order in which to go through them.

import { hasComment } from "./comments.js";
import { byId, complain, element, get, isSame } from "./page.js";
import { signatureOf } from "./panel.js";

const REASONS = {
  disputed: "Reviewers disagree",
  doubtful: "Doubtful scans",
  discordant: "Discordant cases",
  error: "Most confident errors",
  mask: "Masks with warnings",
};
const VERDICTS = { agree: "agreed", correct: "corrected", unfit: "unfit" };
const SEARCHED = { slides: "Id, patient or label", reviews: "Id, patient, reviewer or text" };

export class List {
  items = [];
  tab = "queue";
  #typed = { slides: "", reviews: "" };
  #typing = new AbortController();
  #asked = 0;
  #answered = 0;

  constructor(open, undo) {
    Object.assign(this, { open, undo });
    byId("search").oninput = ({ target }) => {
      this.#typed[this.tab] = target.value;
      this.#typing.abort(); // The server then skips a search that has been typed over.
      this.#typing = new AbortController();
      this.#fill(this.#typing.signal).catch(complain);
    };
  }

  // In the queue, a verdict opens the next slide that waits.
  get leadsOn() {
    return this.tab === "queue" && this.at >= 0;
  }

  async switchTo(tab) {
    this.tab = tab;
    Object.assign(byId("search"), { hidden: tab === "queue", placeholder: SEARCHED[tab], value: this.#typed[tab] });
    for (const name of ["queue", "slides", "reviews"]) byId(`${name}-tab`).ariaPressed = name === tab;
    await this.#fill();
    byId("list").scrollTop = 0;
    if (tab === "queue") this.reveal();
  }

  async first() {
    await this.#fill();
    return this.items[0];
  }

  async refresh() {
    await Promise.all([this.#fill(), this.tab === "queue" || get("queue").then(showTotals)]);
  }

  // A slide may be listed for several reasons, and once for each thing that is predicted of it.
  mark(current) {
    this.current = current;
    const own = this.items.filter((item) => isSame(item.ref, current?.ref));
    const alike = own.filter((item) => item.reason === current.reason && item.id === current.id);
    this.at = this.items.indexOf(alike.find((item) => item.experiment === current.experiment) ?? alike[0] ?? own[0]);
    byId("list").querySelectorAll(".item:enabled").forEach((button, at) => {
      button.ariaCurrent = at === this.at;
      button.classList.toggle("commented", hasComment(this.items[at].ref));
    });
  }

  reveal() {
    byId("list").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  }

  neighbour(by) {
    return this.items[this.at < 0 ? 0 : this.at + by];
  }

  nextWaiting() {
    const onwards = [...this.items.slice(this.at + 1), ...this.items.slice(0, Math.max(this.at, 0))];
    const isOpen = (item) => isSame(item.ref, this.current?.ref) && item.experiment === this.current.experiment;
    return onwards.find((item) => !item.verdict && !isOpen(item));
  }

  async #fill(signal) {
    const { tab } = this, asked = ++this.#asked, found = await get(tab, { text: this.#typed[tab] }, signal);
    if (tab === "queue") showTotals(found);
    if (tab !== this.tab || asked < this.#answered) return;
    this.#answered = asked;
    const groups = found.groups ?? [found], drawn = JSON.stringify([tab, groups]);
    const listed = groups.flatMap(({ reason, items }) => items.map((item) => Object.assign(item, { reason })));
    this.items = listed.filter((item) => item.ref);
    if (drawn !== this.drawn) {
      const isMixed = new Set(listed.map((item) => item.experiment).filter(Boolean)).size > 1;
      const parts = groups.flatMap((group) => [heading(group, tab), ...group.items.map((item) => this.#row(item, isMixed))]);
      byId("list").replaceChildren(...(parts.length ? parts : [element("p", { className: "hint" }, "Nothing waits for review.")]));
    }
    this.drawn = drawn;
    this.mark(this.current);
  }

  #row(item, namesExperiment) {
    const { id, ref, verdict, said, comment, experiment } = item, name = ref?.slide ?? item.slide;
    const detail = id ? signatureOf(item) : [namesExperiment && experiment, item.detail].filter(Boolean).join(": ");
    const holder = ref ? (ref.cohort ?? ref.inbox) : "no longer in the study";
    const mark = verdict && !id ? element("em", { className: verdict }, VERDICTS[verdict]) : element("em", {}, holder);
    const words = [said && element("span", { className: verdict }, said), comment && element("q", {}, comment)];
    const properties = { className: "item", title: `${name}\n${detail}`, disabled: !ref, onclick: () => this.open(item) };
    const button = element("button", properties, element("b", {}, name), mark, ...words, element("small", {}, detail));
    return id ? element("div", {}, button, element("button", { onclick: () => this.undo(id) }, "Undo")) : button;
  }
}

function showTotals({ groups, notice }) {
  byId("waiting").textContent = groups.reduce((sum, group) => sum + group.waiting, 0);
  byId("notice").textContent = notice;
}

function heading({ reason, waiting, count, items }, tab) {
  const all = tab === "reviews" ? "Newest first" : "Found";
  const words = reason ? REASONS[reason] : items.length < count ? `The first ${items.length}` : all;
  return element("h2", {}, words, element("span", { className: "count" }, String(waiting ?? count)));
}
