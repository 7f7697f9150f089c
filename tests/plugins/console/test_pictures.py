"""Images in the console's chat."""

import base64
import io

from PIL import Image
from playwright.sync_api import expect

from harness import photos, tiny_projectors

HAND_OVER = """(target, [kind, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  return target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
READ_SLOWLY = """() => {
  const [read, freed] = [createImageBitmap, new Promise((resolve) => (window.goOn = resolve))];
  window.createImageBitmap = (file) => freed.then(() => read(file));
}"""


def hand_over(page, kind, name, file):
    assert not page.locator("#question").evaluate(HAND_OVER, [kind, name, list(file)])


def test_pasted_dropped_and_picked_images_reach_a_model_that_sees(
    page, photograph, say, lab, tmp_path
):
    node = lab.serve(tiny_projectors.tiled(tmp_path)[0], "--ctx-size", 640)
    page.goto(node.url)
    expect(page.locator("#attach")).to_be_visible()
    hand_over(page, "drop", "notes.txt", b"words")
    expect(page.locator("#mishap")).to_contain_text("notes.txt is not an image")
    hand_over(page, "paste", "wide.png", tiny_projectors.noise(1, (3072, 2048)))
    expect(page.locator("#tray img")).to_have_count(1)
    hand_over(page, "drop", "wrong.png", tiny_projectors.noise(2))
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    Image.new("RGBA", (30, 20)).save(tmp_path / "clear.webp")
    chooser.value.set_files(tmp_path / "clear.webp")
    expect(page.locator("#tray img")).to_have_count(3)
    photograph("images")
    page.get_by_role("button", name="Remove wrong.png").click()

    with page.expect_request("**/console/chat") as asked:
        say("w1")
    expect(page.locator("#clear")).to_be_visible()
    assert "from drafts" in page.text_content(".turn small")
    *parts, words = asked.value.post_data_json["messages"][0]["content"]
    files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]
    wide, clear = (Image.open(io.BytesIO(file)) for file in files)
    assert (wide.size, clear.getpixel((0, 0)), words["text"]) == ((1536, 1024), (255,) * 3, "w1")
    assert node.status()["models"][0]["counters"]["tiles_encoded"] >= 2
    page.reload()
    expect(page.locator(".user img")).to_have_count(2)

    page.evaluate(READ_SLOWLY)
    hand_over(page, "paste", "slow.png", tiny_projectors.noise(3))
    say("w2")
    page.press("#question", "Enter")
    expect(page.locator("#question")).to_have_value("w2")
    page.evaluate("window.goOn()")
    expect(page.locator(".user img")).to_have_count(3)
    expect(page.locator(".user")).to_have_text(["w1", "w2"])

    expect(page.locator("#clear")).to_be_visible()
    page.click("#clear")
    before = node.status()["models"][0]["counters"]["tiles_encoded"]
    hand_over(page, "drop", "IMG_0001.HEIC", photos.heic(700, 600))  # which Chromium cannot read
    say("w3")
    expect(page.locator(".summary")).to_contain_text("from drafts")
    assert node.status()["models"][0]["counters"]["tiles_encoded"] > before


def test_a_model_that_reads_only_text_is_offered_no_image(page, twins):
    page.goto(twins.url)
    expect(page.locator("#state")).to_have_text("ready")
    hand_over(page, "paste", "a.png", tiny_projectors.noise())
    expect(page.locator("#mishap")).to_have_text("fake reads only text.")
    expect(page.locator("#attach")).to_be_hidden()
    expect(page.locator("#tray img")).to_have_count(0)
