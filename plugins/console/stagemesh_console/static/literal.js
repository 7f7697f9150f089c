// Models mix Markdown with sums, paths and names that only look like it. This turns those of
// marked's tokens back into the text that they were.

export const LINKED = /^(https?|mailto):/i;

// These scripts put no space, or a particle, next to an emphasised word.
const UNSPACED = "\\p{scx=Han}\\p{scx=Hira}\\p{scx=Kana}\\p{scx=Hang}\\p{scx=Thai}\\uff00-\\uffef";
const BEFORE = new RegExp(`(^|[\\s—–“‘«${UNSPACED}]|\\p{Extended_Pictographic}|(^|\\s)[("'[])$`, "u");
const AFTER = new RegExp(`^($|[\\s—–${UNSPACED}]|['’]\\p{L}|-\\p{L}|[.,:;!?…)\\]"'”’»]+(?![\\p{L}\\p{N}/]))`, "u");

const text = (raw) => ({ type: "text", raw });
const paragraph = (...tokens) => ({ type: "paragraph", tokens });

// It must stand apart as words do, and begin as they do: not so `2*3*4`, `*.*` or `**/a/**`.
function emphasis(token, before, after) {
  const mark = token.raw.slice(0, (token.raw.length - token.text.length) / 2);
  const meant =
    ["*", "**", "~~"].includes(mark) &&
    BEFORE.test(before) &&
    (AFTER.test(after) || (mark === "**" && /^\p{L}/u.test(after))) &&
    !/^[/\\,;)\]}=]|[/\\]$/.test(token.text) &&
    /[\p{L}\p{N}\p{Extended_Pictographic}]/u.test(token.text) &&
    !(mark === "*" && /^\.|^["'][,\s]/.test(token.text));
  return meant ? token : [text(mark), ...token.tokens, text(mark)];
}

// `f[i](x)` and `<std::vector>` lead nowhere.
function link(token) {
  if (!LINKED.test(token.href)) return text(token.raw);
  return { ...token, type: "link", tokens: token.text.trim() ? token.tokens : [text(token.href)] };
}

const cellsIn = (line) => line.trim().replace(/\\./g, "-").replace(/^\||\|$/g, "").split("|").length;

const RULES = {
  em: emphasis,
  strong: emphasis,
  del: emphasis,
  link,
  image: link,
  escape: ({ raw }) => text(raw),
  br: (token) => (token.raw.startsWith("\\") ? [text("\\"), token] : token),
  hr: (token) => (token.raw.includes("_") ? paragraph(text(token.raw.trim())) : token),
  // Small models leave the fences out, and a paragraph would lose the code's indentation.
  paragraph: (token) => (/\n( {4}|\t)/.test(token.raw) ? { type: "code", text: token.raw } : token),
  // A line under text is as often a sum's, and `#` starts "# of days".
  heading(token) {
    if (!/^ *#+(\s|$)/.test(token.raw)) return paragraph(...token.tokens, text(token.raw.trimEnd().match(/\n.*$/)[0]));
    return /^ *(# of\b|#+\s*$)|\s#+\s*$/.test(token.raw) ? paragraph(text(token.raw.trim())) : token;
  },
  // `>= 3`, `> 5` and `>>> print(1)` quote nobody.
  blockquote: (token) =>
    /^ *>([^\s>]|>>| *[-+$]?\.?\d(?!\d*[.)] ))/m.test(token.raw) ? paragraph(text(token.raw.trimEnd())) : token,
  // Markdown drops the cells that have no heading.
  table: (token) =>
    token.raw.split("\n").some((line) => cellsIn(line) > token.header.length) ? { type: "code", text: token.raw } : token,
};

export function keepLiteral(tokens) {
  return tokens.flatMap((token, index) => {
    for (const part of [token, token.items, token.header, token.rows].flat(2)) {
      if (part?.tokens) part.tokens = keepLiteral(part.tokens);
    }
    return RULES[token.type]?.(token, tokens[index - 1]?.raw ?? "", tokens[index + 1]?.raw ?? "") ?? token;
  });
}
