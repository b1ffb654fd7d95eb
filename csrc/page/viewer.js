// Shows a Trace. Only the rows that a reader has opened are in the document.

const ROWS_AT_ONCE = 200;
const MOST_IN_SUMMARY = 3;

class Viewer {
  // A narrow one stands beside another.
  constructor(trace, isNarrow) {
    this.trace = trace;
    this.rows = new Map(); // by node
    this.matches = element("div", { class: "matches" });
    this.path = element("div", { class: "path" });
    this.tree = element("div", { class: "tree", role: "tree" });
    const query = element("input", { type: "search", "aria-label": "Search", placeholder: "Search for an op, module, shape or file, or for %12 or #154" });
    query.addEventListener("input", () => this.search(query.value.trim()));
    const finder = (text, kind, what) => button(text, () => this.list(what, trace.withToken(kind), { opensFirst: true }));
    this.element = element("div", { class: "viewer" },
      isNarrow ? element("h3", {}, trace.file) : null,
      element("div", { class: "tools" }, query,
        finder("NaN and errors", "alarm", "with a NaN, an overflow or an error"),
        finder("dtype changes", "cast", "whose result has another precision")),
      trace.leftOut ? note(`The page holds ${count(trace.ops.length)} calls, and leaves out ${count(trace.leftOut)}. It has the first, the last, and those around findings.`) : null,
      this.matches, this.path, this.tree);
    this.fill(this.tree, trace.root, 0);
  }

  text(tokens) {
    return element("span", { class: "text" }, tokens.map(({ kind, text, id }) => {
      if (id) return button(text, () => this.follow(id), { class: `id ${kind}` });
      if (kind === "stats") {
        const [first, ...rest] = text.split(/(?= )/);
        return element("span", { class: kind }, first, element("span", { class: "rest" }, rest));
      }
      return kind === "plain" ? text : element("span", { class: kind }, text);
    }));
  }

  row(tokens, aside, action) {
    const row = element("div", { class: "row", role: "treeitem", tabindex: 0 }, this.text(tokens), element("span", { class: "faint" }, aside));
    row.addEventListener("click", () => getSelection().isCollapsed && action());
    row.addEventListener("keydown", (event) => event.key === "Enter" && event.target === row && action());
    return row;
  }

  opAside(op) {
    return `#${this.trace.index(op)} ${this.trace.place(op).source}`;
  }

  headingTokens(node) {
    const { kinds, inputs, outputs } = this.trace.summary(node);
    const listed = (tensors) => [
      ...tensors.slice(0, MOST_IN_SUMMARY).flatMap((tokens, i) => (i ? [plain(", "), ...tokens] : tokens)),
      plain(tensors.length > MOST_IN_SUMMARY ? ", …" : "")];
    return [
      { kind: "title", text: node.title },
      ...(outputs.length ? [plain(" ("), ...listed(inputs), plain(") -> "), ...listed(outputs)] : []),
      ...(kinds.has("alarm") ? [{ kind: "alarm", text: " [NaN, Inf or error]" }] : []),
      ...(kinds.has("cast") ? [{ kind: "cast", text: " [dtype changes]" }] : [])];
  }

  // A module with a single op shares its row.
  static shown(node) {
    return node.isModule && node.children.length === 1 && node.children[0].row ? node.children[0] : node;
  }

  rowOf(child) {
    const node = Viewer.shown(child);
    if (node.gap) {
      const steps = node.gap.steps ? ` --steps ${node.gap.steps.join("-")}` : "";
      return note(`${count(node.gap.calls)} calls are left out here. To see them: simple-trace show ${this.trace.file} --format tree${steps}`);
    }
    const name = node === child ? [] : [{ kind: "title", text: child.title }, plain(": ")];
    const row = node.row
      ? this.row([...name, ...this.trace.tokens(node)], this.opAside(node), () => this.toggle(node))
      : this.row(this.headingTokens(node), `${count(this.trace.summary(node).ops)} ops`, () => this.toggle(node));
    row.setAttribute("aria-expanded", false);
    this.rows.set(node, row);
    return row;
  }

  // Gives `box` the children of `node` that are near the one at `position`.
  fill(box, node, position) {
    const children = node.children ?? [];
    const rowsFrom = (start) => children.slice(start, start + ROWS_AT_ONCE).map((child) => this.rowOf(child));
    const more = (start, direction) => {
      const left = direction > 0 ? children.length - start : start + ROWS_AT_ONCE;
      if (left <= 0) return [];
      const link = element("p", { class: "note" }, button(`${count(left)} more`, () => {
        const parts = [rowsFrom(start), more(start + direction * ROWS_AT_ONCE, direction)];
        link.replaceWith(...(direction > 0 ? parts : parts.reverse()).flat());
      }, { class: "link" }));
      return [link];
    };
    // The rows before an op matter too, so they come along.
    const page = position - (position % ROWS_AT_ONCE);
    const start = Math.max(0, page - ROWS_AT_ONCE);
    const rows = [...(start < page ? rowsFrom(start) : []), ...rowsFrom(page)];
    box.replaceChildren(...more(start - ROWS_AT_ONCE, -1), ...rows, ...more(page + ROWS_AT_ONCE, 1));
    if (!node.row) return;
    const { op, kernel } = this.trace.line(node);
    const place = this.trace.place(node);
    const time = node.row[NANOSECONDS] < 0 ? "" : duration(node.row[NANOSECONDS]);
    box.prepend(note([`${op} on ${kernel}`, time, place.node, place.label, place.lines].filter(Boolean).join(" · ")));
  }

