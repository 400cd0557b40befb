// Text from the model only ever reaches the page through text nodes, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter((child) => child !== null));
  return node;
}

// The second click of a double click does nothing, even where another button has taken the first one's place.
export function button(label, action, className = "") {
  const node = Object.assign(element("button", className, label), { type: "button" });
  node.addEventListener("click", (event) => event.detail < 2 && action());
  return node;
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

export const note = (text, className = "") => element("li", `note ${className}`, text);
