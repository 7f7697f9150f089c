// Calls to the node, and building the page. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function html(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function write(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// Replacing what has not changed would drop the user's selection.
export function fill(id, children) {
  const element = byId(id);
  const same = (child, index) => child.isEqualNode(element.children[index]);
  if (children.length !== element.children.length || !children.every(same)) {
    element.replaceChildren(...children);
  }
}

export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export async function call(path, options) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(`console/${path}`, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `The node answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}
