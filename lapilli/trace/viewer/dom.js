// The trace's data, and helpers. Text from the trace only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("data").textContent);
const ops = trace.ops;

// A module's path has a level for its layer, as in "layers.3" and ".mlp".
const NEXT_LEVEL = /\/|(?<=\d)(?=\.[A-Za-z_])/;
const scopeOf = (path) => path.join("/").replace(/(?<=\d)\/(?=\.[A-Za-z_])/g, "");

const scopePaths = new Map();
ops.forEach((op, index) => {
  op.index = index;
  op.form = trace.forms[op.form];
  for (const key of ["scope", "source", "reason"]) op[key] = trace.strings[op[key]];
  if (!scopePaths.has(op.scope)) {
    scopePaths.set(op.scope, op.scope ? op.scope.split(NEXT_LEVEL, trace.deepestScope) : []);
  }
  op.path = scopePaths.get(op.scope);
  op.time = op.times.includes(null) ? null : op.times.reduce((sum, time) => sum + time, 0);
  op.faulty = op.status === "failed" || op.status === "in flight";
  op.to = [];
  for (const producer of op.from) ops[producer].to.push(index);
});
for (const origin of trace.origins) ops[origin.op].origin = origin;
for (const [index, sentence] of trace.held) (ops[index].held ??= []).push(sentence);

const MARKS = { passed: "✓", failed: "✗", unchecked: "?", "in flight": "!" };
const statusClass = (status) => status.replace(" ", "-");
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const grouped = (number) => number.toLocaleString("en");
const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function duration(nanoseconds) {
  if (nanoseconds === null) return "";
  if (nanoseconds < 1e6) return `${(nanoseconds / 1e3).toFixed(1)} µs`;
  if (nanoseconds < 1e9) return `${(nanoseconds / 1e6).toFixed(2)} ms`;
  return `${(nanoseconds / 1e9).toFixed(2)} s`;
}

// A cleared context in CSS pixels, sharp on any screen.
function surface(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return { context, width, height };
}
