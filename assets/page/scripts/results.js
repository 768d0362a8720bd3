// Hides each result whose inputs have changed since it was computed. See tabs/components/results.py.

const current = new Map(); // a widget's id → its value
const hiding = new Map(); // a result's name → the rule that hides it
// A style sheet holds also for elements that Gradio makes later, or makes again.
const sheet = document.head.appendChild(document.createElement("style"));
let failedComparisons = 0;

/** Gradio has several values for an empty field. */
const comparable = (value) => JSON.stringify(value === null || value.length === 0 ? "" : value);

/** Returns a new number if the result is outdated, and otherwise an update that changes nothing. */
window.compareResult = ({ name, keepsSpace, ids }, stamp, values) => {
  ids.forEach((id, place) => current.set(String(id), values[place]));
  const stamped = stamp ? JSON.parse(stamp).values : {};
  const differs = ([id, value]) => current.has(id) && comparable(value) !== comparable(current.get(id));
  const outdated = !stamped || Object.entries(stamped).some(differs);

  const rule = keepsSpace ? `.${name}, .${name} * { visibility: hidden !important; }` : `#tabs .${name} { display: none !important; }`;
  outdated ? hiding.set(name, rule) : hiding.delete(name);
  const rules = [...hiding.values()].join("\n");
  if (sheet.textContent !== rules) sheet.textContent = rules;
  return outdated ? String(++failedComparisons) : { __type__: "update" };
};
