// The words beside the slide: its prediction, warnings, label and reviews.

import { byId, element, isSame, nameOf } from "./page.js";

const DISPUTED = "Its reviewers disagree. Unfit counts, or else the last correction. Undo one to settle it.";
const ROMAN = ["I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"];
const drawn = new Map();

// A part is drawn again only if it has changed, so that an open drop-down or a half-typed number stays.
export function showPanel(slide, verdicts, { isAfresh = false } = {}) {
  const { ref, experiments, prediction, label, reviews } = slide;
  const parts = [
    [showExperiments, [experiments, prediction?.experiment]],
    [showPrediction, slide],
    [showLabel, [ref, label]],
    [showReviews, [ref, reviews]],
  ];
  if (isAfresh) drawn.clear();
  for (const [show, facts] of parts) {
    if (drawn.get(show) !== JSON.stringify(facts)) show(slide, verdicts);
    drawn.set(show, JSON.stringify(facts));
  }
}

function showExperiments({ experiments, prediction }) {
  byId("experiment").replaceChildren(...experiments.map((name) => new Option(name, name, false, name === prediction.experiment)));
  byId("experiment").hidden = !experiments.length;
}

function showPrediction({ ref, case_id, prediction, warnings, marks, is_disputed }) {
  document.title = nameOf(ref);
  byId("holder").textContent = `${ref.cohort ?? ref.inbox} /`;
  byId("title").textContent = ref.slide;
  byId("patient").textContent = case_id ? `Case ${case_id}` : "";
  byId("predicted").textContent = prediction?.predicted ?? "None";
  byId("basis").textContent = prediction?.basis ?? (ref.inbox ? "It has not been scored yet." : "No experiment uses it.");
  byId("probabilities").replaceChildren(...Object.entries(prediction?.probabilities ?? {}).flatMap(probabilityRow));
  byId("marks").replaceChildren(...Object.entries(marks).map(markItem));
  const doubts = [prediction?.warning, ...warnings, is_disputed && DISPUTED].filter(Boolean);
  byId("warnings").replaceChildren(...doubts.map((text) => element("p", { className: "warning" }, text)));
}

function showLabel({ ref, label }, verdicts) {
  const overridden = label.in_sheet !== label.in_words && element("small", {}, ` The sheet has ${label.in_sheet ?? "none"}.`);
  byId("label").replaceChildren(element("span", {}, "Label: ", element("b", {}, label.in_words ?? "none"), overridden));
  const [agreed] = Object.values(label.agreed);
  byId("agree").firstElementChild.textContent =
    label.in_words ? "Agree with the label" : agreed ? `Agree with the model: ${agreed}` : "Agree: nothing is amiss";
  const form = byId("correction"), choices = choicesOf(label);
  const buttons = choices.filter(({ name }) => name !== agreed).map((choice) => choiceButton(choice, verdicts));
  form.replaceChildren(...(choices.length ? buttons : fields(label)));
  form.className = choices.length ? "" : "typed";
  form.onsubmit = (event) => {
    event.preventDefault();
    verdicts.correct(typedValues(label));
  };
  byId("reach").textContent = reach(ref, label);
}

function showReviews({ ref, reviews }, verdicts) {
  byId("reviews").replaceChildren(...reviews.map((review) => reviewItem(review, ref, verdicts)));
}

export const typedValues = ({ fields }) =>
  Object.fromEntries([...new FormData(byId("correction")).values()].map((typed, at) => [fields[at].column, typed.trim()]));

// A grade has its own number for a key, so that 3 never gives G4. Other classes take the digits that no name holds.
export function choicesOf({ fields }) {
  const names = (fields.length === 1 && fields[0].choices) || [], numbers = names.map(numbersIn), held = numbers.flat();
  const free = [..."123456789"].filter((digit) => !held.includes(digit));
  return names.map((name, at) => {
    const [own, other] = numbers[at], isOwn = own?.length === 1 && !other && held.indexOf(own) === held.lastIndexOf(own);
    return { name, key: isOwn ? own : free.shift(), values: { [fields[0].column]: name } };
  });
}

function numbersIn(name) {
  const found = name.match(/\d+(\.\d+)?|(?<![A-Za-z])[IVX]+(?=[A-Ca-c]?\b)/g) ?? [];
  return found.map((number) => String(ROMAN.indexOf(number) + 1 || Number(number)));
}

function markItem([kind, meaning]) {
  return element("li", {}, element("b", {}, `Marked: ${kind}`), meaning);
}

function probabilityRow([name, value]) {
  return [element("span", {}, name), element("progress", { value }), element("span", {}, value.toFixed(2))];
}

function choiceButton({ name, key, values }, verdicts) {
  const words = element("span", {}, "Correct to ", element("b", {}, name));
  return element("button", { type: "button", onclick: () => verdicts.correct(values) }, words, key && element("kbd", {}, key));
}

function fields(label) {
  const inputs = label.fields.map(({ column, choices }) => {
    const options = choices?.map((choice) => new Option(choice, choice));
    const input = options ? element("select", {}, ...options) : element("input", { inputMode: "decimal", autocomplete: "off" });
    return element("label", {}, column, Object.assign(input, { name: `of ${column}`, value: label.now[column] ?? "", required: true }));
  });
  return [...inputs, element("button", {}, element("span", {}, "Correct"), element("kbd", {}, "C"))];
}

function reach(ref, { row, is_of_patient }) {
  if (!row) return "No cohort lists this scan, so its review changes no training.";
  const whose = is_of_patient ? "all this patient's slides" : ref.inbox && nameOf(row);
  return whose ? `A correction counts for ${whose}.` : "";
}

export function signatureOf({ who, at, experiment }) {
  return [who, new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }), experiment].filter(Boolean).join(", ");
}

function reviewItem(review, shown, verdicts) {
  const { id, ref, slide, verdict, said, comment } = review, where = isSame(ref, shown) ? "" : `, on ${ref ? nameOf(ref) : slide}`;
  const words = element("div", {}, element("small", {}, signatureOf(review), where), said, comment && element("q", {}, comment));
  return element("li", { className: verdict }, words, element("button", { onclick: () => verdicts.undo(id) }, "Undo"));
}
