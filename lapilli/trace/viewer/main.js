// Connects the tree, the timeline and the panels. What is shown is in the address, as in #op=12.
const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
root.dataset.theme = prefersDark.matches ? "dark" : "light";

const PANELS = { "#time": () => timePanel("Time", ops), ...(trace.drift ? { "#drift": driftPanel } : {}) };
let shown = { address: null, draw() {} };
let passing = false; // a held key or a search moves through many ops, which Back should not visit
const tree = new Tree(select);
const timeline = new Timeline(pick);
const faults = ops.filter((op) => op.faulty);
const troubles = faults.length ? faults : trace.origins.map((origin) => ops[origin.op]);

function show(address, panel) {
  if (address === shown.address) return;
  const replaces = shown.address === null || passing;
  if (location.hash !== address) history[replaces ? "replaceState" : "pushState"](null, "", address);
  const { children, draw } = panel();
  shown = { address, draw };
  byId("details").replaceChildren(...children);
  byId("details").scrollTop = 0;
  draw();
}

function select(node) {
  timeline.select(node.op);
  if (node.op) show(`#op=${node.op.index}`, () => opPanel(node.op));
  else show(`#scope=${node.id}`, () => scopePanel(node));
}

function pick(index) {
  tree.reveal(tree.leaves[index]);
  tree.box.focus();
}

// The address may be anyone's. One that names nothing leads to the first trouble.
function follow() {
  const [, kind, number] = location.hash.match(/^#(op|scope)=(\d+)$/) ?? [];
  const node = { op: tree.leaves, scope: tree.nodes }[kind]?.[Number(number)];
  passing = true;
  if (Object.hasOwn(PANELS, location.hash)) show(location.hash, PANELS[location.hash]);
  else if (!node && trace.drift && !troubles.length) show("#drift", driftPanel);
  else tree.reveal(node ?? tree.leaves[troubles[0]?.index ?? 0]);
  passing = false;
  tree.box.focus();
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
  f: nextFailure,
  t: toggleTheme,
  "+": () => timeline.zoom(0.5),
  "=": () => timeline.zoom(0.5),
  "-": () => timeline.zoom(2),
  0: () => timeline.show(0, Infinity),
};

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === byId("search")) {
    if (!["Enter", "ArrowDown", "Escape"].includes(event.key)) return;
    if (event.key === "Escape") tree.search((byId("search").value = ""));
    tree.box.focus();
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    SHORTCUTS[event.key]();
  } else {
    return;
  }
  event.preventDefault();
});
byId("search").addEventListener("input", (event) => {
  passing = event.target.value.length > 1;
  tree.search(event.target.value);
  passing = false;
});
document.addEventListener("keydown", (event) => (passing = event.repeat), true);
document.addEventListener("keyup", () => (passing = false), true);
for (const address of Object.keys(PANELS)) {
  const button = byId(`show-${address.slice(1)}`);
  button.hidden = false;
  button.addEventListener("click", () => show(address, PANELS[address]));
}
byId("next-failure").addEventListener("click", nextFailure);
byId("next-failure").disabled = !troubles.length;
byId("theme").addEventListener("click", toggleTheme);
prefersDark.addEventListener("change", (event) => setTheme(event.matches));

byId("name").textContent = document.title = `${trace.name}${trace.replayed ? " (a replay)" : ""}`;
document.title += " - Lapilli trace";
byId("device").textContent = trace.device;
byId("remarks").textContent = trace.remarks.join("\n");
byId("tally").title = `Judged ${trace.judged}`;
for (const status of Object.keys(MARKS)) {
  const count = ops.filter((op) => op.status === status).length;
  if (count) byId("tally").append(element("span", { class: statusClass(status) }, `${grouped(count)} ${status}`));
}
if (ops.length) {
  addEventListener("popstate", follow);
  follow();
} else {
  byId("details").textContent = "This trace has no ops.";
}
