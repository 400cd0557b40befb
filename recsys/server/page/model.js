// The model's tab.

import { $, element } from "./elements.js";

const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", String(cell))));
const inWords = (time) => (time ? new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" }) : null);

export function showHealth(health, model) {
  const lines = {
    status: [health.status, health.problem].filter(Boolean).join(": "),
    version: health.model,
    trained: inWords(model.trained),
    "last changed": inWords(model.changed),
    "latest event": health.latest_event,
    "live events": health.live_events,
  };
  $("health").replaceChildren(...Object.entries(lines).filter(([, value]) => (value ?? null) !== null).map((line) => row("td", line)));
}

export function showVerdict(model) {
  const users = model.results[0]?.users.toLocaleString();
  $("conclusion").textContent = model.conclusion;
  $("window").textContent = model.window ? `At training, ${users} users were judged on ${model.window}, which the model had not seen.` : "";
  const results = model.results.map((result) => row("td", [result.recommender, result.ndcg.toFixed(4), result.recall.toFixed(4), result.standing]));
  $("results").replaceChildren(...(results.length ? [row("th", ["", "NDCG@10", "Recall", "We are"]), ...results] : []));
  $("facts").replaceChildren(...model.facts.map((fact) => row("td", fact)));
}
