// Where the time goes, in the whole trace or in one scope, and how another run drifts from this one.
const MOST_ROWS = 200;

// Each column is [title, the value to sort by, the cell]. A click on a title sorts by it.
function sortable(title, rows, columns, first) {
  const body = element("tbody", {});
  const heads = columns.map(([name], place) => {
    const button = element("button", { type: "button" }, name);
    button.addEventListener("click", () => {
      const now = heads[place].getAttribute("aria-sort");
      sort(place, now ? now === "ascending" : isNumeric(place));
    });
    return element("th", { scope: "col" }, button);
  });
  const isNumeric = (place) => typeof columns[place][1](rows[0]) === "number";
  const order = new Intl.Collator("en", { numeric: true });
  function sort(place, descending) {
    const value = columns[place][1];
    const compare = isNumeric(place) ? (a, b) => a - b || 0 : order.compare;
    const sorted = [...rows].sort((a, b) => compare(value(a), value(b)) * (descending ? -1 : 1));
    for (const head of heads) head.removeAttribute("aria-sort");
    heads[place].setAttribute("aria-sort", descending ? "descending" : "ascending");
    const cells = (row) => columns.map(([, value, cell = value]) => element("td", {}, cell(row)));
    body.replaceChildren(...sorted.slice(0, MOST_ROWS).map((row) => element("tr", {}, ...cells(row))));
  }
  if (!rows.length) return "";
  sort(first, true);
  const caption = rows.length > MOST_ROWS ? `${title}: ${MOST_ROWS} of ${grouped(rows.length)}` : title;
  const head = element("thead", {}, element("tr", {}, ...heads));
  return element("div", { class: "rows" }, element("table", {}, element("caption", {}, caption), head, body));
}

function totals(timed, keysOf) {
  const groups = new Map();
  for (const op of timed) {
    for (const name of keysOf(op)) {
      if (!groups.has(name)) groups.set(name, { name, calls: 0, time: 0 });
      groups.get(name).calls += 1;
      groups.get(name).time += op.time;
    }
  }
  return [...groups.values()];
}

function timePanel(title, chosen) {
  const timed = chosen.filter((op) => op.time && !op.firstUse);
  const firsts = chosen.filter((op) => op.firstUse);
  const sum = (some) => some.reduce((total, op) => total + (op.time ?? 0), 0);
  const whole = sum(timed);
  const time = ["time", (row) => row.time, (row) => duration(row.time)];
  const share = ["share", (row) => row.time, (row) => `${((100 * row.time) / whole).toFixed(1)}%`];
  const calls = ["calls", (row) => row.calls, (row) => grouped(row.calls)];
  const group = (name, keysOf) =>
    sortable(`By ${name}`, totals(timed, keysOf), [[name, (row) => row.name], calls, time, share], 2);
  const scopesOf = ({ path }) => (path.length ? path.map((_, n) => scopeOf(path.slice(0, n + 1))) : ["(none)"]);
  const left =
    ` Left out: ${grouped(firsts.length)} that used a kernel for the first time, which may include` +
    ` compiling it (${duration(sum(firsts))}). Record a second call to time those too.`;
  const named = [["op", (op) => op.index, (op) => opButton(op.index)], ["scope", (op) => op.scope]];
  const children = [
    element("h2", {}, title),
    element("p", {}, `${grouped(timed.length)} ops took ${duration(whole)}.${firsts.length ? left : ""}`),
    group("contract", (op) => [op.form.contract]),
    group("scope", scopesOf),
    sortable("The slowest ops", timed, [...named, ["result", (op) => op.form.result], time, share], 3),
  ];
  return { children, draw() {} };
}

function scopePanel({ first, last, depth }) {
  return timePanel(scopeOf(ops[first].path.slice(0, depth + 1)), ops.slice(first, last + 1));
}

function driftPanel() {
  const numbers = (row) => {
    const read = (value) => (value === "inf" ? Infinity : Number(value));
    return { ...row, error: read(row.error), added: read(row.added) };
  };
  const [rows, layers] = [trace.drift.rows.map(numbers), trace.drift.layers.map(numbers)];
  const figure = (name, digits) => [name, (row) => row[name], (row) => Number(row[name]).toPrecision(digits)];
  const op = ["op", (row) => row.index, (row) => opButton(row.index)];
  const plot = picture("Error by layer", [layers[0].layer, "on a log scale", layers.at(-1).layer], (area) =>
    plotErrors(area, layers.map((row) => row.error)),
  );
  plot.figure.className = "plot";
  const children = [
    element("h2", {}, "Drift"),
    element("p", {}, "An error is the norm of the other run's difference, over the norm of this run's result."),
    plot.figure,
    sortable("What each op adds", rows, [op, ["scope", (row) => row.scope], figure("added", 3), figure("error", 3)], 2),
    sortable("Layers", layers, [op, ["layer", (row) => row.layer], figure("error", 3), figure("cosine", 7)], 2),
  ];
  return { children, draw: plot.draw };
}

// An error of zero lies on the floor, and an infinite one in red on the ceiling.
function plotErrors({ context, width, height }, errors) {
  const decades = errors.map(Math.log10).filter(Number.isFinite);
  const low = Math.floor(decades.reduce((a, b) => Math.min(a, b), decades[0] ?? -7));
  const high = Math.ceil(decades.reduce((a, b) => Math.max(a, b), low + 1));
  const x = (place) => 44 + ((width - 52) * (place + 0.5)) / errors.length;
  const y = (decade) => 10 + ((height - 20) * (high - clamp(decade, low, high))) / (high - low);
  context.font = "11px system-ui, sans-serif";
  context.textBaseline = "middle";
  for (let decade = low; decade <= high; decade += Math.ceil((high - low) / 8)) {
    context.fillStyle = themeColor("--line");
    context.fillRect(44, y(decade), width, 1);
    context.fillStyle = themeColor("--faint");
    context.fillText(`1e${decade}`, 6, y(decade));
  }
  const points = errors.map((error, place) => [x(place), y(Math.log10(error))]);
  context.strokeStyle = themeColor("--accent");
  for (const point of points) context.lineTo(...point);
  context.stroke();
  const colors = [themeColor("--bad"), themeColor("--accent")];
  points.forEach(([left, top], place) => {
    context.fillStyle = colors[Number(Number.isFinite(errors[place]))];
    context.fillRect(left - 3, top - 3, 6, 6);
  });
}
