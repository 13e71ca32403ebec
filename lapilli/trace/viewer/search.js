// Which ops a search means. Each word must fit: as a part of the op's text, or as a glob of `trace show`.
const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");

function searchText(op) {
  const { contract, kernels, parts, inputs, outputs } = op.form;
  const operands = [...inputs, ...outputs].map((operand) => operand.split(" strides")[0].replaceAll(" ", ""));
  const crossed = operands.map((operand) => operand.split("[")[1].replaceAll(",", "x"));
  return [op.index, contract, op.scope, kernels, op.source, op.status, ...parts, ...operands, ...crossed].join("\n");
}

// A number at either end of a word is a whole number.
function asText(word) {
  const [before, after] = [/^\d/.test(word) ? "(?<!\\d)" : "", /\d$/.test(word) ? "(?!\\d)" : ""];
  return new RegExp(before + escaped(word) + after, "i");
}

function asGlob(word) {
  const source = word.replace(/\[(!?)([^\]]+)\]|[^]/g, (whole, not, set) => {
    if (set) return `[${not ? "^" : ""}${escaped(set)}]`;
    return { "*": ".*", "?": "." }[whole] ?? escaped(whole);
  });
  try {
    return new RegExp(`^${source}([/.].*)?$`, "is");
  } catch {
    return /(?!)/; // a range that runs backwards
  }
}

// A test of ops, or null for a search that is empty.
function searchFor(text) {
  const words = text.replace(/(?<=\d,)\s+(?=\d)/g, "").split(/\s+/).filter(Boolean);
  const tests = words.map((word) => {
    const isShape = /^\[[\d,]*\]$/.test(word);
    const [part, glob] = [asText(word), /[*?[]/.test(word) && !isShape && asGlob(word)];
    return (op) =>
      part.test((op.text ??= searchText(op))) ||
      (glob && [op.scope, ...op.form.contracts].some((name) => glob.test(name)));
  });
  return words.length ? (op) => tests.every((test) => test(op)) : null;
}
