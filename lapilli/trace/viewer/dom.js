// The trace's data, and helpers. Text from the trace only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("data").textContent);
const ops = trace.ops;

ops.forEach((op, index) => {
  op.index = index;
  op.form = trace.forms[op.form];
  for (const key of ["source", "reason"]) op[key] = trace.strings[op[key]];
  ({ name: op.scope, levels: op.path, module: op.module } = trace.scopes[op.scope]);
  op.time = op.times.includes(null) ? null : op.times.reduce((sum, time) => sum + time, 0);
  op.faulty = op.status === "failed" || op.status === "in flight";
  op.to = [];
  for (const producer of op.from) ops[producer].to.push(index);
});

// An op's scope down to and including the level at this depth.
function scopeAt(op, depth) {
  let end = 0;
  for (const level of op.path.slice(0, depth + 1)) end = op.scope.indexOf(level, end) + level.length;
  return op.scope.slice(0, end);
}

const MARKS = { passed: "✓", failed: "✗", unchecked: "?", "in flight": "!" };
const statusClass = (status) => status.replace(" ", "-");
const healthClass = (op) => (op.tainted && !op.faulty ? "warning" : statusClass(op.status));
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const grouped = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;
const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function button(label, onClick, attributes = {}) {
  const made = element("button", { type: "button", ...attributes }, label);
  made.addEventListener("click", onClick);
  return made;
}

const opButton = (index) => button(`${index} ${ops[index].form.contract}`, () => pick(index));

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
