// Each engine's dispatches over time, under the outer levels of their scopes.
const BAND = 18;
const AXIS = 16;
const SCOPE_BANDS = Math.min(3, ops.reduce((most, op) => Math.max(most, op.path.length), 0));
const MOST_LANES = 4;
const TICK_ROOM = 90; // pixels
const UNITS = [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]];
const HATCH = 6; // pixels between the lines

const isFirstUse = (bar) => !bar.scope && bar.op.firstUse;

class Timeline {
  constructor(onPick) {
    this.canvas = byId("strip");
    this.selected = null;
    this.lanes = trace.lanes.slice(0, MOST_LANES);
    const hidden = trace.lanes.length - this.lanes.length;
    const names = this.lanes.map((lane) => lane.name).join("; ");
    byId("clock").textContent = hidden ? `${names}; ${hidden} more engines are not drawn` : names;
    byId("clock").title = byId("clock").textContent;
    byId("first-use").hidden = !this.lanes.some((lane) => lane.spans.some(([, , index]) => ops[index].firstUse));
    byId("first-use").title = trace.firstUseNote;
    byId("timeline").hidden = !this.lanes.length;
    this.canvas.style.height = `${AXIS + this.lanes.length * (SCOPE_BANDS + 1) * BAND + 2}px`;
    this.layOut();
    this.listen(onPick);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  // Recording values stops the device after each op, so the gaps say little and can be closed.
  layOut() {
    const packed = byId("hide-idle").checked;
    this.bands = [];
    this.length = 1;
    for (const lane of this.lanes) {
      let busy = 0;
      const bars = lane.spans.map(([start, end, index]) => {
        const bar = { start: packed ? busy : start, op: ops[index], name: ops[index].form.contract };
        busy = bar.end = bar.start + end - start;
        return bar;
      });
      for (let depth = 0; depth < SCOPE_BANDS; depth++) this.bands.push(scopeBars(bars, depth));
      this.bands.push(bars);
      this.length = Math.max(this.length, busy);
    }
    this.show(0, this.length);
  }

  listen(onPick) {
    const canvas = this.canvas;
    byId("hide-idle").addEventListener("change", () => this.layOut());
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoom(Math.exp(event.deltaY / 400), this.timeAt(event.offsetX));
    });
    let grip = null;
    canvas.addEventListener("pointerdown", (event) => {
      grip = { x: event.offsetX, start: this.start, moved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      const bar = this.barAt(event);
      canvas.title = bar ? `${bar.name}, ${duration(bar.end - bar.start)}${isFirstUse(bar) ? ", first use" : ""}` : "";
      if (!grip || !(grip.moved ||= Math.abs(event.offsetX - grip.x) > 3)) return;
      this.show(grip.start - ((event.offsetX - grip.x) / canvas.clientWidth) * this.width, this.width);
    });
    canvas.addEventListener("pointerup", (event) => {
      const bar = grip && !grip.moved && this.barAt(event);
      grip = null;
      if (bar) onPick(bar.op.index);
    });
    canvas.addEventListener("keydown", (event) => {
      const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (way) this.show(this.start + (way * this.width) / 5, this.width);
    });
  }

  timeAt(x) {
    return this.start + (x / this.canvas.clientWidth) * this.width;
  }

  barAt(event) {
    const time = this.timeAt(event.offsetX);
    const band = this.bands[Math.floor((event.offsetY - AXIS) / BAND)];
    return band?.find((bar) => bar.start <= time && time < bar.end);
  }

  show(start, width) {
    this.width = clamp(width, Math.min(100, this.length), this.length);
    this.start = clamp(start, 0, this.length - this.width);
    this.draw();
  }

  // The selected dispatch if it is in sight, or else the middle.
  get focus() {
    const time = this.selected && (this.selected.start + this.selected.end) / 2;
    return time && time >= this.start && time <= this.start + this.width ? time : this.start + this.width / 2;
  }

