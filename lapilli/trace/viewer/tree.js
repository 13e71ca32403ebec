// The ops by scope, or a search's matches as a list. Only the rows in sight are in the document, so any
// length stays quick.
const TREE_ROW = 24;
const MATCH_ROW = 44;

class Tree {
  // The user's moves are made inside `navigate`, so that Back can undo them.
  constructor(onSelect, navigate) {
    this.onSelect = onSelect;
    this.navigate = navigate;
    this.box = byId("tree");
    this.nodes = []; // scopes and ops, each scope before what it holds
    this.leaves = []; // by the op's index
    this.query = new Search("");
    this.current = null;
    this.grow();
    this.list();
    this.box.addEventListener("scroll", () => this.draw());
    this.box.addEventListener("keydown", (event) => this.press(event));
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  grow() {
    const holders = [];
    const add = (fields) => {
      const node = { parent: holders.at(-1), depth: holders.length, id: this.nodes.length, ...fields };
      this.nodes.push(node);
      return node;
    };
    for (const op of ops) {
      const differs = holders.findIndex((holder, depth) => holder.name !== op.path[depth]);
      if (differs >= 0) holders.length = differs;
      for (const name of op.path.slice(holders.length)) {
        holders.push(add({ name, open: true, time: 0, first: op.index }));
      }
      for (const holder of holders) {
        holder.time += steadyTime(op);
        holder.last = op.index;
        holder.faulty ||= op.faulty;
        holder.tainted ||= op.tainted;
      }
      this.leaves.push(add({ op, name: op.form.contract, time: op.time, faulty: op.faulty, tainted: op.tainted }));
    }
  }

  // All that Back restores of the tree.
  get place() {
    const folded = new Set(this.nodes.filter((node) => !node.op && !node.open));
    return { text: this.query.text, folded, current: this.current, scroll: this.box.scrollTop };
  }

  set place({ text, folded, current, scroll }) {
    this.setQuery(text);
    for (const node of this.nodes) node.open = !folded.has(node);
    this.current = current;
    this.list();
    this.box.scrollTop = scroll;
    this.draw();
  }

  setQuery(text) {
    this.query = new Search(text);
    if (byId("search").value !== text) byId("search").value = text;
  }

  search(text) {
    this.setQuery(text);
    this.list();
    const stays = this.current && (!this.query.words.length || this.rows.includes(this.current));
    const node = stays ? this.current : this.rows[0];
    if (node) this.reveal(node);
  }

  list() {
    const searching = this.query.words.length > 0;
    for (const node of this.nodes) node.unfolded = !node.parent || (node.parent.unfolded && node.parent.open);
    this.rows = searching
      ? this.leaves.filter(({ op }) => this.query.matches(op))
      : this.nodes.filter((node) => node.unfolded);
    this.rowHeight = searching ? MATCH_ROW : TREE_ROW;
    byId("matches").textContent = `${searching ? `${grouped(this.rows.length)} of ` : ""}${counted(ops.length, "op")}`;
    byId("no-match").textContent = searching && !this.rows.length ? this.query.whyNothingMatches() : "";
    byId("rows").style.height = `${this.rows.length * this.rowHeight}px`;
    this.draw();
  }

  // Show an op or a scope that was picked elsewhere, whatever hides it.
  reveal(node) {
    if (!this.rows.includes(node)) {
      this.setQuery("");
      for (let above = node.parent; above; above = above.parent) above.open = true;
      this.list();
    }
    this.move(node, true);
  }

  move(node, centre = false) {
    this.current = node;
    const top = this.rows.indexOf(node) * this.rowHeight;
    const room = this.box.clientHeight - this.rowHeight;
    const nearest = clamp(this.box.scrollTop, top - room, top);
    if (nearest !== this.box.scrollTop) this.box.scrollTop = centre ? top - room / 2 : nearest;
    this.draw();
    this.onSelect(node);
  }

  fold(node, open) {
    node.open = open;
    this.list();
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.rows.length) return;
    const node = this.current ?? this.rows[0];
    const page = Math.floor(this.box.clientHeight / this.rowHeight);
    const steps = {
      ArrowDown: 1, j: 1, ArrowUp: -1, k: -1,
      PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity,
    };
    if (Object.hasOwn(steps, event.key)) {
      const place = this.rows.indexOf(this.current) + steps[event.key];
      this.navigate(() => this.move(this.rows[clamp(place, 0, this.rows.length - 1)]));
    } else if (event.key === "ArrowLeft") {
      if (!node.op && node.open) this.fold(node, false);
      else if (this.rows.includes(node.parent)) this.navigate(() => this.move(node.parent));
    } else if (event.key === "ArrowRight" || event.key === "Enter") {
      if (!node.op) this.fold(node, event.key === "ArrowRight" || !node.open);
    } else {
      return;
    }
    event.preventDefault();
  }

  draw() {
    const first = Math.floor(this.box.scrollTop / this.rowHeight);
    const inSight = this.rows.slice(first, first + Math.ceil(this.box.clientHeight / this.rowHeight) + 1);
    byId("rows").replaceChildren(...inSight.map((node, place) => this.row(node, first + place)));
    if (this.current) this.box.setAttribute("aria-activedescendant", `row-${this.current.id}`);
  }

  row(node, place) {
    const { op } = node;
    const span = (name, ...children) => element("span", { class: name }, ...children);
    const trouble = node.faulty ? "failed" : node.tainted ? "warning" : "";
    const mark = op
      ? span(`mark ${healthClass(op)}`, trouble === "warning" ? "!" : MARKS[op.status])
      : span("mark", node.open ? "▾" : "▸");
    const reasons = op ? this.query.reasons(op) : [];
    const badge = op && nanBadge(op);
    const row = element(
      "div",
      {
        id: `row-${node.id}`,
        class: "row",
        role: "treeitem",
        "aria-level": node.depth + 1,
        "aria-selected": node === this.current,
        ...(op ? { title: `${op.scope} ${op.form.result}: ${op.status}` } : { title: node.name, "aria-expanded": node.open }),
      },
      mark,
      op ? span("index", String(op.index)) : "",
      span(`name ${trouble}`, node.name),
      span("result", reasons.length ? op.scope : (op?.form.result ?? "")),
      badge ? span(`badge ${op.tainted ? "warning" : "faint"}`, badge) : "",
      op?.differs ? span("badge failed", "differs") : "",
      span("time", op?.firstUse ? "first use" : duration(node.time || null)),
      reasons.length ? span("why", ...reasons) : "",
    );
    row.style.top = `${place * this.rowHeight}px`;
    row.style.height = `${this.rowHeight}px`;
    row.style.paddingLeft = `${10 + (reasons.length ? 0 : 14 * node.depth)}px`;
    // A click selects a scope. One on its arrow, or a second one, folds it.
    row.addEventListener("click", ({ target }) => {
      const folds = !op && (target === mark || node === this.current);
      this.navigate(() => {
        if (folds) this.fold(node, !node.open);
        this.move(node);
      });
    });
    return row;
  }
}
