// The address holds all of the view, so Back, reload and a shared link work. The server never sees that part of it.

const LISTS = ["added", "cart", "where", "boost", "pin", "cap"];
const DEFAULTS = {
  view: "user",
  user: "",
  shelf: "home",
  item: "",
  search: "",
  value: "",
  diversity: "0",
  explore: "0",
  rerank: "true",
  page: "0",
  historyPage: "0",
};

export function current() {
  const given = new URLSearchParams(location.hash.slice(1));
  const single = Object.entries(DEFAULTS).map(([name, usual]) => [name, given.get(name) ?? usual]);
  return Object.fromEntries([...single, ...LISTS.map((name) => [name, given.getAll(name)])]);
}

// A change goes back to a list's first page, unless it names one.
export function go(changes, { replace = false } = {}) {
  const parts = Object.entries({ ...current(), page: 0, ...changes }).flatMap(([name, value]) =>
    [value].flat().filter((entry) => String(entry) !== DEFAULTS[name]).map((entry) => [name, entry]),
  );
  const address = `#${new URLSearchParams(parts)}`;
  if (address !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"](null, "", address);
  dispatchEvent(new Event("popstate"));
}

export const add = (name, entry, more = {}) => go({ [name]: [...new Set([...current()[name], entry])], ...more });
export const remove = (name, entry) => go({ [name]: current()[name].filter((other) => other !== entry) });
