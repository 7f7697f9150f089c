// A model's text as elements. HTML in it stays text, and an image is only a link.

import { html } from "./page.js";
import "./vendor/dompurify.js";
import { Marked } from "./vendor/marked.js";

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    // Small models leave the fences out, and a paragraph would lose the code's indentation.
    paragraph({ raw }) {
      return /\n( {4}|\t)/.test(raw) && this.code({ text: raw });
    },
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", text: token.text || token.href }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const SAFE = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "href", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  RETURN_DOM_FRAGMENT: true,
};

// Markdown only takes characters away, so each rendered line is found further on in the source.
function markDrafts(fragment, source, drafts) {
  const walker = document.createTreeWalker(fragment, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) if (walker.currentNode.data.trim()) nodes.push(walker.currentNode);
  let cursor = 0;
  for (const node of nodes) {
    const pieces = [];
    for (const line of node.data.split(/(\n)/)) {
      const start = line.trim() ? source.indexOf(line, cursor) : -1;
      let done = 0;
      if (start >= 0) {
        cursor = start + line.length;
        for (const [from, to] of drafts.filter(([from, to]) => from < cursor && to > start)) {
          const begin = Math.max(from - start, 0);
          pieces.push(line.slice(done, begin), html("mark", "", line.slice(begin, to - start)));
          done = to - start;
        }
      }
      pieces.push(line.slice(done));
    }
    node.replaceWith(...pieces.filter(Boolean));
  }
}

// `drafts` are the ranges of `source` to colour.
export function markdown(source, drafts) {
  const fragment = DOMPurify.sanitize(marked.parse(source), SAFE);
  markDrafts(fragment, source, drafts);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of fragment.querySelectorAll("pre")) {
    const block = html("div", "code", html("button", "secondary copy", "Copy"));
    code.replaceWith(block);
    block.append(code);
  }
  return [...fragment.children];
}

// `navigator.clipboard` is missing from a page that another machine serves over plain HTTP.
document.addEventListener("click", ({ target: button }) => {
  if (!button.matches(".copy")) return;
  const code = button.nextElementSibling;
  const asText = (event) => {
    event.clipboardData.setData("text/plain", code.textContent.replace(/\n$/, ""));
    event.preventDefault();
  };
  getSelection().selectAllChildren(code);
  document.addEventListener("copy", asText);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", asText);
  if (!copied) return; // it stays selected, for the user's own copy
  getSelection().empty();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
});
