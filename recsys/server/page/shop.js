// A person's history, the catalogue, and the shelves that they would see.

import { go, remove } from "./address.js";
import { card, described, pinning, toCart, toHistory, why } from "./cards.js";
import { $, button, element, note } from "./elements.js";
import { allRules, showRules, steering } from "./rules.js";
import { ask, fill, lookUp } from "./server.js";

const PER_PAGE = 10;
const CATALOGUE_MATCHES = 12;
const CATEGORY_ITEMS = 200;
const TITLES = {
  home: "Recommended",
  product: "Goes with it",
  cart: "Goes with this cart",
  category: "The items that match the search and the rules, in this person's order",
};

const orElse = (nodes, words) => (nodes.length ? nodes : [note(words)]);

function showPages(place, name, view, hasMore) {
  const page = Number(view[name]);
  const turn = (label, step) => button(label, () => go({ page: view.page, [name]: page + step }));
  const buttons = [page > 0 && turn("Previous", -1), hasMore && turn("Next", 1)].filter(Boolean);
  $(place).replaceChildren(...buttons, buttons.length ? `Page ${page + 1}` : "");
}

function showOwn(place, ids, mark, action) {
  fill(place, [ids, mark], async () =>
    (await described(ids.map((item_id) => ({ item_id })))).map((item) => {
      const row = card(item, [mark], [action(item)]);
      row.classList.add("own");
      return row;
    }),
  );
}

function showHistory(view, user) {
  const removing = (item) => button("Remove", () => remove("added", item.item_id));
  showOwn("added", view.added.toReversed(), "added here, and not stored", removing);
  fill("history", [user, view.historyPage], async (isLatest) => {
    $("history-title").textContent = "History";
    $("history-pages").replaceChildren();
    if (user === null) return [note("Add items from the catalogue.")];
    const offset = view.historyPage * PER_PAGE;
    const answer = await lookUp("history", { user, offset, count: PER_PAGE });
    if (isLatest()) {
      $("history-title").textContent = `History (${answer.events.toLocaleString()} events)`;
      showPages("history-pages", "historyPage", view, offset + PER_PAGE < answer.events);
    }
    const when = (event) => [event.kind, event.time, event.pending && "pending: the next update adds it"];
    const cards = answer.items.map((event) => card(event, [when(event).filter(Boolean).join(" · ")]));
    return orElse(cards, answer.known ? "This user has no events." : "The model does not know this user.");
  });
}

function listed(answer, rows, details) {
  const cards = rows.map((item) => card(item, details(item), [pinning(item), toCart(item)]));
  return [...answer.notes.map((words) => note(words)), ...orElse(cards, "No item passes these rules.")];
}

async function askForShelf(view, person) {
  const offset = view.page * PER_PAGE;
  const rerank = view.rerank === "true";
  const rules = { ...person, ...allRules(view), k: PER_PAGE, offset };
  if (view.shelf === "home") return ask("recommend", { ...rules, rerank, explain: offset + PER_PAGE <= 200 });
  if (view.shelf !== "category") return ask("related", { ...rules, item_ids: chosen(view) });
  const matches = await ask("explore/items", { words: view.search, where: view.where, count: CATEGORY_ITEMS });
  return ask("rank", { ...person, ...steering(view), rerank, offset, item_ids: matches.items.map((item) => item.item_id) });
}

const chosen = (view) => ({ product: view.item ? [view.item] : [], cart: view.cart })[view.shelf] ?? [];

function showShelf(view, person) {
  const isCart = view.shelf === "cart";
  const action = (item) => (isCart ? button("Remove", () => remove("cart", item.item_id)) : toCart(item));
  showOwn("chosen", chosen(view), isCart ? "in the cart" : null, action);
  $("shelf-title").textContent = TITLES[view.shelf];
  const search = view.shelf === "category" ? view.search : null;
  fill("shelf", [view.shelf, view.page, view.rerank, search, chosen(view), person, allRules(view)], async (isLatest) => {
    $("shelf-pages").replaceChildren();
    if (["product", "cart"].includes(view.shelf) && !chosen(view).length) {
      return [note(isCart ? "Put any item in the cart." : "Click any item's title.")];
    }
    const answer = await askForShelf(view, person);
    const rows = await described(answer.items.slice(0, PER_PAGE));
    if (isLatest()) showPages("shelf-pages", "page", view, rows.length === PER_PAGE);
    return listed(answer, rows, why);
  });
}

function showProduct(view) {
  const request = { item_id: view.item, ...allRules(view), k: 5 };
  fill("similar", request, async () => {
    const answer = await ask("similar", request);
    return listed(answer, await described(answer.items), () => []);
  });
  fill("audience", view.item, async () => {
    const { items } = await ask("audience", { item_id: view.item, k: 5 });
    const percent = (chance) => chance.toLocaleString(undefined, { style: "percent", maximumSignificantDigits: 2 });
    const rows = items.map(({ user_id, score }) => {
      const name = button(`User ${user_id}`, () => go({ view: "user", user: user_id, added: [], historyPage: 0 }), "name");
      return element("li", "", element("div", "text", name), `a chance of ${percent(score)}`);
    });
    return orElse(rows, "Nobody is left to take it.");
  });
}

export function showShop(view) {
  const user = view.view === "user" && view.user ? view.user : null;
  for (const tab of document.querySelectorAll("[data-shelf]")) tab.ariaCurrent = tab.dataset.shelf === view.shelf;
  for (const name of ["user", "search"]) if ($(name).value.trim() !== view[name]) $(name).value = view[name];
  showRules(view);
  showHistory(view, user);
  showShelf(view, { user_id: user, history: view.added });
  $("about-product").hidden = view.shelf !== "product" || !view.item;
  if (!$("about-product").hidden) showProduct(view);
  fill("catalogue", [view.search, view.pin], async () => {
    const { items } = await ask("explore/items", { words: view.search, count: CATALOGUE_MATCHES });
    return orElse(items.map((item) => card(item, [], [toHistory(item), toCart(item), pinning(item)])), "No item matches.");
  });
}
