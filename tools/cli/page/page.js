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
const normText = (norm) => (norm === "nan" ? "NaN or Inf" : String(Number(norm.toPrecision(3))));

function duration(nanoseconds) {
  const [size, unit] = nanoseconds < 1e6 ? [1e3, "µs"] : nanoseconds < 1e9 ? [1e6, "ms"] : [1e9, "s"];
  return `${(nanoseconds / size).toFixed(1)} ${unit}`;
}

function table(headings, rows) {
  const head = element("tr", {}, headings.map((text) => element("th", {}, text)));
  return element("table", {}, head, rows);
}

const cell = (content) => element("td", {}, content);
const shortCell = (text) => element("td", { class: "short" }, text);

function surroundings({ file, ops }) {
  const rows = ops.map((op) =>
    element("tr", op.found ? { class: "found" } : {},
      shortCell(`#${op.index}`),
      cell("\u00a0\u00a0".repeat(op.depth) + op.op),
      cell(op.module),
      element("td", { title: op.line }, op.line.split("/").pop()),
      cell(op.inputs),
      cell(op.results)));
  return element("details", {},
    element("summary", {}, `The ops around it in ${file}`),
    table(["", "op", "module", "line", "inputs", "results"], rows));
}

function finding({ kind, certain, text, around }) {
  const [heading, ...rest] = text.trimEnd().split("\n");
  return element("article", { class: certain ? "finding" : "finding hint" },
    element("h3", {}, element("span", { class: "kind" }, kind), heading),
    element("pre", {}, rest.join("\n")),
    around.map(surroundings));
}

const PLOT = { width: 540, left: 150, right: 8 };
const PLOT_WIDTH = PLOT.width - PLOT.left - PLOT.right;

// Whole powers of ten around the norms, and each norm's place between them from 0 to 1.
function logScale(grid) {
  const norms = grid.rows.flatMap((row) => row.norms).filter((norm) => norm > 0);
  const powers = norms.length ? norms.map(Math.log10) : [0];
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  const high = Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b))));
  return { low, high, place: (norm) => Math.max(0, (Math.log10(norm) - low) / (high - low)) };
}

function stepText(grid, column) {
  if (!grid.has_steps) return "the whole run";
  const first = grid.first_step + column * grid.stride;
  return grid.stride === 1 ? `step ${first}` : `steps ${first}–${first + grid.stride - 1}`;
}

function moduleLabels(grid, rowHeight) {
  const every = Math.ceil(13 / rowHeight);
  return grid.rows.map((row, y) => {
    const name = moduleName(row.module);
    const shown = name.length > 24 ? `…${name.slice(-23)}` : name;
    const place = { x: PLOT.left - 6, y: (y + 0.5) * rowHeight + 4, "text-anchor": "end" };
    return y % every ? null : element("text", place, shown);
  });
}

function plot(grid, ...parts) {
  const rowHeight = Math.max(1.5, Math.min(16, 300 / grid.rows.length));
  const height = rowHeight * grid.rows.length;
  const drawn = parts.flatMap((part) => part(rowHeight, height));
  const box = `0 0 ${PLOT.width} ${height + 18}`;
  return element("svg", { viewBox: box, role: "img" }, moduleLabels(grid, rowHeight), drawn);
}

// A row is one path for each shade, since a large grid has too many cells for an element each.
function heatMap(grid, scale, column) {
  const columns = grid.rows[0].norms.length;
  const width = PLOT_WIDTH / columns;
  return plot(grid, (rowHeight, height) => {
    const shades = new Map();
    grid.rows.forEach((row, y) => row.norms.forEach((norm, x) => {
      if (norm === null) return;
      const shade = norm === "nan" ? norm : Math.round(scale.place(norm) * 24);
      const box = `M${PLOT.left + x * width} ${y * rowHeight}h${width}v${rowHeight}h${-width}z`;
      shades.set(shade, (shades.get(shade) ?? "") + box);
    }));
    const fill = (shade) => shade === "nan"
      ? { class: "non-finite" }
      : { fill: `hsl(${190 + shade * 2} 65% ${90 - shade * 2.8}%)` };
    const below = (x, anchor, text) => element("text", { x, y: height + 13, "text-anchor": anchor }, text);
    return [
      ...[...shades].map(([shade, d]) => element("path", { d, ...fill(shade) })),
      element("rect", { class: "chosen", x: PLOT.left + column * width, y: 0, width, height }),
      below(PLOT.left, "start", stepText(grid, 0)),
      below(PLOT.left + PLOT_WIDTH / 2, "middle", `light 1e${scale.low}, dark 1e${scale.high}, red NaN or Inf`),
      columns > 1 ? below(PLOT.left + PLOT_WIDTH, "end", stepText(grid, columns - 1)) : null,
    ];
  });
}

