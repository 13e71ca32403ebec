// How far this run is from another run (`drift`) or from a reference (`compare`), layer by layer.
const MOST_LAYERS = 300;
const MOST_TICKS = 3;

// JSON has no infinity and no NaN, so those come as text.
const asNumber = (value) => (value === "inf" ? Infinity : Number(value));

function figure(value) {
  const number = asNumber(value);
  if (!Number.isFinite(number)) return number > 0 ? "∞" : "unknown";
  return number && (number < 0.01 || number >= 1000) ? number.toExponential(1) : String(Number(number.toPrecision(3)));
}

const numberColumn = (name, key, cell = (row) => figure(row[key])) => [name, (row) => asNumber(row[key]), cell];
const effectOf = (row) => (row.measured ? "" : "~") + figure(row.effect);

const COMPARISONS = {
  drift: {
    title: "Drift",
    blame: numberColumn("largest effect", "effect", effectOf),
    meaning:
      "An error is the norm of the other run's difference, over the norm of this run's result. An op's effect is" +
      " the error that it alone causes in the run's results, and ~ marks an estimate.",
    fine: "No op adds an error that reaches the run's results.",
    worst: "The worst layer is ",
    accuses: (row) => [opButton(row.index), ` in ${row.label || "no scope"} has the largest effect, ${effectOf(row)}.`],
    describes: (row) =>
      `The other run's error is ${figure(row.error)} in ${row.label || "this result"}. This op adds ${figure(row.added)},` +
      ` with an effect of ${effectOf(row)} on the run's results.`,
    table: "What each op adds",
    columns: [
      numberColumn("effect", "effect", effectOf),
      numberColumn("adds", "added"),
      numberColumn("error", "error"),
      numberColumn("cosine", "cosine", (row) => Number(row.cosine).toFixed(7)),
    ],
  },
  compare: {
    title: "Comparison with the reference",
    blame: numberColumn("most added", "added"),
    meaning:
      "An error is the norm of the difference, over the norm of the reference's value. A module adds what is left" +
      " when it is given the reference's inputs, and it differs if that is more than rounding allows.",
    fine: "No module differs by more than rounding explains.",
    worst: "The first difference is in ",
    accuses: (row) => [`${row.label} differs at `, opButton(row.index), `, from ${row.source}. ${row.hint}`],
    describes: (row) =>
      `In ${row.label}, ${row.value} ${row.failed ? "differs from" : "agrees with"} the reference. It adds an` +
      ` error of ${figure(row.added)}, and rounding explains ${figure(row.allowed)}. ${row.hint}`,
    table: "What each module adds",
    columns: [
      numberColumn("adds", "added"),
      numberColumn("allowed", "allowed"),
      numberColumn("error", "error"),
      ["verdict", (row) => (row.failed ? "differs" : "agrees")],
    ],
  },
};

for (const { index, failed } of trace.comparisons.compare?.rows ?? []) ops[index].differs ||= failed;

function comparisonPanel(name) {
  const [kind, { rows, layers, worst, notes = [], remarks = {} }] = [COMPARISONS[name], trace.comparisons[name]];
  const layer = layers.find(({ culprit }) => culprit === worst);
  const named = [["op", (row) => row.index, (row) => opButton(row.index)], ["scope", (row) => row.label]];
  const headline = layer
    ? [kind.worst, element("b", {}, layer.label), ": ", ...kind.accuses(rows[worst])]
    : [rows.length ? kind.fine : "Nothing was compared, since no module of the reference has a partner in the trace."];
  const plot = layerPlot(layers, layer, rows, kind.blame);
  const children = [
    element("h2", {}, kind.title),
    element("p", { class: "notice headline" }, ...headline),
    ...notes.map((note) => element("p", { class: "notice warning" }, note)),
    rows.length ? plot : "",
    element("p", { class: "faint" }, kind.meaning),
    ...Object.entries(remarks).map(([title, lines]) => (lines.length ? foldedList(title, lines) : "")),
    sortable(kind.table, rows, [...named, ...kind.columns], 2),
  ];
  function draw() {
    const row = plot.querySelector(".worst");
    if (row) plot.scrollTop = row.offsetTop - plot.clientHeight / 2;
  }
  return { children, draw };
}

