// Which ops a search means, and why. Each word must match a field of the op, or be a glob of `trace show`.
const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
const NAMES = ["op", "part", "scope", "module"]; // the fields that a glob is tried on
const FIELDS = [...NAMES, "number", "output", "input", "holds", "status", "attribute", "kernel", "source"];
const CONTEXT = 24; // the characters that are shown before a match, when there is one word

// Pairs of a field's name and its text, the most telling first.
function fieldsOf(op) {
  const { contract, kernels, parts, inputs, outputs, attributes } = op.form;
  const plain = (operand) => operand.split(" strides")[0];
  const texts = {
    op: [contract],
    part: parts.map((part) => part.contract),
    scope: [op.scope],
    module: [op.module],
    number: [String(op.index)],
    output: outputs.map(plain),
    input: inputs.map(plain),
    holds: [op.carries?.text, ...(op.held ?? []).map(({ text }) => text)],
    status: [op.status],
    attribute: [attributes, ...parts.map((part) => part.attributes)],
    kernel: [kernels],
    source: [op.source],
  };
  return FIELDS.flatMap((name) => texts[name].filter(Boolean).map((text) => [name, text]));
}

// A number at either end of a word is a whole number, and a type is a whole type: float16 is not bfloat16.
function asText(word) {
  const before = /^(\d|(float|int)\d)/i.test(word) ? "(?<![a-z\\d])" : "";
  const after = /\d$/.test(word) ? "(?!\\d)" : "";
  const body = escaped(word).replace(/(?<=\d),/g, ", ?").replace(/(?<=\d)x(?=\d)/g, "(?:x|, )");
  return new RegExp(before + body + after, "i");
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

// A function that gives the first field of an op that matches. A word such as "scope:mlp" names its field,
// and the parts of a fused op count as ops.
function matcher(whole) {
  const [, prefix, rest] = whole.match(/^(\w+):(.+)$/s) ?? [];
  const [only, word] = FIELDS.includes(prefix) ? [prefix, rest] : [null, whole];
  const isGlob = /[*?[]/.test(word) && !/^\[[\d,]*\]$/.test(word);
  const [literal, glob] = [asText(word), isGlob && asGlob(word)];
  return (op) => {
    for (const [field, text] of (op.fields ??= fieldsOf(op))) {
      if (only && field !== only && !(only === "op" && field === "part")) continue;
      const found = literal.exec(text) ?? (glob && NAMES.includes(field) && glob.exec(text));
      if (found) return { field, text, start: found.index, end: found.index + found[0].length };
    }
    return null;
  };
}

class Search {
  constructor(text) {
    this.text = text;
    // A shape may be written as Python prints it: (8, 1), (8,) or ().
    const bracketed = text.replace(/\(\s*((?:\d+(?:\s*,\s*\d+)*)?)\s*,?\s*\)/g, (_, sizes) => `[${sizes.replace(/\s/g, "")}]`);
    this.words = bracketed.replace(/(?<=\d,)\s+(?=\d)/g, "").split(/\s+/).filter(Boolean);
    this.matchers = this.words.map(matcher);
  }

  matches(op) {
    return this.matchers.every((match) => match(op));
  }

  // For each word, the field that it matches, with the match marked.
  reasons(op) {
    const room = Math.floor(CONTEXT / this.words.length ** 2);
    return this.matchers.map((match) => {
      const { field, text, start, end } = match(op);
      const before = start > room + 1 ? `…${text.slice(start - room, start)}` : text.slice(0, start);
      const mark = element("mark", {}, text.slice(start, end));
      return element("span", { title: `${field}: ${text}` }, `${field}: ${before}`, mark, text.slice(end));
    });
  }

  whyNothingMatches() {
    const missing = this.words.filter((_, place) => !ops.some(this.matchers[place]));
    if (!missing.length) return "No op matches all of these words together, though each matches some.";
    return `No op matches ${missing.map((word) => `“${word}”`).join(" or ")}.`;
  }
}
