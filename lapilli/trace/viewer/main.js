// Connects the tree, the timeline and the details, and opens on the first failure.
const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
root.dataset.theme = prefersDark.matches ? "dark" : "light";

let selected = null;
const tree = new Tree(select);
const timeline = new Timeline(pick);
const faults = ops.filter((op) => op.faulty);

function select(op) {
  selected = op;
  timeline.select(op);
  showDetails(op, pick);
}

function pick(index) {
  tree.reveal(index);
  tree.box.focus();
}

function nextFailure() {
  const next = faults.find((op) => op.index > selected.index) ?? faults[0];
  if (next) pick(next.index);
}

function setTheme(dark) {
  root.dataset.theme = dark ? "dark" : "light";
  if (selected) select(selected);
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
byId("search").addEventListener("input", (event) => tree.search(event.target.value));
byId("next-failure").addEventListener("click", nextFailure);
byId("next-failure").disabled = !faults.length;
byId("theme").addEventListener("click", toggleTheme);
prefersDark.addEventListener("change", (event) => setTheme(event.matches));

byId("device").textContent = trace.device;
byId("remarks").textContent = trace.remarks.join("\n");
byId("tally").title = `Judged ${trace.judged}`;
for (const status of Object.keys(MARKS)) {
  const count = ops.filter((op) => op.status === status).length;
  if (count) byId("tally").append(element("span", { class: statusClass(status) }, `${grouped(count)} ${status}`));
}
if (ops.length) pick(faults[0]?.index ?? 0);
else byId("details").textContent = "This trace has no ops.";