  isOpen(node) {
    return this.rows.get(node).getAttribute("aria-expanded") === "true";
  }

  toggle(node) {
    const row = this.rows.get(node);
    if (this.isOpen(node)) {
      row.nextElementSibling.remove();
      row.setAttribute("aria-expanded", false);
      return;
    }
    this.open(node);
    // A heading with nothing but another heading in it would cost a click for nothing.
    const inner = (node.children ?? []).filter((child) => Viewer.shown(child).title);
    if (node.title && inner.length === 1) this.toggle(inner[0]);
  }

  open(node) {
    const row = this.rows.get(node);
    row.setAttribute("aria-expanded", true);
    row.after(element("div", { class: "inside", role: "group" }));
    this.fill(row.nextElementSibling, node, 0);
  }

  // A program begins by making its weights, so a model's first op is the better place to start.
  goToModel() {
    const first = this.trace.ops.find((op) => this.trace.place(op).module) ?? this.trace.ops[0];
    if (first) this.goTo(first, 0.2);
  }

  // `height` is how far down the viewer it comes to stand.
  goTo(target, height = 0.6) {
    const path = [];
    for (let node = target; node.parent; node = node.parent) path.unshift(node);
    for (const child of path) {
      const node = Viewer.shown(child);
      if (!this.rows.get(node)?.isConnected) {
        const box = child.parent === this.trace.root ? this.tree : this.rows.get(child.parent).nextElementSibling;
        this.fill(box, child.parent, child.parent.children.indexOf(child));
      }
      if (node !== target && !this.isOpen(node)) this.open(node);
    }
    const outer = path.filter((node) => node.title && !node.isModule).map((node) => node.title);
    this.path.replaceChildren([...outer, this.trace.place(target).module].filter(Boolean).join(" › "));
    const row = this.rows.get(target);
    this.tree.querySelector(".chosen")?.classList.remove("chosen");
    row.classList.add("chosen");
    this.tree.scrollTop = row.offsetTop - this.tree.clientHeight * height;
  }

  // Ops that ran again in later steps are listed once, and nested ones only if there is no other.
  matchRows(what, ops) {
    const topLevel = ops.filter((op) => !op.parent.row);
    const found = topLevel.length ? topLevel : ops;
    const firstSteps = new Map();
    const firsts = found.filter(({ row }) => {
      const key = `${row[LINE]} ${row[PLACE]}`;
      if (!firstSteps.has(key)) firstSteps.set(key, row[STEP]);
      return firstSteps.get(key) === row[STEP];
    }).slice(0, ROWS_AT_ONCE);
    const heading = `${count(found.length)} ${found.length === 1 ? "op" : "ops"} ${what}`;
    const rows = firsts.map((op) => {
      const { headings } = this.trace.place(op);
      const where = [op.row[STEP] === null ? "" : `step ${op.row[STEP]}`, headings[0], this.trace.place(op).module.replace(/^[^.]*\./, "")];
      return this.row(this.trace.tokens(op), `${where.join(" ")} #${this.trace.index(op)}`, () => this.goTo(op));
    });
    return { first: firsts[0], elements: [note(heading + (firsts.length < found.length ? `, of which ${firsts.length} are listed` : "")), ...rows] };
  }

  list(what, ops, { opensFirst = false } = {}) {
    const { first, elements } = this.matchRows(what, ops);
    this.matches.replaceChildren(...elements);
    this.matches.scrollTop = 0;
    if (opensFirst && first) this.goTo(first);
  }

  follow(id) {
    const [maker] = this.trace.withTensor(id, "result");
    this.matches.replaceChildren(
      ...(maker ? this.matchRows(`made %${id}`, [maker]).elements : [note(`No op on this page made %${id}.`)]),
      ...this.matchRows(`used %${id}`, this.trace.withTensor(id, "argument")).elements);
    if (maker) this.goTo(maker);
  }

  search(text) {
    if (!text) return this.matches.replaceChildren();
    if (/^%\d+$/.test(text)) return this.follow(Number(text.slice(1)));
    const ops = text.startsWith("#")
      ? this.trace.ops.filter((op) => this.trace.index(op) === text.slice(1))
      : this.trace.search(text);
    this.list(`for “${text}”`, ops, { opensFirst: true });
  }
}
