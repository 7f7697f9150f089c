"""An answer reads as the model wrote it."""

import json
import random

from playwright.sync_api import expect

AS_WRITTEN = [
    *("1945.", "1945. War ends\n1969. Moon", "1. a\n1. b\n7. c", "007) Bond", "123456789. x"),
    *("- 5", "12\n+ 30", "-", "#", "# of days: 7", "# 1 #", "Total\n=====", "12\n---", "_____"),
    *("> 5", ">= 3", ">>> print(1)\n1", "a\n>b"),
    *("2*3*4", "2**3**4", "a*b*c", "(a+b)*(c+d)*(e)", "2 * 3 * 4", "5 *3*4", "`a`*`b`*`c`"),
    *("f(*args, **kwargs)", "COUNT(*), MAX(*)", "*.*", "**/a/**", "src/*/a/*", "*test*.py"),
    *("/* note */", "/** note **/", 'use "*" or "*"', "char *p = *q*2;", "*.py, a*"),
    *("__init__.py", "__name__", "_private_", "a_b_c", "x_1 + y_{2}_", "___a___"),
    *(r"C:\Users\me\.ssh\_config", r"\\host\share", r"\(x\) \[y\]", r"a\*b\*", r"^\d+\.\d+\$"),
    *("make \\\nall", "10~20", "10~20 or 30~40", "~5 to~6", "~/a:~/b", "a~~b~~c"),
    *("&amp;", "&lt;b&gt; &#65; &#x41; &copy; &nbsp;", "a &b; AT&T", "http://a.example/?x&amp;y"),
    *("f[i](x)", "a[0][1]", "![a](b)", "[1]: http://a.example/", "[note]: important"),
    *("<std::vector>", "List<T>", "<!-- hidden -->", "a    b"),
    "| a | b |\n|---|---|\n| 1 | 2 | 3 |",
    "| a | b |\n|---|---|\n| `x|y` | 2 |",
]
MARKED_UP = {
    "*a*, **b**: ***c*** ~~d~~.": ["a", "b", "c", "c", "d"],
    '(*a*) "**b**" **Note:** *it*\'s **A**pple': ["a", "b", "Note:", "it", "A"],
    "2*3 is **six** and 4*5": ["six"],
    "**`x`** *[y](https://example.org/)*": ["x", "y"],
    "这是**重点**内容 **굵게**는": ["重点", "굵게"],
    "- **a**\n  - *b*\n\n> **c**\n\n| **d** |\n|---|\n| *e* |": ["a", "b", "c", "d", "e"],
}
READ = """async ([sources, selector]) => {
  const { markdown } = await import("/console/markdown.js");
  const reply = document.getElementById("turns");
  document.querySelector("main").hidden = false;
  reply.className = "turn assistant";
  return sources.map((source) => {
    reply.replaceChildren(...markdown(source, []));
    for (const button of reply.querySelectorAll("button")) button.remove();
    if (!selector) return reply.innerText;
    return [...reply.querySelectorAll(selector)].map((each) => each.textContent);
  });
}"""
# An answer that the test writes, piece by piece.
DICTATE = """() => {
  const real = fetch;
  const start = (out) => (window.write = (line) => out.enqueue(new TextEncoder().encode(line)));
  window.fetch = async (path, options) =>
    path.endsWith("chat") ? new Response(new ReadableStream({ start })) : real(path, options);
}"""


def read(page, twins, sources, selector=None):
    page.route("**/console/app.js", lambda route: route.fulfill(content_type="text/javascript"))
    page.goto(twins.url)
    return dict(zip(sources, page.evaluate(READ, [list(sources), selector]), strict=True))


def test_what_only_looks_like_markdown_is_shown_as_written(page, twins):
    shown = read(page, twins, AS_WRITTEN)
    expected = {source: source.replace("`a`*`b`*`c`", "a*b*c") for source in AS_WRITTEN}
    assert {k: v.split() for k, v in shown.items()} == {k: v.split() for k, v in expected.items()}
    assert shown["a    b"] == "a    b"


def test_emphasis_is_still_emphasis(page, twins):
    assert read(page, twins, MARKED_UP, "em, strong, del") == MARKED_UP


def test_no_mixture_of_markup_loses_a_letter_or_a_digit(page, twins):
    pieces = ["\n", "\n", "\n\n", " ", " ", "    ", "|---|---|", "```", "1. ", "- ", "> ", "# "]
    pieces += [*"*_~`[]()<>|\\&#;:!=-.", "**", "](", "]: ", "&#", "a", "b", "7", "42", "c9"] * 2
    pick = random.Random(0)
    sources = {"".join(pick.choices(pieces, k=pick.randint(2, 30))) for _ in range(1500)}
    sources.add("> " * 5000 + "deep")

    def letters(text):
        return "".join(filter(str.isalnum, text))

    shown = read(page, twins, sources)
    assert {k: v for k, v in shown.items() if letters(k) != letters(v)} == {}


def test_numbers_and_tables_are_not_cut_and_the_answer_is_seen_and_copied_raw(
    page, photograph, say, script, twins
):
    row = "| Population | 1,234,567,890 | internationalisation | 2024-01-31 | 3.14159265 |\n"
    answer = f"1945. *War* ends\n123456789. **Far** off\n    * nested\n\n{row}{'|---' * 5}|\n{row}"
    script((answer, 8))
    page.set_viewport_size({"width": 320, "height": 740})
    page.goto(twins.url)
    say("Dates")
    expect(page.locator("ol > li > .marker")).to_have_text(["1945.", "123456789."])
    edge = page.locator("#transcript").bounding_box()["x"]
    boxes = """all => all.map((each) => {
      const range = new Range();
      range.selectNodeContents(each);
      return [...range.getClientRects()].map(({ x, y }) => [x, y]);
    })"""
    for rects in page.locator("ol > li > .marker, td").evaluate_all(boxes):
        assert len({y for _, y in rects}) == 1
        assert min(x for x, _ in rects) >= edge
    assert page.locator(".wide").evaluate("(each) => each.scrollWidth > each.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    photograph("table")

    page.get_by_role("button", name="Copy").click()
    page.press("#question", "ControlOrMeta+v")
    expect(page.locator("#question")).to_have_value(answer)
    page.get_by_role("button", name="Raw").click()
    assert page.text_content(".assistant") == answer
    photograph("raw")
    page.get_by_role("button", name="Raw", pressed=True).click()
    expect(page.locator(".assistant em")).to_have_text("War")


def test_a_code_block_keeps_the_focus_and_takes_a_click_while_it_grows(page, say, twins):
    def write(text):
        page.evaluate(
            "(line) => write(line)", f"data: {json.dumps({'type': 'Delta', 'text': text})}\n"
        )
        expect(page.locator(".assistant pre")).to_contain_text(text.split()[-1])

    page.goto(twins.url)
    page.evaluate(DICTATE)
    say("Code")
    expect(page.locator("#send")).to_have_text("Stop")
    write("```python\none\n")
    page.focus(".copy")
    write("two\n")
    expect(page.locator(".copy")).to_be_focused()
    page.hover(".copy")
    page.mouse.down()
    write(more := "line\n" * 80 + "end")
    page.mouse.up()
    for _ in range(4):
        page.keyboard.press("Tab")
    expect(page.locator("#send")).to_be_focused()
    page.press("#question", "ControlOrMeta+v")
    expect(page.locator("#question")).to_have_value("one\ntwo\n" + more)
