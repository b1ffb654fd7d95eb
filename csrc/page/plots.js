// The plots by step and by module.

const PLOT = { width: 640, left: 220, right: 8 };
const PLOT_WIDTH = PLOT.width - PLOT.left - PLOT.right;

// Whole powers of ten around the norms, and each norm's place between them from 0 to 1.
function logScale(grid) {
  const norms = grid.rows.flatMap((row) => row.values).filter((norm) => norm > 0);
  const powers = norms.length ? norms.map(Math.log10) : [0];
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  const high = Math.max(low + 1, Math.ceil(powers.reduce((a, b) => Math.max(a, b))));
  return { low, high, place: (norm) => Math.max(0, (Math.log10(norm) - low) / (high - low)) };
}

function stepText(grid, column) {
  if (!grid.has_steps) return "the whole run";
  const first = grid.first_step + column * grid.stride;
  return grid.stride === 1 ? `${grid.unit} ${first}` : `${plural(grid.unit)} ${first}–${first + grid.stride - 1}`;
}

const LONGEST_LABEL = 32;

// A long name loses the parts that most names begin with, and then the ends of its longest words.
// Its numbers always stay, since they tell layers apart.
function shortLabel(name, names) {
  const parts = name.split(".");
  const isLong = () => parts.join(".").length > LONGEST_LABEL;
  for (let start = `${parts[0]}.`; isLong() && parts.length > 2 && !/^\d/.test(parts[1]); start += `${parts[0]}.`) {
    if (2 * names.filter((other) => other.startsWith(start)).length <= names.length) break;
    parts.shift();
  }
  const words = parts.map((part) => part.match(/^(.*?)(\d*)$/s).slice(1));
  for (let room = LONGEST_LABEL; isLong() && room > 0; --room) {
    words.forEach(([word, number], i) => {
      if (word.length > room + 1) parts[i] = `${word.slice(0, room)}…${number}`;
    });
  }
  return parts.join(".");
}

function rowLabels(grid, rowHeight) {
  const every = Math.ceil(13 / rowHeight);
  const names = grid.rows.map((row) => row.name ?? moduleName(row.module));
  return names.map((name, y) => {
    const place = { x: PLOT.left - 6, y: (y + 0.5) * rowHeight + 4, "text-anchor": "end" };
    return y % every ? null : element("text", place, shortLabel(name, names), element("title", {}, name));
  });
}

function plot(grid, ...parts) {
  const rowHeight = Math.max(1.5, Math.min(16, 300 / grid.rows.length));
  const height = rowHeight * grid.rows.length;
  const drawn = parts.flatMap((part) => part(rowHeight, height));
  const box = `0 0 ${PLOT.width} ${height + 18}`;
  return element("svg", { viewBox: box, role: "img" }, rowLabels(grid, rowHeight), drawn);
}