  // Round times, 1, 2 or 5 times a power of ten apart, in one unit and with the digits that tell them apart.
  ticks() {
    const least = Math.max(1, (this.width * TICK_ROOM) / (this.canvas.clientWidth || TICK_ROOM));
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    const end = this.start + this.width;
    const [unit, size] = UNITS.find(([, size]) => size <= end && size <= step * 100);
    const digits = Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9));
    const ticks = [];
    for (let time = Math.ceil(this.start / step) * step; time <= end; time += step) {
      ticks.push({ time, label: `${(time / size).toLocaleString("en", { minimumFractionDigits: digits })} ${unit}` });
    }
    return ticks;
  }

  zoom(factor, around = this.focus) {
    this.show(around - (around - this.start) * factor, this.width * factor);
  }

  select(op) {
    this.op = op;
    const ofOps = this.bands.filter((_, place) => place % (SCOPE_BANDS + 1) === SCOPE_BANDS);
    this.selected = ofOps.map((bars) => bars.find((bar) => bar.op === op)).find(Boolean) ?? null;
    const bar = this.selected;
    const outside = bar && (bar.end < this.start || bar.start > this.start + this.width);
    this.show(outside ? bar.start - this.width / 2 : this.start, this.width);
  }

  draw() {
    const { context, width } = surface(this.canvas);
    const colors = Object.fromEntries(
      ["text", "faint", "line", "bad", "warn", "lightness"].map((name) => [name, themeColor(`--${name}`)]),
    );
    context.font = "11px system-ui, sans-serif";
    context.textBaseline = "middle";
    context.fillStyle = colors.faint;
    for (const { time, label } of this.ticks()) {
      const x = Math.round(((time - this.start) / this.width) * width);
      context.fillRect(x, 0, 1, AXIS - 3);
      if (x + 4 + context.measureText(label).width <= width) context.fillText(label, x + 4, 7);
    }
    byId("span").textContent = `${this.width < this.length ? `${duration(this.width)} of ` : ""}${duration(this.length)}`;
    this.bands.forEach((bars, place) => this.drawBand(context, bars, AXIS + place * BAND, colors));
  }

  drawBand(context, bars, y, colors) {
    const scale = this.canvas.clientWidth / this.width;
    const place = (bar) => {
      const x = Math.max(0, (bar.start - this.start) * scale);
      return [x, Math.min(this.canvas.clientWidth, (bar.end - this.start) * scale) - x];
    };
    const marked = [];
    let drawnTo = -1;
    for (const bar of bars) {
      if (bar.end < this.start || bar.start > this.start + this.width) continue;
      if (!bar.scope && (bar.op.faulty || bar.op.tainted || bar.op === this.op)) marked.push(bar);
      const [x, width] = place(bar);
      if (x + width < drawnTo + 0.5) continue; // many bars may share one pixel
      drawnTo = x + Math.max(width, 1);
      context.fillStyle = bar.scope ? colors.line : `hsl(${hue(bar.name)} 45% ${colors.lightness})`;
      context.fillRect(x, y, Math.max(width - 1, 1), BAND - 2);
      if (isFirstUse(bar)) hatch(context, x, y, width - 1, themeColor("--page"));
      if (width > 14) {
        context.fillStyle = colors.text;
        context.fillText(fitted(context, bar.name, width - 5), x + 3, y + BAND / 2);
      }
    }
    for (const bar of marked) {
      const [x, width] = place(bar);
      context.lineWidth = 2;
      context.fillStyle = bar.op.faulty ? colors.bad : colors.warn;
      context.strokeStyle = colors.text;
      if (bar.op.faulty) context.fillRect(x, y, Math.max(width - 1, 4), BAND - 2);
      else if (bar.op.tainted) context.fillRect(x, y + BAND - 5, Math.max(width, 2), 4);
      if (bar.op === this.op) context.strokeRect(x - 1, y - 1, Math.max(width - 1, 4) + 2, BAND);
    }
  }
}

function hatch(context, x, y, width, color) {
  context.fillStyle = color;
  for (let at = 2; at < width; at += HATCH) context.fillRect(x + at, y, 1.5, BAND - 2);
}

// A label that is cut shows it. A layer's keeps its number, and loses the rest.
function fitted(context, name, width) {
  const fits = (label) => context.measureText(label).width <= width;
  if (fits(name)) return name;
  const [, numbered, number] = name.slice(-64).match(/([^.]*\.(\d+))$/) ?? [];
  if (number) return [`…${numbered}`, `…${number}`, number].find(fits) ?? "";
  let length = Math.min(name.length - 1, Math.floor(width / 3));
  while (length > 2 && !fits(`${name.slice(0, length)}…`)) length -= 1;
  return length > 2 ? `${name.slice(0, length)}…` : "";
}

// One bar for each run of dispatches that share their scope down to this depth.
function scopeBars(bars, depth) {
  const merged = [];
  let last = null;
  for (const { start, end, op } of bars) {
    const scope = op.path.length > depth ? `/${op.path.slice(0, depth + 1).join("/")}` : null;
    if (scope && scope === last) merged.at(-1).end = end;
    else if (scope) merged.push({ start, end, op, scope, name: op.path[depth] });
    last = scope;
  }
  return merged;
}

// From yellow round to violet: red is kept for failures.
function hue(name) {
  let sum = 0;
  for (const letter of name.slice(0, 32)) sum = (sum * 37 + letter.codePointAt(0)) % 9973;
  return 50 + (sum % 240);
}
