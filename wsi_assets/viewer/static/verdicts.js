// Verdicts and undoing them. They take turns in the order given, so that quick keys do what slow ones would.

import { arriveAt, giveBack, leave, take } from "./comments.js";
import { byId, complain, isSame, nameOf, post, toast } from "./page.js";
import { choicesOf, typedValues } from "./panel.js";

const TOO_EARLY = "A verdict came before this slide was shown, and was not recorded.";
const HAS_TYPED = "Nothing was recorded. Press Correct to save what you typed, or take it back to agree.";
const DOUBLE_PRESS_MS = 400;

export class Verdicts {
  #waiting = []; // The first is under way.
  #given = [];
  #pressed = null; // The last verdict, unless an undo has come since.

  constructor(desk) {
    this.desk = desk;
    localStorage.unnamed ??= `unnamed ${crypto.randomUUID().slice(0, 6)}`; // All share the server's login.
    byId("who").title = `Your name, for the record. Without one you are "${localStorage.unnamed}".`;
    byId("who").value = localStorage.who ?? "";
    byId("who").oninput = ({ target }) => (localStorage.who = target.value);
    addEventListener("beforeunload", (event) => this.#waiting.some((step) => !step.isSaved) && event.preventDefault());
  }

  get #who() {
    return byId("who").value.trim() || localStorage.unnamed;
  }

  agree() {
    const label = !this.#waiting.length && this.desk.slide?.label, typed = label ? Object.entries(typedValues(label)) : [];
    if (typed.some(([column, value]) => value && value !== label.now[column])) return complain(new Error(HAS_TYPED));
    this.#judge("agree", (label) => ({ verdict: "agree", values: label.agreed }));
  }

  unfit() {
    this.#judge("unfit", () => ({ verdict: "unfit" }));
  }

  correct(values) {
    this.#judge(JSON.stringify(values), (label) => correction(label, values));
  }

  choose(key) {
    this.#judge(key, (label) => {
      const choice = choicesOf(label).find((one) => one.key === key);
      return choice ? correction(label, choice.values) : complain(new Error(`No class has the key ${key}, so nothing was recorded.`));
    });
  }

  // Without an id it is this page's last review, whose slide and comment then come back.
  undo(id) {
    const { desk } = this, { moves } = desk;
    document.activeElement.blur(); // Or Enter would press the button again.
    if (!id) leave({ quietly: true });
    this.#pressed = null;
    this.#inTurn({ isUndo: true, moves }, async (step) => {
      const own = id ? this.#given.find(({ review }) => review === id) : this.#given.at(-1);
      if (!id && !own) return toast("This page has nothing to undo. Earlier reviews are under Reviews.");
      await send("undo", { review: id ?? own.review, who: this.#who });
      step.isSaved = true;
      this.#given = this.#given.filter((one) => one !== own);
      toast("The review is undone.");
      if (!id) giveBack(own.item.ref, own.comment);
      const isShown = isSame(own?.item.ref, desk.slide?.ref) && own?.item.experiment === desk.slide?.prediction?.experiment;
      if (!id && !isShown && moves === desk.moves) {
        leave({ quietly: true });
        await desk.open(own.item);
      }
      // It is undone whatever happens here, but no verdict may follow on a label that is out of date.
      await desk.renew().catch((error) => {
        for (const one of this.#waiting.splice(1)) one.giveUp?.();
        complain(error);
      });
    });
  }

  // A verdict is for the slide that is shown. Straight after an undo, it is for the one that the undo brings back.
  #judge(name, verdictOn) {
    const { desk } = this, { moves, slide: seen } = desk, last = this.#waiting.at(-1);
    const followsUndo = last?.isUndo && last.moves === moves;
    document.activeElement.blur(); // Now, since the reviewer may be typing again by the time that it is saved.
    if (seen && last?.seen === seen && last.name === name) return; // Pressed again while it is saved.
    const before = this.#pressed, at = performance.now();
    this.#pressed = { seen, moves, at };
    // A quick viewer has opened the next slide between the two halves of a double press.
    if (before?.moves === moves && before.seen !== seen && at - before.at < DOUBLE_PRESS_MS) return complain(new Error(TOO_EARLY));
    const typed = followsUndo || !seen ? "" : take(), item = desk.list.current;
    this.#inTurn({ name, seen, giveUp: () => seen && giveBack(seen.ref, typed) }, async (step) => {
      const stayed = moves === desk.moves, slide = followsUndo ? stayed && desk.slide : seen;
      const isTooEarly = !slide || (stayed && slide !== desk.slide), verdict = !isTooEarly && verdictOn(slide.label);
      if (isTooEarly) complain(new Error(TOO_EARLY));
      if (!verdict) return step.giveUp();
      const comment = followsUndo ? take() : typed;
      step.giveUp = () => giveBack(slide.ref, comment);
      await this.#record(slide, { ...verdict, comment }, followsUndo ? desk.list.current : item, moves);
    });
  }

  async #record(seen, verdict, item, moves) {
    const { desk } = this, { ref, version, reviews } = seen, { experiment, model_version, predicted } = seen.prediction ?? {};
    const shown = { ...ref, version, experiment, model_version, predicted };
    const { review, said } = await send("reviews", { id: crypto.randomUUID(), who: this.#who, ...shown, ...verdict });
    this.#waiting[0].isSaved = true;
    this.#given.push({ review, item: { ...item, ref, experiment }, comment: verdict.comment });
    toast(`${nameOf(ref)}: ${said}`, { canUndo: true });
    try { // It is saved, so nothing that fails from here on is told as its failure.
      await desk.renew();
      const other = seen.reviews.find(({ id }) => id !== review && !reviews.some((known) => known.id === id));
      if (other) return toast(`${nameOf(ref)}: ${said} ${other.who} reviewed it meanwhile, and both reviews are kept.`, { canUndo: true });
      const next = moves === desk.moves && desk.slide === seen && desk.list.leadsOn && desk.list.nextWaiting();
      if (next) await desk.open(next);
    } catch (error) {
      complain(error);
    }
  }

  // What waits behind a failure is dropped: an undo that was meant for it would take an earlier review.
  async #inTurn(step, perform) {
    const waiting = this.#waiting;
    if (waiting.push(Object.assign(step, { perform })) > 1) return;
    for (; waiting.length; waiting.shift()) {
      try {
        await waiting[0].perform(waiting[0]);
      } catch (error) {
        const where = waiting[0].seen ? `${nameOf(waiting[0].seen.ref)}: ` : "";
        const rest = waiting.length > 1 ? " What you pressed after it was not done." : "";
        toast(where + error.message + rest, { isFault: true });
        for (const one of waiting.splice(0)) one.giveUp?.();
      }
      if (this.desk.slide) arriveAt(this.desk.slide.ref);
    }
  }
}

function correction(label, values) {
  const isAgreed = Object.entries(values).every(([column, value]) => label.agreed[column] === value);
  return { verdict: isAgreed ? "agree" : "correct", values };
}

// It may be saved although its answer is lost or is an error. Asking again tells which, and records nothing twice.
async function send(path, body) {
  try {
    return await post(path, body).catch(() => post(path, body));
  } catch (error) {
    const unknown = "It is not known whether that was saved: see under Reviews when it is back.";
    throw new Error(error.cause ? `${error.message} ${unknown}` : error.message);
  }
}
