// Starts the page, and keeps it on the model that is being served.

import { current, go } from "./address.js";
import { $, onSubmit } from "./elements.js";
import { showHealth, showVerdict } from "./model.js";
import { useColumns } from "./rules.js";
import { ask, forgetAnswers, keepKey, lookUp, send } from "./server.js";
import { showShop } from "./shop.js";

const MILLISECONDS_BETWEEN_LOOKS = 2000;
let model = null;

function show() {
  if (!model) return;
  const view = current();
  if (view.view === "user" && !view.user) return go({ user: model.example_user }, { replace: true });
  for (const tab of document.querySelectorAll("[data-view]")) tab.ariaCurrent = tab.dataset.view === view.view;
  $("who").hidden = view.view !== "user";
  $("about").hidden = view.view !== "model";
  $("shop").hidden = view.view === "model";
  if (view.view !== "model") showShop(view);
}

function say(words) {
  $("status").textContent = words;
  $("status").className = "error";
}

async function look() {
  try {
    const { answer: health } = await send("health");
    if (!model || health.model !== model.model) {
      model = await ask("explore/model");
      useColumns(model.columns);
      showVerdict(model);
      forgetAnswers();
      show();
    }
    showHealth(health, model);
    say(health.problem ?? "");
  } catch (error) {
    say(error.message);
  }
}

async function watch() {
  if (!document.hidden || !model) await look();
  setTimeout(watch, MILLISECONDS_BETWEEN_LOOKS);
}

addEventListener("popstate", show);
for (const tab of document.querySelectorAll("nav [data-view], nav [data-shelf]")) {
  tab.addEventListener("click", () => go({ ...tab.dataset }));
}
onSubmit($("who"), () => {
  forgetAnswers();
  go({ user: $("user").value.trim(), added: [], historyPage: 0 });
});
onSubmit($("sign-in"), () => {
  keepKey($("key").value.trim());
  look();
});
$("search").addEventListener("input", () => go({ search: $("search").value.trim() }, { replace: true }));
$("user").addEventListener("input", async () => {
  const prefix = $("user").value.trim();
  const { users } = await lookUp("users", { prefix }).catch(() => ({ users: [] }));
  if (prefix === $("user").value.trim()) $("users").replaceChildren(...users.map((id) => new Option(id)));
});
watch();
