// All that the trace says of one op.
const BOUND_LEVEL = 32; // the heat map's level for an error of exactly the bound, as in data.py
const NON_FINITE_LEVEL = 2 * BOUND_LEVEL + 1;
const FIRST_LEVEL = "0".charCodeAt(0);
const MOST_LISTED = 40;

// A panel is its elements, and a function that draws its pictures.
function opPanel(op) {
  const { form } = op;
  const links = (indices) => [
    ...indices.slice(0, MOST_LISTED).map(opButton),
    ...(indices.length > MOST_LISTED ? [`and ${grouped(indices.length - MOST_LISTED)} more`] : []),
  ];
  const figures = [op.histogram && histogram(op.histogram), op.heat && heatMap(op.heat)].filter(Boolean);
  const more = form.dispatches.length - MOST_LISTED;
  const children = [
    element("h2", {}, `${op.index} ${form.contract}`),
    element("p", { class: `verdict ${healthClass(op)}` }, verdict(op), op.carries ? ` Its output holds ${op.carries.text}.` : ""),
    ...nanNotices(op),
    ...comparisonNotices(op),
    facts({
      scope: op.scope,
      source: op.source,
      contract: `${form.contract}, version ${form.version}; error bound: ${form.bound}`,
      inputs: form.inputs.join(", "),
      outputs: form.outputs.join(", "),
      attributes: form.attributes,
      fuses: form.parts.map((one, place) => part(one, trace.strings[op.partScopes[place]])),
      kernels: form.kernels,
      speed: speed(op),
      producers: links(op.from),
      consumers: links(op.to),
    }),
    element("div", { class: "pictures" }, ...figures.map(({ figure }) => figure)),
    element("h3", {}, form.sliced ? "Dispatches of the larger call that this was cut from" : "Dispatches"),
    ...form.dispatches.slice(0, MOST_LISTED).map((one, place) => dispatch(one, op.times[place], !place)),
    form.dispatches.length ? (more > 0 ? `and ${grouped(more)} more` : "") : "None.",
  ];
  return { children, draw: () => figures.forEach(({ draw }) => draw()) };
}

function part({ contract, attributes, source }, scope) {
  const where = [scope, source].filter(Boolean).join(", ");
  return element("div", { class: "part" }, element("b", {}, contract), attributes && ` ${attributes}`, element("small", {}, where));
}

function verdict(op) {
  return {
    passed: op.ratio ? `Within its bound: the worst error is ${op.ratio} of it.` : "Within its bound.",
    failed: `Breaks its contract: ${op.reason}.`,
    unchecked: `Unchecked, as ${op.reason}.`,
    "in flight": "In flight when the program ended or lost its device.",
  }[op.status];
}

function speed({ time, form, firstUse }) {
  if (firstUse) return `${duration(time)} at a kernel's first use, which may include compiling it`;
  if (!time || form.sliced) return duration(time);
  const rate = (amount, unit) => amount && `${Number((amount / time).toPrecision(3))} ${unit}`;
  return [duration(time), rate(form.flops, "GFLOP/s"), rate(form.bytes, "GB/s")].filter(Boolean).join(", ");
}

function facts(entries) {
  const rows = Object.entries(entries)
    .filter(([, value]) => value.length)
    .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, ...[value].flat())]);
  return element("dl", {}, ...rows);
}

function dispatch(one, time, open) {
  const pairs = (values) => Object.entries(values).map(([name, value]) => `${name}=${value}`).join(" ");
  const title = [one.kernel, `${one.workgroups.join(" × ")} workgroups`, duration(time)];
  return element(
    "details",
    open ? { open: "" } : {},
    element("summary", {}, title.filter(Boolean).join(", ")),
    facts({
      buffers: one.buffers.map(({ name, access }) => `${name} (${access})`).join(", "),
      push: pairs(one.push_constants),
      constants: pairs(one.specialization_constants),
    }),
  );
}

function picture(title, captions, paint) {
  const canvas = element("canvas", { role: "img", "aria-label": `${title}: ${captions.join(", ")}` });
  const caption = element("figcaption", { class: "caption" }, ...captions.map((c) => element("span", {}, c)));
  return {
    figure: element("figure", {}, element("h3", {}, title), canvas, caption),
    draw: () => paint(surface(canvas)),
  };
}

function histogram({ range, counts, nonfinite }) {
  const middle = nonfinite ? `${grouped(nonfinite)} NaN or infinite` : "counts on a log scale";
  return picture("Output values", [String(range[0]), middle, String(range[1])], ({ context, width, height }) => {
    const tallest = Math.log1p(Math.max(1, ...counts));
    const step = width / counts.length;
    context.fillStyle = themeColor("--accent");
    counts.forEach((count, bin) => {
      const bar = ((height - 6) * Math.log1p(count)) / tallest;
      context.fillRect(bin * step, height - bar, step - 1, bar);
    });
  });
}

function heatMap({ size, columns, cells }) {
  const nonFinite = String.fromCharCode(FIRST_LEVEL + NON_FINITE_LEVEL);
  const legend = `blank: exact, blue: in bounds, red: beyond${cells.includes(nonFinite) ? ", amber: NaN or infinite" : ""}`;
  const captions = [`${grouped(size[0])} × ${grouped(size[1])}`, legend];
  return picture("Error", captions, ({ context, width, height }) => {
    const [across, down] = [width / columns, height / (cells.length / columns)];
    const [within, beyond, amber] = ["--accent", "--bad", "--non-finite"].map((name) => themeColor(name));
    for (let cell = 0; cell < cells.length; cell++) {
      const level = (cells.charCodeAt(cell) - FIRST_LEVEL) / BOUND_LEVEL;
      const [x, y] = [(cell % columns) * across, Math.floor(cell / columns) * down];
      const [left, top] = [Math.round(x), Math.round(y)];
      context.fillStyle = cells[cell] === nonFinite ? amber : level > 1 ? beyond : within;
      context.globalAlpha = level > 1 ? Math.min(1, 0.55 + 0.45 * (level - 1)) : 0.5 * level;
      context.fillRect(left, top, Math.round(x + across) - left, Math.round(y + down) - top);
    }
  });
}
