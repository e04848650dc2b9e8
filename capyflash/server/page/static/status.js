// The status panel: requests, a minute of speed and draft acceptance, the cache and memory.

import { $, element, formatCount, setText } from "./dom.js";
import { on } from "./events.js";
import { server } from "./server.js";

const PLOT_SECONDS = 60;
const SHORTEST_INTERVAL_SECONDS = 0.5;

let samples = [];
let previous = null;

export function startStatus() {
  on("server", () => {
    takeSample(server.engine);
    showStatus();
  });
  $("toggle-status").addEventListener("click", showStatus);
}

/** The engine reports totals, so a sample is the difference between two reports. */
function takeSample(engine) {
  if (!engine || !previous || engine.output_tokens < previous.output_tokens) {
    [previous, samples] = [engine, []];
    return;
  }
  const gain = (name) => engine[name] - previous[name];
  if (gain("seconds") < SHORTEST_INTERVAL_SECONDS) return;
  const speed = gain("output_tokens") / gain("seconds");
  const acceptance = gain("drafted") ? (100 * gain("accepted")) / gain("drafted") : null;
  samples = samples.filter(({ seconds }) => engine.seconds - seconds <= PLOT_SECONDS);
  samples.push({ seconds: engine.seconds, speed, acceptance });
  previous = engine;
}

function showStatus() {
  const { engine } = server;
  $("engine").hidden = !engine;
  $("no-engine").hidden = Boolean(engine);
  if (!engine || $("status").hidden) return;
  setText($("running"), String(engine.running));
  setText($("waiting"), String(engine.waiting));
  const fastest = Math.max(10, ...samples.map(({ speed }) => speed));
  const step = 10 ** Math.floor(Math.log10(fastest));
  plot($("speed-plot"), "speed", Math.ceil(fastest / step) * step, " tok/s");
  plot($("acceptance-plot"), "acceptance", 100, "%");
  const { capacity, running, kept } = engine.cache;
  const cache = usage(
    "Tokens",
    { "Running requests": running, "Kept for reuse": kept },
    capacity,
    formatCount,
  );
  replaceIfChanged($("cache"), [cache]);
  replaceIfChanged($("cards"), engine.cards.map(cardUsage));
}

/** A sample without a value leaves a gap in the line. */
function plot(figure, name, top, unit) {
  const now = samples.at(-1)?.seconds;
  const runs = [[]];
  for (const { seconds, [name]: value } of samples) {
    if (value === null) runs.push([]);
    else
      runs.at(-1).push([100 - (100 * (now - seconds)) / PLOT_SECONDS, 100 - (100 * value) / top]);
  }
  const drawn = runs.filter((points) => points.length);
  const line = drawn.map((points) => `M${points[0]}L${points.join(" ")}`);
  const area = drawn.map((points) => `M${points[0][0]},100L${points.join(" ")}V100`);
  figure.querySelector(".line").setAttribute("d", line.join(""));
  figure.querySelector(".area").setAttribute("d", area.join(""));
  const latest = samples.at(-1)?.[name] ?? null;
  setText(figure.querySelector("b"), latest === null ? "–" : formatCount(latest) + unit);
  setText(figure.querySelector(".scale"), formatCount(top) + unit);
}

function cardUsage({ name, weights, kv_cache, other, free_at_start }) {
  const parts = { Weights: weights, "KV cache": kv_cache, "State and workspace": other };
  return usage(name, parts, free_at_start, formatBytes);
}

/** A bar of `total`, divided among `parts`, with its legend. */
function usage(title, parts, total, format) {
  const sizes = Object.values(parts);
  const used = `${format(sizes.reduce((a, b) => a + b))} of ${format(total)}`;
  const segments = sizes.map((size) => {
    const segment = element("span");
    segment.style.width = `${(100 * size) / total}%`;
    return segment;
  });
  const legend = Object.entries(parts).map(([label, size]) =>
    element("li", {}, label, element("span", {}, format(size))),
  );
  return element(
    "div",
    { className: "usage" },
    element("p", {}, element("span", {}, title), element("span", {}, used)),
    element("div", { className: "bar" }, ...segments),
    element("ul", {}, ...legend),
  );
}

function replaceIfChanged(parent, children) {
  if (parent.textContent !== children.map((child) => child.textContent).join(""))
    parent.replaceChildren(...children);
}

function formatBytes(bytes) {
  return bytes < 2 ** 30
    ? `${formatCount(bytes / 2 ** 20)} MiB`
    : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}