// A row is one path for each shade, since a large grid has too many cells for an element each.
function heatMap(grid, scale, column) {
  const columns = grid.rows[0].values.length;
  const width = PLOT_WIDTH / columns;
  return plot(grid, (rowHeight, height) => {
    const shades = new Map();
    grid.rows.forEach((row, y) => row.values.forEach((norm, x) => {
      if (norm === null) return;
      const shade = norm === "nan" || norm === 0 ? String(norm) : Math.round(scale.place(norm) * 24);
      const box = `M${PLOT.left + x * width} ${y * rowHeight}h${width}v${rowHeight}h${-width}z`;
      shades.set(shade, (shades.get(shade) ?? "") + box);
    }));
    const fill = (shade) => shade === "nan"
      ? { class: "non-finite" }
      : shade === "0" ? { class: "zero" } : { fill: `hsl(${190 + shade * 2} 65% ${90 - shade * 2.8}%)` };
    const below = (x, anchor, text) => element("text", { x, y: height + 13, "text-anchor": anchor }, text);
    return [
      ...[...shades].map(([shade, d]) => element("path", { d, ...fill(shade) })),
      element("rect", { class: "chosen", x: PLOT.left + column * width, y: 0, width, height }),
      below(PLOT.left, "start", stepText(grid, 0)),
      below(PLOT.left + PLOT_WIDTH / 2, "middle", `light 1e${scale.low}, dark 1e${scale.high}, grey 0, red NaN/Inf`),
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
      .map((row, y) => ({ name: row.name, norm: row.values[column], y: (y + 0.5) * rowHeight }))
      .filter(({ norm }) => norm !== null);
    const line = points.filter(({ norm }) => norm !== "nan").map(({ norm, y }) => `${x(norm)} ${y}`);
    return [
      line.length ? element("path", { class: "line", d: `M${line.join("L")}` }) : null,
      ...points.map(({ name, norm, y }) =>
        element("circle", { class: norm === "nan" ? "non-finite" : "dot", cx: x(norm), cy: y, r: 3 },
          element("title", {}, `${name}: ${normText(norm)}`))),
    ];
  });
}

const MOST_CURVES = 6;
const merging = (grid) => (grid.stride > 1 ? ` Each column is the largest of ${grid.stride} ${plural(grid.unit)}.` : "");

// One curve for each row. The scale is logarithmic if the values are positive and far apart.
function curves(title, meaning, grid, text, { fromZero = false } = {}) {
  if (!grid) return null;
  const [left, top, height] = [64, 8, 150];
  const rows = grid.rows.slice(0, MOST_CURVES);
  const finite = rows.flatMap((row) => row.values).filter((value) => typeof value === "number");
  const [least, most] = finite.length ? [fromZero ? 0 : Math.min(...finite), Math.max(...finite)] : [0, 1];
  const isLog = least > 0 && most > 100 * least;
  const [warp, unwarp] = isLog ? [Math.log10, (at) => 10 ** at] : [Number, Number];
  const span = warp(most) - warp(least);
  const columns = rows[0].values.length;
  const x = (column) => left + (PLOT.width - left - 12) * (columns > 1 ? column / (columns - 1) : 0.5);
  const y = (value) => top + height * (value === "nan" ? 0 : span ? (warp(most) - warp(value)) / span : 0.5);
  const ticks = (span ? [0, 0.25, 0.5, 0.75, 1] : [0]).map((share) => unwarp(warp(least) + share * span)).flatMap((value) => [
    element("line", { class: "grid", x1: left, x2: PLOT.width - 12, y1: y(value), y2: y(value) }),
    element("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, text(value))]);
  const drawn = rows.map((row, n) => {
    const points = row.values.map((value, column) => ({ value, column })).filter(({ value }) => value !== null);
    const line = points.filter(({ value }) => value !== "nan").map(({ value, column }) => `${x(column)} ${y(value)}`);
    return element("g", { class: `curve-${n}` },
      line.length ? element("path", { class: "line", d: `M${line.join("L")}` }) : null,
      points.map(({ value, column }) =>
        element("circle", { class: value === "nan" ? "non-finite" : "dot", cx: x(column), cy: y(value), r: value === "nan" ? 3 : 2 },
          element("title", {}, `${row.name}, ${stepText(grid, column)}: ${value === "nan" ? normText(value) : text(value)}`))));
  });
  const below = (column, anchor) => element("text", { x: x(column), y: top + height + 16, "text-anchor": anchor }, stepText(grid, column));
  const leftOut = grid.all_rows > rows.length ? ` ${count(grid.all_rows - rows.length)} more are left out.` : "";
  return element("section", { class: "curves" },
    element("h3", {}, title), note(meaning + (isLog ? " The scale is logarithmic." : "") + merging(grid) + leftOut),
    element("svg", { viewBox: `0 0 ${PLOT.width} ${top + height + 22}`, role: "img" },
      ticks, drawn, columns > 1 ? [below(0, "start"), below(columns - 1, "end")] : below(0, "middle")),
    element("p", { class: "legend" }, rows.map((row, n) => element("span", { class: `curve-${n}` }, row.name))));
}

function norms(title, meaning, grid, rowsAre) {
  if (!grid) return null;
  const scale = logScale(grid);
  const last = grid.rows[0].values.length - 1;
  const firstBad = grid.rows[0].values.findIndex((_, x) => grid.rows.some((row) => row.values[x] === "nan"));
  const slider = element("input", { type: "range", min: 0, max: last, value: firstBad < 0 ? last : firstBad });
  const [chosen, plots] = [element("span", {}), element("div", { class: "plots" })];
  const draw = () => {
    const column = Number(slider.value);
    chosen.replaceChildren(stepText(grid, column));
    plots.replaceChildren(heatMap(grid, scale, column), profile(grid, scale, column));
  };
  slider.addEventListener("input", draw);
  draw();
  const thinned = grid.all_rows > grid.rows.length
    ? ` Only ${grid.rows.length} of ${count(grid.all_rows)} ${rowsAre} are shown, evenly spaced.` : "";
  return element("section", { class: "norms" },
    element("h3", {}, title), note(meaning + merging(grid) + thinned), plots, element("label", {}, slider, chosen));
}

// Modules run from top to bottom. A distance of 0 has a column of its own, left of the scale.
function distances({ rtol, modules }) {
  const compared = modules.filter((row) => row.distance !== null);
  if (!compared.length) return null;
  const scale = logScale({ rows: [{ values: [rtol, ...compared.map((row) => row.distance)] }] });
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
