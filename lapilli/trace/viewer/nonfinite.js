// Where NaNs and infinities begin or come in, and which ops carry them. Minus infinity alone is a mask's.
for (const origin of trace.origins) ops[origin.op].origin = origin;
for (const held of trace.held) (ops[held.op].held ??= []).push(held);

const carriesNaN = (op) => Boolean(op.carries) && !op.carries.isMask;
const isGivenNaN = (op) => Boolean(op.held?.some((held) => !held.isMask));

for (const op of ops) {
  op.tainted = carriesNaN(op) || isGivenNaN(op);
  const starts = isGivenNaN(op) || (op.origin && !op.origin.isMask);
  op.taintedBy = starts ? op : op.from.map((index) => ops[index]).find(carriesNaN)?.taintedBy;
}
for (const op of [...ops].reverse()) {
  op.reachesResult = carriesNaN(op) && (!op.to.length || op.to.some((index) => ops[index].reachesResult));
}

// Each place where one begins or comes in: those that reach a result first, and masks last.
const nanSources = [
  ...ops.filter(isGivenNaN).map((op) => ({ op, verb: "comes in with an input of", reaches: op.reachesResult })),
  ...trace.origins.map(({ op, reaches, isMask }) => ({ op: ops[op], verb: "begins at", reaches, isMask })),
].sort((a, b) => b.reaches - a.reaches || Boolean(a.isMask) - Boolean(b.isMask));
const seriousNanSources = nanSources.filter(({ reaches, isMask }) => reaches || !isMask);

const fate = (reaches) => (reaches ? "reaches a result" : "reaches no result");

// The few words that an op's row in the tree has about them.
function nanBadge(op) {
  const kind = op.carries?.text.includes("NaN") || op.held?.some(({ text }) => text.includes("NaN")) ? "NaN" : "∞";
  if (isGivenNaN(op)) return `${kind} comes in`;
  if (!op.tainted) return op.carries ? "−∞ mask" : "";
  return op.origin ? `${kind} begins` : `carries ${kind}`;
}

function nanBanner() {
  if (!seriousNanSources.length) return [];
  const [{ op, verb, reaches }, ...others] = seriousNanSources;
  const more = others.length ? ` One also starts at ${counted(others.length, "other op")}.` : "";
  return [`A NaN or an infinity ${verb} `, opButton(op.index), `, and ${fate(reaches)}.${more}`];
}

function nanNotices(op) {
  const notice = (isMask, ...words) => element("p", { class: `notice ${isMask ? "unchecked" : "warning"}` }, ...words);
  const notices = (op.held ?? []).map(({ text, isMask }) => notice(isMask, `${text}, before any op of the trace.`));
  if (op.origin) {
    const { isMask, reaches } = op.origin;
    const what = isMask ? "Minus infinity, which looks like a mask," : "A NaN or an infinity";
    notices.push(notice(isMask && !reaches, `${what} begins here, and ${fate(reaches)}.`), facts(op.origin.facts));
  } else if (carriesNaN(op) && op.taintedBy && op.taintedBy !== op) {
    notices.push(notice(false, "This op only passes on what comes from ", opButton(op.taintedBy.index), "."));
  }
  return notices;
}
