// Lays out the page.

const data = JSON.parse(document.getElementById("data").textContent);
const traces = data.traces.map((given) => new Trace(given));
const viewers = element("div", { class: "viewers" });

// The calls of a finding that are on the page. `keep` may have dropped some.
function callsOf(found) {
  return found.calls.flatMap(({ file, thread, index, op }) => {
    const trace = traces.find((one) => one.file === file);
    const node = trace?.call(thread, index);
    return node && trace.line(node).op === op ? [{ trace, node, op }] : [];
  });
}

// Each gets a viewer of its own, side by side.
function view(...places) {
  const made = places.map(({ trace }) => new Viewer(trace, places.length > 1));
  viewers.replaceChildren(...made.map((viewer) => viewer.element));
  places.forEach(({ node }, i) => (node ? made[i].goTo(node) : made[i].goToModel()));
}

function finding(found) {
  const [heading, ...rest] = found.text.trimEnd().split("\n");
  const calls = callsOf(found);
  const link = (text, places) => button(text, () => {
    view(...places);
    viewers.scrollIntoView({ block: "nearest" });
  }, { class: "link" });
  const links = found.is_difference && calls.length === 2
    ? [link("Show both runs side by side", calls)]
    : calls.map((call) => link(`Show ${call.op} (#${call.trace.index(call.node)}) in ${call.trace.file}`, [call]));
  return element("article", { class: found.certain ? "finding" : "finding hint" },
    element("h3", {}, element("span", { class: "kind" }, found.kind), heading),
    element("pre", {}, rest.join("\n")),
    element("p", { class: "links" }, links));
}

function traceSection() {
  const choice = element("select", { "aria-label": "Recording" }, traces.map((trace) => element("option", {}, trace.file)));
  choice.addEventListener("change", () => view({ trace: traces[choice.selectedIndex] }));
  return element("section", { id: "trace" },
    element("h2", {}, "Trace ", traces.length > 1 ? choice : null),
    note("Click a heading or an op to open it, and a tensor such as %12 to see which op made it and which use it."),
    viewers);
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
  const { unit } = data.plots;
  const grid = (name) => data.plots[name] && { ...data.plots[name], unit, has_steps: data.steps !== null };
  const steps = data.steps ? ` in steps ${data.steps[0]}–${data.steps[1]}` : "";
  return element("section", { class: "run" },
    element("h2", {}, data.file),
    note(`${count(data.ops)} ops${steps}.`),
    data.notes.map(note),
    element("div", { class: "plots" },
      curves("Loss", `The largest that each line gave to backward() in a ${unit}.`, grid("losses"), normText),
      curves("Memory", `The peak of each ${unit}.`, grid("memory"), size, { fromZero: true })),
    norms("Activation norms", "The last result of each module's own ops.", grid("activations"), "modules"),
    norms("Gradient norms", "Each parameter's gradient as its optimizer found it, or else as the backward pass left it.",
      grid("gradients"), "parameters"),
    norms("Relative updates", "How far each step moved each parameter, as a share of its norm, from a sample of its elements.",
      grid("updates"), "parameters"),
    times(data));
}

document.getElementById("page").append(
  element("section", { id: "findings" },
    element("h2", {}, "Findings"),
    data.incomplete ? element("p", {}, data.incomplete) : null,
    data.findings.length ? data.findings.map(finding) : element("p", {}, data.all_clear),
    data.notes.map((text) => element("p", {}, text)),
    data.coverage.map(note),
    data.findings_left_out ? note(`${data.findings_left_out} more findings are left out.`) : null,
    data.agreement ? element("pre", {}, data.agreement) : null),
  ...[data.distances && distances(data.distances)].filter(Boolean),
  ...(data.other_failures.length ? [element("section", {},
    element("h2", {}, "Ops that failed without ending the program"),
    data.other_failures.map((failed) => finding({ ...failed, certain: false })))] : []),
  traceSection(),
  ...data.runs.map(run),
  ...(data.runs_left_out ? [note(`${data.runs_left_out} more recordings were searched, but are not shown.`)] : []));

const first = data.findings.find((found) => found.is_difference) ?? data.findings[0];
const places = first ? callsOf(first).slice(0, first.is_difference ? 2 : 1) : [];
view(...(places.length ? places : traces.slice(0, 1).map((trace) => ({ trace }))));
