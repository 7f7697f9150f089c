// A model's text as elements. HTML in it stays text, and an image is only a link.

import { keepLiteral, LINKED } from "./literal.js";
import { copy, html } from "./page.js";
import "./vendor/dompurify.js";
import { Marked } from "./vendor/marked.js";

const escaped = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {}, def() {} },
  renderer: {
    text: ({ tokens, raw }) => !tokens && escaped(raw), // `&amp;` is five characters
    code: ({ text, lang }) =>
      `<div class="code">${lang ? `<div class="language">${escaped(lang)}</div>` : ""}` +
      `<pre><code>${escaped(text.replace(/\n?$/, "\n"))}</code></pre></div>`,
    // A browser would count from the first number by itself, and 1945 may be followed by 1969.
    listitem({ raw, tokens }) {
      const marker = raw.match(/\S+/)[0].replace("*", "");
      return `<li><span class="marker">${escaped(marker && `${marker} `)}</span><div>${this.parser.parse(tokens)}</div></li>`;
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const SAFE = {
  ALLOWED_TAGS: "a blockquote br code del div em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: LINKED,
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
export function verbatim(source, drafts) {
  const element = html("pre", "raw", source);
  markDrafts(element, source, drafts);
  return [element];
}

export function markdown(source, drafts) {
  let fragment;
  try {
    fragment = DOMPurify.sanitize(marked.parser(keepLiteral(marked.lexer(source))), SAFE);
  } catch {
    return verbatim(source, drafts); // A model that loops can nest deeper than the stack.
  }
  markDrafts(fragment, source, drafts);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const block of fragment.querySelectorAll(".code")) block.prepend(html("button", "secondary small copy", "Copy"));
  for (const table of fragment.querySelectorAll("table")) {
    const scroller = Object.assign(html("div", "wide"), { tabIndex: 0, role: "group", ariaLabel: "Table" });
    table.replaceWith(scroller);
    scroller.append(table);
  }
  return [...fragment.children];
}

document.addEventListener("click", ({ target: button }) => {
  if (!button.matches(".copy")) return;
  const code = button.parentElement.lastElementChild;
  copy(button, code.textContent.replace(/\n$/, ""), code);
});
