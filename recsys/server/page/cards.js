// An item with its picture, its columns and what can be done with it.

import { add, current, go } from "./address.js";
import { button, element } from "./elements.js";
import { ask } from "./server.js";

const SOURCES = {
  tower: "matches their taste",
  covisitation: "often follows their items",
  content: "its description suits them",
  repeat: "they took it before",
  reminder: "they showed interest in it",
  together: "taken together",
  explore: "little known, on trial",
  given: null,
};

function picture(item, mark) {
  const tile = element("span", "picture", String(mark ?? [...(item.title ?? item.item_id)][0]));
  if (!/^(https?:\/\/|data:image\/)/i.test(item.image ?? "")) return tile;
  const image = Object.assign(element("img", "picture"), { alt: "", loading: "lazy", src: item.image });
  image.addEventListener("error", () => image.replaceWith(tile));
  return image;
}

export function card(item, details = [], actions = []) {
  const name = button(item.title ?? item.item_id, () => go({ shelf: "product", item: item.item_id }), "name");
  const columns = Object.entries(item.columns ?? {}).map(([column, value]) => `${column}: ${value}`);
  const facts = element("div", "facts", [...(item.title ? [item.item_id] : []), ...columns].join(" · "));
  const text = element("div", "text", name, facts, ...details.filter(Boolean).map((line) => element("div", "detail", line)));
  const row = element("li", "", picture(item, item.rank), text, element("div", "actions", ...actions));
  row.dataset.item = item.item_id;
  return row;
}

export const toHistory = (item) => button("To history", () => add("added", item.item_id));
export const toCart = (item) => button("To cart", () => add("cart", item.item_id, { shelf: "cart" }));

export function pinning(item) {
  const taken = current().pin.map((pin) => Number(pin.split(":").at(-1)));
  const free = [...Array(taken.length + 2).keys()].find((rank) => rank > 0 && !taken.includes(rank));
  const isPinned = current().pin.some((pin) => pin.slice(0, pin.lastIndexOf(":")) === item.item_id);
  return isPinned ? null : button("Pin", () => add("pin", `${item.item_id}:${free}`));
}

// Each row, with its item's title, picture and columns.
export async function described(rows) {
  if (!rows.length) return rows;
  const { items } = await ask("explore/cards", { item_ids: rows.map((row) => row.item_id) });
  return rows.map((row, at) => ({ ...items[at], ...row }));
}

export function why(item) {
  const [source, ...marks] = item.source.split("+");
  const origin = [source in SOURCES ? SOURCES[source] : source, marks.includes("new_item") ? "new item" : null];
  const moves = (item.moves ?? []).map(({ text }) => text);
  const reasons = (item.reasons ?? []).map(({ text }) => `${text}.`).join(" ");
  return [reasons, element("span", "moves", [origin.filter(Boolean).join(", "), ...moves].filter(Boolean).join(" · "))];
}
