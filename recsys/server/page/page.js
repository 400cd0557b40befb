// Text from the model only ever reaches the page through text nodes, never as markup.

const $ = (id) => document.getElementById(id);
const state = { view: "user", basket: [], latest: {} };
const SOURCES = {
  tower: "matches their taste",
  covisitation: "often follows their items",
  trending: "trending",
  popular: "popular",
  repeat: "they took it before",
  reminder: "they showed interest in it",
};

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter((child) => child !== null));
  return node;
}

function say(text, isError = false) {
  $("message").textContent = text;
  $("message").classList.toggle("error", isError);
}

async function ask(path, body) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.key ?? ""}` };
  const response = await fetch(path, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) });
  // A JavaScript number would round an id above 2^53.
  const answer = JSON.parse(await response.text(), (name, value, raw) =>
    name === "item_id" && typeof value === "number" ? (raw?.source ?? String(value)) : value,
  );
  $("sign-in").hidden = response.status !== 401;
  if (!response.ok) throw new Error(response.status === 401 ? "This server needs its API key." : answer.error);
  return answer;
}

// Shows the answer, unless a later question for the same place has been asked since.
async function show(place, question, render) {
  const mine = (state.latest[place] = {});
  try {
    const answer = await question;
    if (state.latest[place] === mine) render(answer);
  } catch (error) {
    if (state.latest[place] !== mine) return;
    say(error.message, true);
    $(place).replaceChildren();
  }
}

function button(label, action) {
  const node = element("button", "", label);
  node.addEventListener("click", (event) => {
    event.stopPropagation();
    action();
  });
  return node;
}

function picture(item, mark) {
  const tile = element("span", "picture", String(mark ?? [...(item.title ?? item.item_id)][0]));
  if (!/^(https?:\/\/|data:image\/)/i.test(item.image ?? "")) return tile;
  const image = Object.assign(element("img", "picture"), { alt: "", loading: "lazy", src: item.image });
  image.addEventListener("error", () => image.replaceWith(tile));
  return image;
}

function card(item, details, action) {
  const lines = details.filter(Boolean).map((line) => element("div", "detail", line));
  const text = element("div", "text", element("div", "name", item.title ?? item.item_id), ...lines);
  const row = element("li", "", picture(item, item.rank), text, button("Similar", () => openSimilar(item)));
  row.dataset.item = item.item_id;
  if (action) {
    row.append(button(action.label, action.run));
    row.classList.toggle("clickable", action.label === "Add");
    if (action.label === "Add") row.addEventListener("click", action.run);
  }
  return row;
}

function fill(place, cards, ifNone) {
  $(place).replaceChildren(...(cards.length ? cards : [element("li", "empty", ifNone)]));
}

function adding(item) {
  const run = () => {
    state.basket.push({ item_id: item.item_id, title: item.title, image: item.image });
    refresh();
  };
  return state.view === "visitor" ? { label: "Add", run } : null;
}

function rules() {
  const where = $("where").value.split(";").map((text) => text.trim()).filter(Boolean);
  return { where, max_per: $("cap-column").value ? { [$("cap-column").value]: Number($("cap").value) } : null };
}

function recommendation(item) {
  const [source, ...marks] = item.source.split("+");
  const moved = item.retrieval_rank === item.rank ? null : `${item.rank} after re-ranking, ${item.retrieval_rank} before`;
  const facts = [item.title ? item.item_id : null, SOURCES[source] ?? source, marks.includes("new_item") ? "new item" : null, moved];
  const causes = (label, sign) => {
    const reasons = item.reasons.filter(({ effect }) => Math.sign(effect) === sign);
    const names = reasons.map(({ kind, title, name, effect }) => `${kind === "item" ? (title ?? name) : `their ${name}`} (${effect.toFixed(2)})`);
    return names.length ? `${label} ${names.join(", ")}` : null;
  };
  return card(item, [facts.filter(Boolean).join(" · "), causes("Because of", 1), causes("Despite", -1)], adding(item));
}

function refresh() {
  const isVisitor = state.view === "visitor";
  const user = $("user").value.trim();
  const who = isVisitor ? { history: state.basket.map((item) => item.item_id) } : { user_id: user || null };
  show("recommended", ask("recommend", { ...who, ...rules(), rerank: $("rerank").checked, explain: true }), (answer) => {
    say(answer.notes.join("\n"));
    fill("recommended", answer.items.map(recommendation), "No item passes these rules.");
  });
  if (isVisitor || !user) {
    state.latest.history = null;
    $("history-title").textContent = "History";
    const removing = (at) => ({ label: "Remove", run: () => (state.basket.splice(at, 1), refresh()) });
    const cards = isVisitor ? state.basket.map((item, at) => card(item, [], removing(at))).reverse() : [];
    fill("history", cards, isVisitor ? "Click items to build a history." : "Type a user's id.");
    return;
  }
  show("history", ask(`explore/history?${new URLSearchParams({ user })}`), (answer) => {
    $("history-title").textContent = `History (${answer.events.toLocaleString()} events)`;
    const cards = answer.items.map((item) => card(item, [[item.time, item.liked ? null : "not a like"].filter(Boolean).join(" · ")]));
    fill("history", cards, answer.known ? "This user has no events." : "The model does not know this user.");
  });
}

function search() {
  show("catalogue", ask(`explore/items?${new URLSearchParams({ words: $("search").value.trim() })}`), (answer) =>
    fill("catalogue", answer.items.map((item) => card(item, [], adding(item))), "No item matches."),
  );
}

function openSimilar(item) {
  show("similar-items", ask("similar", { item_id: item.item_id, ...rules() }), (answer) => {
    $("similar-title").textContent = `Similar to ${item.title ?? item.item_id}`;
    const cards = answer.items.map((near) => card(near, [`similarity ${near.score.toFixed(2)}`], adding(near)));
    fill("similar-items", cards, "No item passes these rules.");
    if (!$("similar").open) $("similar").showModal();
  });
}

function open(view) {
  state.view = view;
  for (const tab of document.querySelectorAll("nav button")) tab.setAttribute("aria-current", tab.dataset.view === view);
  for (const part of document.querySelectorAll("[data-for]")) part.hidden = part.dataset.for !== view;
  $("about").hidden = view !== "model";
  $("lists").hidden = $("rules").hidden = view === "model";
  say("");
  if (view === "visitor") search();
  if (view !== "model") refresh();
}

function describe(model) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  $("conclusion").textContent = model.conclusion;
  $("window").textContent = model.window ? `Judged on ${model.window}, which the model had not seen.` : "";
  const results = model.results.map((result) => row("td", [result.recommender, result.ndcg.toFixed(4), result.recall.toFixed(4), result.standing]));
  $("results").replaceChildren(...(results.length ? [row("th", ["", "NDCG@10", "Recall", "We are"]), ...results] : []));
  $("facts").replaceChildren(...model.facts.map((fact) => row("td", fact)));
  const named = (...types) => Object.keys(model.columns).filter((name) => types.includes(model.columns[name]));
  $("cap-column").replaceChildren($("cap-column").firstChild, ...named("category", "list").map((name) => new Option(name)));
  if (named("number").length) $("where").placeholder = `such as ${named("number")[0]}<20, with ; between conditions`;
  $("user").value ||= model.example_user;
  open(state.view);
}

const start = () => show("facts", ask("explore/model"), describe);

for (const tab of document.querySelectorAll("nav button")) tab.addEventListener("click", () => open(tab.dataset.view));
$("rules").addEventListener("change", refresh);
$("rules").addEventListener("submit", (event) => (event.preventDefault(), refresh()));
$("search").addEventListener("input", search);
$("user").addEventListener("input", () =>
  show("users", ask(`explore/users?${new URLSearchParams({ prefix: $("user").value.trim() })}`), (answer) =>
    $("users").replaceChildren(...answer.users.map((id) => new Option(id))),
  ),
);
$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.key = $("key").value.trim();
  start();
});
start();
