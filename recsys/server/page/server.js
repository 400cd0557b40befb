// Asking the server, and showing its answers in order.

import { $, note } from "./elements.js";

const KEY = "recsys-api-key";
const IDS = ["item_id", "user_id"];
const latest = new Map();

export const keepKey = (key) => sessionStorage.setItem(KEY, key);

export async function send(path, body) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${sessionStorage.getItem(KEY) ?? ""}` };
  const response = await fetch(path, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (!response.headers.get("content-type")?.includes("json")) throw new Error(`The server failed (${response.status}).`);
  // A JavaScript number would round an id above 2^53.
  const answer = JSON.parse(await response.text(), (name, value, raw) =>
    IDS.includes(name) && typeof value === "number" ? (raw?.source ?? String(value)) : value,
  );
  return { status: response.status, answer };
}

export async function ask(path, body) {
  const { status, answer } = await send(path, body);
  $("sign-in").hidden = status !== 401;
  if (status !== 200) throw new Error(status === 401 ? "This server needs its API key." : answer.error);
  return answer;
}

export const lookUp = (what, query) => ask(`explore/${what}?${new URLSearchParams(query)}`);

// Fills a list with the nodes that `load` gives. What it held goes at once, and only the latest question's answer is shown.
export async function fill(place, question, load) {
  const list = $(place);
  const mine = { question: JSON.stringify(question) };
  if (latest.get(place)?.question === mine.question) return;
  latest.set(place, mine);
  list.replaceChildren(note("Loading…"));
  list.ariaBusy = true;
  const isLatest = () => latest.get(place) === mine;
  const nodes = await load(isLatest).catch((error) => {
    mine.question = null;
    return [note(error.message, "error")];
  });
  if (!isLatest()) return;
  list.replaceChildren(...nodes);
  list.ariaBusy = false;
}

export const forgetAnswers = () => latest.clear();