function profile(grid, scale, column) {
  const x = (norm) => PLOT.left + (PLOT_WIDTH - 12) * (norm === "nan" ? 1 : scale.place(norm));
  const axis = (rowHeight, height) => {
    const ticks = [];
    for (let power = scale.low; power <= scale.high; power += Math.ceil((scale.high - scale.low) / 6)) {
      const at = x(10 ** power);
      ticks.push(element("line", { class: "grid", x1: at, x2: at, y1: 0, y2: height }),
        element("text", { x: at, y: height + 13, "text-anchor": "middle" }, `1e${power}`));
    }
    return ticks;
  };
  return plot(grid, axis, (rowHeight) => {
    const points = grid.rows
      .map((row, y) => ({ module: row.module, norm: row.norms[column], y: (y + 0.5) * rowHeight }))
      .filter(({ norm }) => norm !== null);
    const line = points.filter(({ norm }) => norm !== "nan").map(({ norm, y }) => `${x(norm)} ${y}`);
    return [
      line.length ? element("path", { class: "line", d: `M${line.join("L")}` }) : null,
      ...points.map(({ module, norm, y }) =>
        element("circle", { class: norm === "nan" ? "non-finite" : "dot", cx: x(norm), cy: y, r: 3 },
          element("title", {}, `${moduleName(module)}: ${normText(norm)}`))),
    ];
  });
}

function norms(title, meaning, grid) {
  if (!grid) return null;
  const scale = logScale(grid);
  const last = grid.rows[0].norms.length - 1;
  const firstBad = grid.rows[0].norms.findIndex((_, x) => grid.rows.some((row) => row.norms[x] === "nan"));
  const slider = element("input", { type: "range", min: 0, max: last, value: firstBad < 0 ? last : firstBad });
  const [chosen, plots] = [element("span", {}), element("div", { class: "plots" })];
  const draw = () => {
    const column = Number(slider.value);
    chosen.replaceChildren(stepText(grid, column));
    plots.replaceChildren(heatMap(grid, scale, column), profile(grid, scale, column));
  };
  slider.addEventListener("input", draw);
  draw();
  const merged = grid.stride > 1 ? ` Each column is the largest of ${grid.stride} steps.` : "";
  const thinned = grid.modules > grid.rows.length
    ? ` Only ${grid.rows.length} of ${count(grid.modules)} modules are shown, evenly spaced.` : "";
  return element("section", { class: "norms" },
    element("h3", {}, title), note(meaning + merged + thinned), plots, element("label", {}, slider, chosen));
}

