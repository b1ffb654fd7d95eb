"use strict";

// Strings become text nodes, so no name or message is ever read as markup.
function element(tag, attributes, ...children) {
  const isDrawing = ["svg", "g", "rect", "line", "path", "circle", "text", "title"].includes(tag);
  const node = isDrawing
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

const note = (text) => element("p", { class: "note" }, text);
const count = (number) => number.toLocaleString("en");
const moduleName = (name) => name || "(no module)";
const normText = (norm) => (norm === "nan" ? "NaN or Inf" : Math.abs(norm) >= 1e5 ? norm.toExponential(2) : String(Number(norm.toPrecision(3))));

const plural = (unit) => (unit.endsWith("s") ? `${unit}es` : `${unit}s`);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

function duration(nanoseconds) {
  const [length, unit] = nanoseconds < 1e6 ? [1e3, "µs"] : nanoseconds < 1e9 ? [1e6, "ms"] : [1e9, "s"];
  return `${(nanoseconds / length).toFixed(1)} ${unit}`;
}

function table(headings, rows) {
  const head = element("tr", {}, headings.map((text) => element("th", {}, text)));
  return element("table", {}, head, rows);
}

const cell = (content) => element("td", {}, content);
const shortCell = (text) => element("td", { class: "short" }, text);

function button(text, action, attributes = {}) {
  const made = element("button", { type: "button", ...attributes }, text);
  made.addEventListener("click", (event) => {
    event.stopPropagation();
    action();
  });
  return made;
}