function foldedList(title, lines) {
  const summary = element("summary", {}, `${title}: ${grouped(lines.length)}`);
  return element("details", {}, summary, ...lines.slice(0, MOST_ROWS).map((line) => element("div", {}, line)));
}

function comparisonNotices(op) {
  return Object.entries(trace.comparisons).flatMap(([name, { rows }]) =>
    rows
      .filter((row) => row.index === op.index)
      .map((row) => element("p", { class: `notice ${row.failed ? "failed" : ""}` }, COMPARISONS[name].describes(row))),
  );
}

// A row for each layer, with its error on a log scale and its culprit's blame on a linear one.
function layerPlot(every, worst, rows, [blameTitle, blameOf, blameText]) {
  const middle = Math.max(0, every.indexOf(worst));
  const start = clamp(middle - MOST_LAYERS / 2, 0, every.length - MOST_LAYERS);
  const layers = every.slice(start, start + MOST_LAYERS);
  const errors = layers.map(({ error }) => asNumber(error));
  const culprits = layers.map(({ culprit }) => rows[culprit]);
  const [errorScale, blameScale] = [logScale(errors), linearScale(culprits.map(blameOf))];
  const count = layers.length < every.length ? `${layers.length} of ${grouped(every.length)} layers` : "layer";
  const titles = [count, "error (log scale)", blameTitle].map((title) => element("span", {}, title));
  const lines = layers.map(({ label }, at) =>
    element(
      "div",
      { class: `layer ${layers[at] === worst ? "worst" : culprits[at].failed ? "failed" : ""}` },
      button(label, () => pick(culprits[at].index), { title: label }),
      ...bar(errors[at], errorScale, figure(errors[at])),
      ...bar(blameOf(culprits[at]), blameScale, blameText(culprits[at])),
    ),
  );
  return element("div", { class: "plot" }, element("div", { class: "layer titles" }, ...titles, axis(errorScale)), ...lines);
}

// A scale gives each value's place in percent. If any value is infinite, the finite ones leave room for it.
function scale(values, fraction, ticks = []) {
  const hasInfinity = values.includes(Infinity);
  const place = (value) => (value === Infinity ? 100 : value > 0 ? (hasInfinity ? 65 : 100) * fraction(value) : 0);
  return { place, ticks: hasInfinity ? [...ticks, Infinity] : ticks };
}

const plottable = (values) => values.filter((value) => value > 0 && value < Infinity);

function linearScale(values) {
  const most = Math.max(...plottable(values));
  return scale(values, (value) => value / most);
}

function logScale(values) {
  const decades = plottable(values).map(Math.log10);
  const [low, high] = [Math.ceil(Math.min(...decades)) - 1, Math.ceil(Math.max(...decades))];
  const step = Math.ceil((high - low + 1) / (MOST_TICKS - values.includes(Infinity)));
  const ticks = [];
  for (let decade = high; decade >= low; decade -= step) ticks.push(10 ** decade);
  return scale(values, (value) => (Math.log10(value) - low) / (high - low), ticks);
}

function axis({ place, ticks }) {
  const labels = ticks.map((tick) => {
    const label = element("span", {}, tick === Infinity ? "∞" : tick >= 1 && tick < 1000 ? String(tick) : tick.toExponential(0));
    label.style.left = `${place(tick)}%`;
    return label;
  });
  return element("div", { class: "track axis" }, ...labels);
}

function bar(value, { place }, text) {
  const filled = element("div", { class: value === Infinity ? "bar infinite" : "bar" });
  filled.style.width = `${place(value)}%`;
  return [element("div", { class: "track" }, filled), element("span", { class: "figure" }, text)];
}