// Modules run from top to bottom. A distance of 0 has a column of its own, left of the scale.
function distances({ rtol, modules }) {
  const compared = modules.filter((row) => row.distance !== null);
  if (!compared.length) return null;
  const scale = logScale({ rows: [{ norms: [rtol, ...compared.map((row) => row.distance)] }] });
  const zero = PLOT.left + 8;
  const x = (distance) => distance > 0 ? zero + 36 + (PLOT_WIDTH - 60) * scale.place(distance) : zero;
  const first = compared.find((row) => row.distance > rtol);
  const drawing = plot({ rows: compared }, (rowHeight, height) => {
    const rule = (at, text, kind) => [
      element("line", { class: kind, x1: at, x2: at, y1: 0, y2: height }),
      element("text", { x: at, y: height + 13, "text-anchor": "middle" }, text)];
    const rules = [rule(zero, "0", "grid"), rtol > 0 ? rule(x(rtol), "", "chosen") : []];
    for (let power = scale.low; power <= scale.high; power += Math.ceil((scale.high - scale.low) / 6))
      rules.push(rule(x(10 ** power), `1e${power}`, "grid"));
    const y = (index) => (index + 0.5) * rowHeight;
    return [
      ...rules.flat(),
      element("path", { class: "line", d: `M${compared.map((row, i) => `${x(row.distance)} ${y(i)}`).join("L")}` }),
      ...compared.map((row, i) =>
        element("circle", { class: row.distance > rtol ? "beyond" : "dot", cx: x(row.distance), cy: y(i), r: 2.5 },
          element("title", {}, `${row.module}: ${normText(row.distance)}`))),
    ];
  });
  const rows = modules.map((row) =>
    element("tr", row === first ? { class: "found" } : {},
      cell(row.module), cell(row.module_in_b ?? ""),
      shortCell(row.distance === null ? "not compared" : normText(row.distance))));
  return element("section", { id: "distances" },
    element("h2", {}, "Distance by module"),
    note(`The relative distance between the two runs at each module's output${modules[0].step === null ? "" : ` in step ${modules[0].step}`}, in order of execution.`
      + (first ? ` The first that differs is ${first.module}.` : "")
      + (rtol > 0 ? ` The dark line is the tolerance, ${rtol}.` : "")),
    element("div", { class: "plots" }, drawing, element("div", {})),
    element("details", {}, element("summary", {}, "As a table"), table(["module", "in b", "distance"], rows)));
}

function times({ times, modules }) {
  if (!times.length) return null;
  const longest = Math.max(1, times[0].self_ns);
  const rows = times.map((row) =>
    element("tr", {},
      cell(moduleName(row.module)),
      shortCell(count(row.calls)),
      shortCell(duration(row.total_ns)),
      shortCell(duration(row.self_ns)),
      cell(element("div", { class: "bar", style: `width: ${(100 * row.self_ns) / longest}%` }))));
  const leftOut = modules - times.length;
  return element("section", { class: "times" },
    element("h3", {}, "Time by module"),
    table(["module", "calls", "total", "self", ""], rows),
    leftOut ? note(`${count(leftOut)} quicker modules are left out; simple-trace summary lists all.`) : null);
}

function run(data) {
  const withSteps = (grid) => grid && { ...grid, has_steps: data.steps !== null };
  const steps = data.steps ? ` in steps ${data.steps[0]}–${data.steps[1]}` : "";
  return element("section", { class: "run" },
    element("h2", {}, data.file),
    note(`${count(data.ops)} ops${steps}. Single ops are left out except around findings; simple-trace show lists all.`),
    data.notes.map(note),
    norms("Activation norms", "The last result of each module's own ops.", withSteps(data.activations)),
    norms("Gradient norms", "The largest result of each module's backward ops.", withSteps(data.gradients)),
    times(data));
}

const data = JSON.parse(document.getElementById("data").textContent);
document.getElementById("page").append(
  element("section", { id: "findings" },
    element("h2", {}, "Findings"),
    data.findings.length ? data.findings.map(finding) : element("p", {}, data.gaps.length ? "Nothing was found in what could be read." : "Nothing was found."),
    data.gaps.map((gap) => element("p", {}, gap)),
    data.findings_left_out ? note(`${data.findings_left_out} more findings are left out.`) : null,
    data.agreement ? element("pre", {}, data.agreement) : null),
  ...[data.distances && distances(data.distances)].filter(Boolean),
  ...(data.other_failures.length ? [element("section", {},
    element("h2", {}, "Ops that failed without ending the program"),
    data.other_failures.map((failed) => finding({ ...failed, certain: false })))] : []),
  ...data.runs.map(run),
  ...(data.runs_left_out ? [note(`${data.runs_left_out} more recordings were searched, but are not shown.`)] : []));
