// Connects the tree, the timeline and the panels. What is shown is in the address, as in #op=12.
const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
root.dataset.theme = prefersDark.matches ? "dark" : "light";

const PANELS = { "#time": () => timePanel("Time", ops) };
for (const name of Object.keys(trace.comparisons)) PANELS[`#${name}`] = () => comparisonPanel(name);
let shown = { address: null, draw() {} };
let places = null;
let heldKey = null; // A key that is held moves through many ops, which Back should not visit.
let typing = null; // So does a search, from when its box gets the focus.
const navigate = (change, gesture = heldKey) => places?.visit(change, gesture);
const tree = new Tree(select, navigate);
const timeline = new Timeline(pick);
const faults = ops.filter((op) => op.faulty);
const troubles = [...new Set([...faults, ...ops.filter((op) => op.differs), ...nanSources.map(({ op }) => op)])];

function show(address, panel) {
  if (address === shown.address) return;
  const { children, draw } = panel();
  shown = { address, panel, draw };
  byId("details").replaceChildren(...children);
  byId("details").scrollTop = 0;
  for (const each of Object.keys(PANELS)) panelButton(each).setAttribute("aria-pressed", each === address);
  draw();
}

function panelButton(address) {
  return byId(`show-${address.slice(1)}`);
}

function select(node) {
  timeline.select(node.op);
  if (node.op) show(`#op=${node.op.index}`, () => opPanel(node.op));
  else show(`#scope=${node.id}`, () => scopePanel(node));
}

function pick(index) {
  navigate(() => tree.reveal(tree.leaves[index]));
  tree.box.focus();
}

// The address may be anyone's. One that names nothing leads to a failure, a comparison or a NaN.
function follow() {
  const [, kind, number] = location.hash.match(/^#(op|scope)=(\d+)$/) ?? [];
  const node = { op: tree.leaves, scope: tree.nodes }[kind]?.[Number(number)];
  const comparison = faults.length ? undefined : Object.keys(PANELS)[1];
  const address = Object.hasOwn(PANELS, location.hash) ? location.hash : comparison;
  if (address && !node) show(address, PANELS[address]);
  else tree.reveal(node ?? tree.leaves[(faults[0] ?? seriousNanSources[0]?.op)?.index ?? 0]);
  tree.box.focus();
}

function capture() {
  return { address: shown.address, panel: shown.panel, scroll: byId("details").scrollTop, tree: tree.place };
}

function restore(place) {
  tree.place = place.tree;
  timeline.select(tree.current?.op);
  show(place.address, place.panel);
  byId("details").scrollTop = place.scroll;
}

function nextFailure() {
  const now = tree.current?.op?.index ?? -1;
  const listed = troubles.indexOf(ops[now]);
  const next = listed < 0 ? troubles.find((op) => op.index > now) : troubles[listed + 1];
  if (troubles.length) pick((next ?? troubles[0]).index);
}

function setTheme(dark) {
  root.dataset.theme = dark ? "dark" : "light";
  timeline.draw();
  shown.draw();
}

const toggleTheme = () => setTheme(root.dataset.theme !== "dark");
const SHORTCUTS = {
  "/": () => byId("search").select(),
  Escape: clearSearch,
  f: nextFailure,
  t: toggleTheme,
  "+": () => timeline.zoom(0.5),
  "=": () => timeline.zoom(0.5),
  "-": () => timeline.zoom(2),
  0: () => timeline.show(0, Infinity),
};

// The details scroll by the arrow keys, and the timeline pans. Elsewhere those keys are the tree's.
function usesArrow({ target, key }) {
  return byId("details").contains(target) || (target === timeline.canvas && ["ArrowLeft", "ArrowRight"].includes(key));
}

function clearSearch() {
  if (tree.query.text) navigate(() => tree.search(""));
  tree.box.focus();
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) {
    if (!["Enter", "ArrowDown", "Escape"].includes(event.key)) return;
    if (event.key === "Escape") clearSearch();
    tree.box.focus();
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    SHORTCUTS[event.key]();
  } else if (event.key.startsWith("Arrow") && !event.defaultPrevented && !usesArrow(event)) {
    tree.box.focus();
    tree.press(event);
  } else {
    return;
  }
  event.preventDefault();
});
byId("search").addEventListener("input", ({ target }) => navigate(() => tree.search(target.value), typing));
byId("search").addEventListener("focus", () => (typing = Symbol("typing")));
document.addEventListener("keydown", ({ repeat }) => (heldKey = repeat ? heldKey : Symbol("key")), true);
document.addEventListener("keyup", () => (heldKey = null), true);
for (const [address, panel] of Object.entries(PANELS)) {
  panelButton(address).hidden = !ops.length;
  panelButton(address).addEventListener("click", () => navigate(() => show(address, panel)));
}
for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["zoom-all", "0"]]) {
  byId(id).addEventListener("click", SHORTCUTS[key]);
}
new ResizeObserver(() => shown.draw()).observe(byId("details"));
byId("next-failure").addEventListener("click", nextFailure);
byId("next-failure").disabled = !troubles.length;
byId("theme").addEventListener("click", toggleTheme);
prefersDark.addEventListener("change", (event) => setTheme(event.matches));

byId("name").textContent = document.title = `${trace.name}${trace.replayed ? " (a replay)" : ""}`;
document.title += " - Lapilli trace";
byId("device").textContent = byId("device").title = trace.device;
byId("nonfinite").append(...nanBanner());
byId("remarks").textContent = trace.remarks.join("\n");
byId("tally").title = `Judged ${trace.judged}`;
for (const status of Object.keys(MARKS)) {
  const count = ops.filter((op) => op.status === status).length;
  if (count) byId("tally").append(element("span", { class: statusClass(status) }, `${grouped(count)} ${status}`));
}
const carriers = ops.filter(carriesNaN).length;
if (carriers) byId("tally").append(element("span", { class: "warning" }, `${grouped(carriers)} with NaN or ∞`));
const differing = ops.filter((op) => op.differs).length;
if (differing) byId("tally").append(element("span", { class: "failed" }, `${grouped(differing)} unlike the reference`));
if (ops.length) places = new Places({ capture, restore, follow });
else byId("details").textContent = "This trace has no ops.";
