// Images that are pasted, dropped or picked, until they are sent with the next message.

import { byId, html, write } from "./page.js";

// Projectors look at less than this, and the browser's storage is small.
const LONGEST_SIDE = 1536;

const tray = byId("tray");
let model;
let reading;

export function attachFor(chosen) {
  model = chosen;
  byId("attach").hidden = !model?.abilities?.includes("images");
}

export const picture = (source, alt) => Object.assign(html("img", ""), { src: source, alt });

export const attached = () => [...tray.querySelectorAll("img")].map((image) => image.src);

export const detach = () => tray.replaceChildren();

// Waits for the images that are still being read, and returns whether they all could be.
export async function allRead() {
  while (reading) if (!(await reading)) return false;
  return true;
}

export function putInTray(url, name) {
  const button = html("button", "secondary", picture(url, `Remove ${name}`), "×");
  button.addEventListener("click", () => {
    byId("question").focus();
    button.remove();
  });
  tray.append(button);
}

async function asJpeg(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(html("canvas", ""), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height); // or what is transparent would turn black
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

// Few browsers can read what phones save, so that goes to the node as it is.
async function asHeic(file) {
  if (!/^.{4}ftyp.*hei[cx]/s.test(await file.slice(0, 64).text())) throw new Error("It is not HEIC.");
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file.slice(0, file.size, "image/heic"));
  });
}

async function read(files, earlier = true) {
  let whole = await earlier;
  for (const file of files) {
    try {
      putInTray(await asJpeg(file).catch(() => asHeic(file)), file.name);
    } catch {
      write("mishap", `${file.name} is not an image that this browser can read.`);
      whole = false;
    }
  }
  return whole;
}

function attach(files) {
  const why = model?.state === "ready" ? "reads only text" : "must be loaded before it can take an image";
  if (byId("attach").hidden) return write("mishap", `${model?.id ?? "A model"} ${why}.`);
  write("mishap", "");
  const these = read(files, reading).finally(() => reading === these && (reading = undefined));
  reading = these;
}

byId("question").addEventListener("paste", (event) => {
  // An office program copies a picture of its text, too.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...event.clipboardData.files]);
});

// Anywhere on the page, or the browser would leave it to show the file.
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
