// Where the time goes, in the whole trace or in one scope. It is summed as `by_contract` in show.py sums it.
const steadyTime = (op) => (op.firstUse ? 0 : (op.time ?? 0));

function totals(chosen, keysOf) {
  const groups = new Map();
  for (const op of chosen) {
    for (const name of keysOf(op)) {
      if (!groups.has(name)) groups.set(name, { name, calls: 0, time: 0, firstUse: 0 });
      const group = groups.get(name);
      group.calls += 1;
      group[op.firstUse ? "firstUse" : "time"] += op.time ?? 0;
    }
  }
  return [...groups.values()].sort((a, b) => b.firstUse - a.firstUse);
}

// Only the scopes from the depth `outermost` inwards are listed.
function timePanel(title, chosen, outermost = 0) {
  const [all] = totals(chosen, () => [""]);
  const timed = chosen.filter(steadyTime);
  const span = (name, key) => [name, (row) => row[key], (row) => duration(row[key] || null)];
  const share = ["share", (row) => row.time, (row) => (row.time ? `${((100 * row.time) / all.time).toFixed(1)}%` : "")];
  const times = [span("time", "time"), share];
  const sums = [["calls", (row) => row.calls, (row) => grouped(row.calls)], ...times];
  if (all.firstUse) sums.push(span("first use", "firstUse"));
  const group = (name, keysOf) => sortable(`By ${name}`, totals(chosen, keysOf), [[name, (row) => row.name], ...sums], 2);
  const scopesOf = (op) => (op.path.length ? op.path.map((_, depth) => scopeAt(op, depth)).slice(outermost) : ["(none)"]);
  const took = timed.length ? `${counted(timed.length, "op")} took ${duration(all.time)}. ` : "";
  const firsts = all.firstUse ? `First uses took ${duration(all.firstUse)}. ${trace.firstUseNote}` : "";
  const named = [["op", (op) => op.index, (op) => opButton(op.index)], ["scope", (op) => op.scope]];
  const children = [
    element("h2", {}, title),
    element("p", {}, took + firsts || "These ops were not timed."),
    group("contract", (op) => [op.form.contract]),
    group("scope", scopesOf),
    sortable("The slowest ops", timed, [...named, ...times], 2),
  ];
  return { children, draw() {} };
}

function scopePanel({ first, last, depth }) {
  return timePanel(scopeAt(ops[first], depth), ops.slice(first, last + 1), depth + 1);
}
