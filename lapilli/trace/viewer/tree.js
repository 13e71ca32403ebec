// The ops by scope. Only the rows in sight are in the document, so any length stays quick.
const ROW = 24;

class Tree {
  constructor(onSelect) {
    this.onSelect = onSelect;
    this.box = byId("tree");
    this.nodes = []; // scopes and ops, each scope before what it holds
    this.leaves = []; // by the op's index
    this.wanted = null; // the search's test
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
        holders.push(add({ name, open: true, time: 0, faulty: false, first: op.index }));
      }
      for (const holder of holders) {
        holder.time += op.firstUse ? 0 : (op.time ?? 0);
        holder.last = op.index;
        holder.faulty ||= op.faulty;
      }
      this.leaves.push(add({ op, name: op.form.contract, time: op.time, faulty: op.faulty }));
    }
  }

  search(text) {
    this.wanted = searchFor(text);
    if (this.wanted) for (const node of this.nodes) node.open = true;
    this.list();
    const first = this.rows.find((node) => node.op);
    if (this.rows.includes(this.current)) this.move(this.current);
    else if (first) this.move(first);
  }

  list() {
    const all = !this.wanted;
    let found = 0;
    for (const node of this.nodes) node.wanted = all;
    for (const leaf of all ? [] : this.leaves) {
      if (!this.wanted(leaf.op)) continue;
      found += 1;
      for (let node = leaf; node && !node.wanted; node = node.parent) node.wanted = true;
    }
    this.rows = this.nodes.filter((node) => {
      node.shown = node.wanted && (!node.parent || (node.parent.shown && node.parent.open));
      return node.shown;
    });
    byId("matches").textContent = `${all ? "" : `${grouped(found)} of `}${grouped(ops.length)} ops`;
    byId("no-match").hidden = all || found > 0;
    byId("rows").style.height = `${this.rows.length * ROW}px`;
    this.draw();
  }

  // Show an op or a scope that was picked elsewhere, whatever hides it.
  reveal(node) {
    if (!node.wanted) {
      byId("search").value = "";
      this.wanted = null;
    }
    for (let above = node.parent; above; above = above.parent) above.open = true;
    if (!node.shown) this.list();
    this.move(node, true);
  }

  move(node, centre = false) {
    this.current = node;
    const top = this.rows.indexOf(node) * ROW;
    const room = this.box.clientHeight - ROW;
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
    const page = Math.floor(this.box.clientHeight / ROW);
    const steps = {
      ArrowDown: 1, j: 1, ArrowUp: -1, k: -1,
      PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity,
    };
    if (event.key in steps) {
      const place = this.rows.indexOf(node) + steps[event.key];
      this.move(this.rows[clamp(place, 0, this.rows.length - 1)]);
    } else if (event.key === "ArrowLeft") {
      if (!node.op && node.open) this.fold(node, false);
      else if (node.parent) this.move(node.parent);
    } else if (event.key === "ArrowRight" || event.key === "Enter") {
      if (!node.op) this.fold(node, event.key === "ArrowRight" || !node.open);
    } else {
      return;
    }
    event.preventDefault();
  }

  draw() {
    const first = Math.floor(this.box.scrollTop / ROW);
    const inSight = this.rows.slice(first, first + Math.ceil(this.box.clientHeight / ROW) + 1);
    byId("rows").replaceChildren(...inSight.map((node, place) => this.row(node, first + place)));
    if (this.current) this.box.setAttribute("aria-activedescendant", `row-${this.current.id}`);
  }

  row(node, place) {
    const { op } = node;
    const span = (name, text) => element("span", { class: name }, text);
    const row = element(
      "div",
      {
        id: `row-${node.id}`,
        class: "row",
        role: "treeitem",
        "aria-level": node.depth + 1,
        "aria-selected": node === this.current,
        ...(op ? { title: op.status } : { "aria-expanded": node.open }),
      },
      op ? span(`mark ${statusClass(op.status)}`, MARKS[op.status]) : span("mark", node.open ? "▾" : "▸"),
      op ? span("index", String(op.index)) : "",
      span(node.faulty ? "name failed" : "name", node.name),
      span("result", op ? op.form.result : ""),
      op?.origin ? span("in-flight", "NaN/∞") : "",
      op?.firstUse ? span("index", "first use") : "",
      span("time", node.time ? duration(node.time) : ""),
    );
    row.style.top = `${place * ROW}px`;
    row.style.paddingLeft = `${14 + 14 * node.depth}px`;
    row.addEventListener("click", () => {
      if (!op) this.fold(node, !node.open);
      this.move(node);
    });
    return row;
  }
}
