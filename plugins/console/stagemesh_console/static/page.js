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

// This and `fill` take an element or its id.
export function write(target, text) {
  const element = typeof target === "string" ? byId(target) : target;
  if (element.textContent !== text) element.textContent = text;
}

// Changes only what differs. Replacing more would drop the user's selection, focus or click.
export function fill(target, children) {
  const element = typeof target === "string" ? byId(target) : target;
  const old = [...element.childNodes];
  for (const [index, child] of children.entries()) {
    if (old[index]) update(old[index], child);
    else element.append(child);
  }
  for (const child of old.slice(children.length)) child.remove();
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) {
    old.appendData(fresh.data.slice(old.length));
  } else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) old.replaceWith(fresh);
  else if (!old.matches("button")) fill(old, [...fresh.childNodes]); // a button sets its own label
}

// Copies `text` when the button is pressed. If the browser refuses, `shown` is left selected.
// `navigator.clipboard` is missing from a page that another machine serves over plain HTTP.
export function copy(button, text, shown) {
  const asText = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  getSelection().selectAllChildren(shown);
  document.addEventListener("copy", asText);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", asText);
  if (!copied) return;
  getSelection().empty();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// A press often turns a button into its opposite, so a double click or a held key is one press.
function ignoreRepeats(event) {
  if (!event.target.closest?.("button") || !(event.detail > 1 || (event.repeat && event.key === "Enter"))) return;
  event.preventDefault();
  event.stopPropagation();
}
for (const type of ["click", "keydown"]) addEventListener(type, ignoreRepeats, { capture: true });

export const nodesOf = (status) => new Map([status.node, ...status.peers].map((node) => [node.id, node]));

// Every node's part in these stages, in order, each with its stage.
export const sharesOf = (stages) => stages.flatMap((stage) => stage.shares.map((share) => ({ ...share, stage })));

export const listed = (names) => new Intl.ListFormat("en-GB").format(names);

export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// It counts bytes, unless `amount` says how far it is.
export function progressBar({ what, done, total, amount }) {
  const bar = html("progress", "");
  if (total) Object.assign(bar, { max: total, value: done });
  amount ??= total ? `${percent(done, total)} of ${size(total)}` : done && size(done);
  return html("label", "transfer", what, amount && `: ${amount}`, bar);
}

// Throws in plain words, where the browser would say "Failed to fetch".
export function unanswered(error) {
  if (error?.name === "AbortError") throw error;
  throw new Error("The node does not answer. It may have stopped. Try again when it is back.");
}

export async function call(path, { key = sessionStorage.getItem("key"), ...options }) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(unanswered);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The node answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: error?.code });
}

// A call as the operator, with the admin key if the tab holds one beside its own.
export async function operate(path, options) {
  try {
    return await call(path, { key: sessionStorage.getItem("operator") ?? undefined, ...options });
  } catch (error) {
    if ([401, 403].includes(error.status)) sessionStorage.removeItem("operator");
    throw error;
  }
}
