// What the panels of keys and of members share. A panel's parts have its id before their own.

import { byId, copy, counted, fill, html, listed, write } from "./page.js";

export function limitsOf({ parallel, tokens_per_day: tokens, models }) {
  return [
    parallel && `${parallel} at once`,
    tokens && `${counted(tokens, "token")} a day`,
    models.length && `only ${listed(models)}`,
  ].filter(Boolean).join(" · ");
}

export function limitsIn({ elements: { parallel, tokens, models } }) {
  return {
    parallel: parallel.valueAsNumber || null,
    tokens_per_day: tokens.valueAsNumber || null,
    models: models.value.split(",").map((name) => name.trim()).filter(Boolean),
  };
}

const busy = new Set();

// One thing at a time in each panel, so that a second press does not make a second key.
async function attempt(panel, work) {
  if (busy.has(panel)) return;
  busy.add(panel);
  for (const part of ["trouble", "news"]) write(`${panel}-${part}`, "");
  try {
    await work();
  } catch (error) {
    write(`${panel}-trouble`, error.message);
  } finally {
    busy.delete(panel);
    dispatchEvent(new Event("managed"));
  }
}

export function onSubmit(form, panel, work) {
  form.querySelector("fieldset").append(byId("limits").content.cloneNode(true));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(panel, async () => {
      await work();
      form.reset();
    });
  });
}

// Shows a secret until the user is done with it, whatever others follow. Nothing stores it.
export function reveal(panel, meaning, secret) {
  const shown = html("code", "", secret);
  const [copying, done] = ["Copy", "Done"].map((label) => html("button", "secondary small", label));
  const place = html("div", "secret", html("small", "", meaning), shown, html("div", "", copying, done));
  copying.addEventListener("click", () => copy(copying, secret, shown));
  done.addEventListener("click", () => {
    place.remove();
    byId(panel).focus();
  });
  byId(panel).append(place);
  copying.focus();
}

export function forgetSecrets() {
  for (const place of document.querySelectorAll(".secret")) place.remove();
}

// A list whose rows each have a button that cannot be undone, and so warns at the first press.
export function confirmed(panel, verb, act) {
  const list = byId(`${panel}-list`);
  let warned;

  function showWarning() {
    for (const button of list.querySelectorAll("button")) {
      const { id, warning } = button.dataset;
      write(button.parentNode.querySelector(".error"), id === warned ? `${warning} Press again.` : "");
    }
  }

  list.addEventListener("click", ({ target }) => {
    const { id } = target.closest("button")?.dataset ?? {};
    if (id === undefined) return;
    const again = warned === id;
    warned = again ? undefined : id;
    showWarning();
    if (!again) return;
    byId(panel).focus(); // or it would pass to the button of the next row
    attempt(panel, () => act(id));
  });

  return {
    row(id, name, about, warning) {
      const button = html("button", "secondary", verb);
      Object.assign(button.dataset, { id, warning });
      button.ariaLabel = `${verb} ${name}`;
      const said = html("p", "error", id === warned && `${warning} Press again.`);
      said.role = "alert";
      about.append(said);
      return html("li", "", about, button);
    },
    draw(rows) {
      fill(list, rows);
      if (![...list.querySelectorAll("button")].some(({ dataset }) => dataset.id === warned)) warned = undefined;
    },
  };
}
