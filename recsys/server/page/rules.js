// Rules, built from the items' real columns and values.

import { add, current, go, remove } from "./address.js";
import { $, button, element, onSubmit } from "./elements.js";

const ORDERINGS = ["<", "<=", "=", ">=", ">", "!="];
const OPERATORS = { number: ORDERINGS, date: ORDERINGS, text: ["has", "not has"], list: ["has", "not has"] };
const LABELS = { where: "only", boost: "boost", cap: "limit", pin: "pin" };
let columns = {};

const options = (names) => names.map((name) => new Option(name, name));

function offer(select, entries) {
  const chosen = select.value;
  select.replaceChildren(...entries);
  if (entries.some((entry) => entry.value === chosen)) select.value = chosen;
}

function showBuilder() {
  const kind = $("rule-kind").value;
  const fits = (name) => kind !== "cap" || ["category", "list"].includes(columns[name].type);
  offer($("rule-column"), options(Object.keys(columns).filter(fits)));
  const column = columns[$("rule-column").value];
  offer($("rule-operator"), options(OPERATORS[column?.type] ?? ["=", "!="]));
  $("rule-values").replaceChildren(...options(column?.values ?? []));
  $("rule-value").placeholder = column?.values[0] ?? "";
  $("rule-operator").hidden = $("rule-value").hidden = $("rule-value").disabled = kind === "cap";
  $("rule-amount").hidden = $("amount").disabled = kind === "where";
  $("rule-amount").firstChild.textContent = kind === "cap" ? "at most" : "times";
  Object.assign($("amount"), kind === "cap" ? { min: 1, step: 1 } : { min: 0.001, step: "any" });
}

function addRule() {
  const [kind, column, operator, value, amount] = ["rule-kind", "rule-column", "rule-operator", "rule-value", "amount"].map(
    (id) => $(id).value.trim(),
  );
  const condition = `${column} ${operator} ${/^[\w.-]+$/.test(value) ? value : `"${value}"`}`;
  if (kind === "cap") go({ cap: [...current().cap.filter((cap) => capOf(cap)[0] !== column), `${column}=${amount}`] });
  else add(kind, kind === "boost" ? `${condition}:${amount}` : condition);
}

function capOf(text) {
  const at = text.lastIndexOf("=");
  return [text.slice(0, at), Number(text.slice(at + 1))];
}

export function useColumns(described) {
  columns = described;
  const numbers = Object.keys(columns).filter((name) => columns[name].type === "number");
  const values = numbers.map((name) => new Option(`chance × ${name}`, name));
  $("settings").elements.value.replaceChildren(new Option("chance", ""), ...values);
  $("new-rule").hidden = !Object.keys(columns).length;
  showBuilder();
}

export function showRules(view) {
  const chip = (label, lift) => element("li", "", label, Object.assign(button("×", lift), { ariaLabel: `Remove ${label}` }));
  const listed = Object.entries(LABELS).flatMap(([kind, label]) =>
    view[kind].map((rule) => chip(`${label} ${rule}`, () => remove(kind, rule))),
  );
  const { value, diversity, explore, rerank } = $("settings").elements;
  const settings = Object.entries({ value: "", diversity: "0", explore: "0", rerank: "true" })
    .filter(([name, usual]) => view[name] !== usual)
    .map(([name, usual]) => chip(`${name} ${view[name]}`, () => go({ [name]: usual })));
  $("chips").replaceChildren(...listed, ...settings);
  [value.value, diversity.value, explore.value] = [view.value, view.diversity, view.explore];
  rerank.checked = view.rerank === "true";
}

// What reorders a list, and what also chooses its items, as the API takes them. Null keeps a standing rule.
export const steering = (view) => ({
  boost: view.boost,
  pin: view.pin,
  value: view.value || null,
  diversity: Number(view.diversity) || null,
});
export const allRules = (view) => ({
  ...steering(view),
  where: view.where,
  max_per: Object.fromEntries(view.cap.map(capOf)),
  explore: Number(view.explore) || null,
});

for (const id of ["rule-kind", "rule-column"]) $(id).addEventListener("change", showBuilder);
onSubmit($("new-rule"), addRule);
$("settings").addEventListener("change", ({ target }) =>
  go({ [target.name]: target.type === "checkbox" ? target.checked : target.value }),
);
