// One recording's calls as a tree, from the rows of trace_rows.cpp. It knows nothing of the DOM.

const [THREAD, INDEX, DEPTH, STEP, PLACE, LINE, NANOSECONDS, BLANKS] = [0, 1, 2, 3, 4, 5, 6, 7];
// Token::Kind, in tree/op_line.h.
const TOKEN_KINDS = ["plain", "title", "argument", "result", "parameter", "type", "stats", "alarm", "cast", "faint"];

const plain = (text) => ({ kind: "plain", text });

// A node is an op, which has a `row`, a heading, which has a `title`, or a `gap` of missing calls.
class Trace {
  constructor({ file, threads, texts, places, lines, rows }) {
    Object.assign(this, { file, threads });
    this.places = places.map(([isHelper, ...numbers]) => {
      const [module, node, label, source, lines, ...headings] = numbers.map((number) => texts[number]);
      return { isHelper, module, node, label, source, lines, headings };
    });
    this.lines = lines.map(([op, kernel, ...pairs]) => {
      const tokens = [];
      for (let i = 0; i < pairs.length; i += 2) tokens.push({ kind: TOKEN_KINDS[pairs[i]], text: texts[pairs[i + 1]] });
      return { op: texts[op], kernel: texts[kernel], tokens, kinds: new Set(tokens.map((token) => token.kind)) };
    });
    this.root = { children: [] };
    this.ops = [];
    this.leftOut = 0;
    this.build(rows);
  }

  build(rows) {
    const add = (parent, node) => {
      node.parent = parent;
      (parent.children ??= []).push(node);
      return node;
    };
    const heading = (parent, title, isModule = false) => {
      const last = parent.children?.at(-1);
      return last?.title === title ? last : add(parent, { title, isModule });
    };
    // Other threads get a heading at the end, except for those on which autograd runs a device's
    // backward pass while the main thread waits.
    const others = new Map();
    const topOf = (row) => {
      const { headings, module, isHelper } = this.places[row[PLACE]];
      const { name, key } = this.threads[row[THREAD]];
      if (!others.has(key) && (isHelper || (name && headings[0] !== "backward")))
        others.set(key, { title: name.slice(0, -1) || `thread ${key}`, parent: this.root });
      let top = others.get(key) ?? this.root;
      if (row[STEP] !== null) top = heading(top, `step ${row[STEP]}`);
      return headings.reduce((outer, title, level) => heading(outer, title, level > 0 && module !== ""), top);
    };
    const open = this.threads.map(() => []);
    for (const row of rows) {
      if (!Array.isArray(row)) {
        this.leftOut += row.calls;
        add(this.root, { gap: row });
        for (const stack of open) stack.length = 0;
        continue;
      }
      const stack = open[row[THREAD]];
      while (stack.length && stack.at(-1).row[DEPTH] >= row[DEPTH]) stack.pop();
      stack.push(add(stack.at(-1) ?? topOf(row), { row }));
      this.ops.push(stack.at(-1));
    }
    this.root.children = this.root.children.concat([...others.values()]);
  }

  place(op) {
    return this.places[op.row[PLACE]];
  }

  line(op) {
    return this.lines[op.row[LINE]];
  }

  // As reports print it.
  index(op) {
    return this.threads[op.row[THREAD]].name + op.row[INDEX];
  }

  call(threadKey, index) {
    const thread = this.threads.findIndex(({ key }) => key === threadKey);
    return this.ops.find(({ row }) => row[INDEX] === index && row[THREAD] === thread);
  }

  // Its line, with the blanks filled in.
  tokens({ row }) {
    let next = BLANKS;
    return this.lines[row[LINE]].tokens.map((token) => {
      if (token.text) return token;
      const value = row[next++];
      return typeof value === "number" ? { ...token, text: `%${value}`, id: value } : { ...token, text: value };
    });
  }

  // The ops that have this tensor as their "argument", or as their "result".
  withTensor(id, kind) {
    return this.ops.filter((op) => op.row.includes(id, BLANKS) && this.tokens(op).some((token) => token.id === id && token.kind === kind));
  }

  // Each word must be in the op's line or in its location.
  search(text) {
    const words = text.toLowerCase().split(/\s+/).filter(Boolean);
    const lines = this.lines.map(({ op, tokens }) => `${op} ${tokens.map((token) => token.text).join("")}`.toLowerCase());
    const places = this.places.map(({ module, node, label, lines, headings }) => [module, node, label, lines, headings[0]].join(" ").toLowerCase());
    const tests = words.map((word) => {
      const inLine = lines.map((line) => line.includes(word));
      const inPlace = places.map((place) => place.includes(word));
      return (row) => inLine[row[LINE]] || inPlace[row[PLACE]]
        || row.some((value) => typeof value === "string" && value.toLowerCase().includes(word));
    });
    return this.ops.filter(({ row }) => tests.every((test) => test(row)));
  }

  withToken(kind) {
    return this.ops.filter((op) => this.line(op).kinds.has(kind));
  }

  // The ops that the program itself called.
  * topLevel(heading) {
    for (const child of heading.children ?? []) {
      if (child.row) yield child;
      else yield* this.topLevel(child);
    }
  }

  // How many ops a heading has, and which kinds of token. For a module's forward pass, also the
  // tensors that it reads from outside, and those that it ends with.
  summary(heading) {
    if (heading.summary) return heading.summary;
    const summary = { ops: 0, kinds: new Set(), inputs: [], outputs: [] };
    const known = new Set();
    for (const op of this.topLevel(heading)) {
      ++summary.ops;
      for (const kind of this.line(op).kinds) summary.kinds.add(kind);
      if (!heading.isModule || this.place(op).headings[0] !== "forward") continue;
      const tensors = tensorsIn(this.tokens(op));
      for (const { tokens, isResult, isParameter } of tensors) {
        if (!isResult && !isParameter && !known.has(tokens[0].text)) summary.inputs.push(tokens);
        known.add(tokens[0].text);
      }
      const results = tensors.filter((tensor) => tensor.isResult);
      if (results.length) summary.outputs = results.map((tensor) => tensor.tokens);
    }
    // Those with fewer than two dimensions are mostly counters and running statistics.
    const large = summary.inputs.filter((tokens) => tokens.at(-1).text.includes(","));
    if (large.length) summary.inputs = large;
    return (heading.summary = summary);
  }
}

// A tensor's tokens are its id and its name, if it has those, and then its type.
function tensorsIn(tokens) {
  const tensors = [];
  let next = { tokens: [] };
  for (const token of tokens) {
    if (token.id) next = { tokens: [token, plain(" ")], isResult: token.kind === "result" };
    if (token.kind === "parameter") next.isParameter = true;
    if (token.kind !== "type") continue;
    tensors.push({ ...next, tokens: [...next.tokens, token] });
    next = { tokens: [] };
  }
  return tensors;
}
