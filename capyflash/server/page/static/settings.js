// The settings, which hold for every chat. Each is the text of the form field of the same name.

import { $, element } from "./dom.js";
import { emit } from "./events.js";
import { readValue, writeValue } from "./storage.js";

const fields = [...$("settings-form").elements, $("effort")];

export const settings = {};

export function loadSettings() {
  const saved = readValue("settings", (value) => value.constructor === Object) ?? {};
  for (const field of fields) {
    field.value = saved[field.name] ?? "";
    if (!field.validity.valid || field.selectedIndex < 0) field.value = "";
    settings[field.name] = field.value;
    const problem = element("small", { className: "error", role: "alert" });
    if (field.type === "number") field.after(problem);
    field.addEventListener("input", () => change(field, problem));
  }
  showTheme();
}

/** The fields of a request that the settings fill in. */
export function requestOptions() {
  const numbers = fields.filter(({ type, name }) => type === "number" && settings[name]);
  const options = Object.fromEntries(numbers.map(({ name }) => [name, Number(settings[name])]));
  return { ...options, reasoning_effort: settings.reasoning_effort || undefined };
}

function change(field, problem) {
  problem.textContent = field.validity.valid ? "" : `${field.validationMessage} It is not used.`;
  settings[field.name] = field.validity.valid ? field.value : "";
  writeValue("settings", settings);
  showTheme();
  emit("settings");
}

function showTheme() {
  document.documentElement.dataset.theme = settings.theme;
}
