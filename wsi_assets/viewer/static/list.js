// The review queue and the search, whichever is shown, and the order in which to go through them.

import { byId, complain, element, get, isSame } from "./page.js";

const REASONS = {
  disputed: "Reviewers disagree",
  doubtful: "Doubtful scans",
  discordant: "Discordant cases",
  error: "Most confident errors",
  mask: "Masks with warnings",
};
const VERDICTS = { agree: "agreed", correct: "corrected", unfit: "unfit" };

export class List {
  items = [];
  #asked = 0;

  constructor(open) {
    this.open = open;
    byId("search").oninput = () => this.refresh().catch(complain);
  }

  get isQueue() {
    return byId("search").hidden;
  }

  async switchTo(isQueue) {
    byId("search").hidden = isQueue;
    byId("queue-tab").ariaPressed = isQueue;
    byId("search-tab").ariaPressed = !isQueue;
    await this.refresh();
  }

  async refresh() {
    const asked = ++this.#asked;
    const [queue, found] = await Promise.all([get("queue"), this.isQueue || get("slides", { text: byId("search").value })]);
    if (asked !== this.#asked) return queue;
    const groups = this.isQueue ? queue.groups : [found];
    byId("waiting").textContent = queue.groups.reduce((sum, group) => sum + group.waiting, 0);
    this.items = groups.flatMap(({ reason, items }) => items.map((item) => Object.assign(item, { reason })));
    const drawn = JSON.stringify(groups);
    if (drawn !== this.drawn) {
      const parts = groups.flatMap((group) => [heading(group), ...group.items.map((item) => this.#button(item))]);
      byId("list").replaceChildren(...(parts.length ? parts : [element("p", { className: "hint" }, "Nothing waits for review.")]));
    }
    this.drawn = drawn;
    this.mark(this.current);
    return queue;
  }

  // A slide may be listed for several reasons, and once for each thing that is predicted of it.
  mark(current) {
    this.current = current;
    const own = this.items.filter((item) => isSame(item.ref, current?.ref));
    const alike = own.filter((item) => item.reason === current.reason);
    this.at = this.items.indexOf(alike.find((item) => item.experiment === current.experiment) ?? alike[0] ?? own[0]);
    byId("list").querySelectorAll("button").forEach((button, at) => (button.ariaCurrent = at === this.at));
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

  #button(item) {
    const { ref, verdict, detail } = item;
    const mark = verdict ? element("em", { className: verdict }, VERDICTS[verdict]) : element("em", {}, ref.cohort ?? ref.inbox);
    const button = element("button", { title: detail }, element("b", {}, ref.slide), mark, element("small", {}, detail));
    button.onclick = () => this.open(item);
    return button;
  }
}

function heading({ reason, waiting, count, items }) {
  const words = reason ? REASONS[reason] : items.length < count ? `The first ${items.length}` : "Found";
  return element("h2", {}, words, element("span", { className: "count" }, String(waiting ?? count)));
}
