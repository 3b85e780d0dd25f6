// Zoom, pan and hover. Whatever came from the run reaches the page through textContent only.

const NARROWEST_BOX = 64,
  WIDEST_BOX = 130;

const element = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");

function append(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(2)} ms` : `${Math.round(seconds * 1e6)} µs`;
}

class Controls {
  constructor(run) {
    this.run = run;
    this.highlighted = [];
    this.darkness = matchMedia("(prefers-color-scheme: dark)");
    element("divergence").hidden = !run.divergence;
    this.legend();
    this.listen();
    this.goTo(run.whole ? "whole" : "opening", run.axis);
  }

  listen() {
    const lanes = element("lanes"),
      overview = element("overview");
    const middle = () => (this.view.low + this.view.high) / 2,
      span = () => this.view.high - this.view.low;
    for (const axis of ["sequence", "time"]) element(axis).onclick = () => this.switchTo(axis);
    for (const name of ["divergence", "end", "whole"]) element(name).onclick = () => this.goTo(name);
    element("zoom-in").onclick = () => this.zoom(0.5, this.focusOr(middle()));
    element("zoom-out").onclick = () => this.zoom(2, middle());
    lanes.ondblclick = (event) => this.zoom(0.4, this.painter.value(event.offsetX));
    lanes.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    lanes.onpointerdown = overview.onpointerdown = (event) => {
      event.target.setPointerCapture(event.pointerId);
      this.grabbed = this.painter.value(event.offsetX);
      if (event.target === overview) overview.onpointermove(event);
    };
    lanes.onlostpointercapture = overview.onlostpointercapture = () => (this.grabbed = undefined);
    lanes.onpointermove = (event) => {
      if (this.grabbed === undefined) return this.hover(event);
      this.show(this.grabbed - (event.offsetX - LEFT) / this.painter.scale, span());
    };
    overview.onpointermove = (event) => {
      if (this.grabbed !== undefined) this.show(this.overview.value(event.offsetX) - span() / 2, span());
    };
    lanes.onpointerleave = () => this.highlight([]);
    lanes.onkeydown = (event) => {
      const key = { a: "ArrowLeft", d: "ArrowRight", w: "ArrowUp", s: "ArrowDown" }[event.key] || event.key;
      const pan = { ArrowLeft: -0.2, ArrowRight: 0.2 }[key],
        zoom = { ArrowUp: 0.7, ArrowDown: 1 / 0.7 }[key];
      if (event.ctrlKey || event.metaKey || event.altKey || !(pan || zoom)) return;
      event.preventDefault();
      if (pan) this.show(this.view.low + pan * span(), span());
      else this.zoom(zoom, middle());
    };
    this.darkness.onchange = () => this.draw();
    // A notebook may start the frame before it has a width, and then no resize event follows.
    new ResizeObserver(() => (this.named ? this.goTo(this.named) : this.draw())).observe(element("toolbar"));
    // Chromium may never paint a canvas that was drawn while its frame was below the fold.
    new IntersectionObserver(() => this.redraw()).observe(document.body);
  }

  wheel(event) {
    const { low, high } = this.view,
      pixels = event.deltaMode ? 30 : 1;
    // Over the margins, or with nothing left to zoom out of, the wheel scrolls the page as usual.
    if (event.offsetX < LEFT || event.offsetX > this.painter.right) return;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.show(low + (event.deltaX * pixels) / this.painter.scale, high - low);
    } else if (event.deltaY < 0 || high - low < 0.999 * this.run.extent[this.view.axis]) {
      this.zoom(Math.exp(event.deltaY * pixels * (event.ctrlKey ? 0.01 : 0.002)), this.painter.value(event.offsetX));
    } else return;
    event.preventDefault();
  }

  // Zooming in by button keeps the divergence in view, if it is in view.
  focusOr(otherwise) {
    const value = this.run.divergence ? this.painter.value(this.painter.divergenceX()) : NaN;
    return value >= this.view.low && value <= this.view.high ? value : otherwise;
  }

  zoom(factor, about) {
    const { axis, low, high } = this.view,
      least = axis === "time" ? 1e-5 : 2;
    const span = Math.min(Math.max((high - low) * factor, least), Math.max(this.run.extent[axis], high - low));
    this.show(about - ((about - low) * span) / (high - low), span);
  }

  show(low, span) {
    const { axis } = this.view;
    low = Math.max(Math.min(low, this.run.extent[axis] - span), 0);
    this.view = { axis, low, high: low + span };
    this.named = null;
    this.highlight([]);
    this.redraw();
  }

  goTo(name, axis = this.view.axis) {
    let [low, high] = name === "whole" ? [0, this.run.extent[axis]] : this.run.views[name][axis];
    if (axis === "sequence" && name !== "whole") [low, high] = this.legible(low, high);
    this.view = { axis, low, high };
    this.named = name;
    this.draw();
  }

  // As many of these columns as have room for their labels, the divergence among them.
  legible(low, high) {
    const room = plotRight(element("lanes").clientWidth) - LEFT,
      most = Math.max(Math.floor(room / NARROWEST_BOX), 4);
    if (high - low <= most) return [low, Math.max(high, low + room / WIDEST_BOX)];
    const point = this.run.divergence?.column,
      holdsPoint = point >= low && point < high;
    const wanted = holdsPoint
      ? point - 2
      : high === this.run.extent.sequence
        ? high
        : Math.floor((low + high - most) / 2);
    const from = Math.max(Math.min(wanted, high - most), low);
    return [from, from + most];
  }

  // The other axis opens on the collectives that were in view.
  switchTo(axis) {
    if (this.named) return this.goTo(this.named, axis);
    if (axis === this.view.axis) return;
    let low = Infinity,
      high = -Infinity;
    for (const lane of this.run.lanes) {
      const [lows, highs] = lane.spans[axis];
      for (const i of this.painter.visible(lane)) {
        low = Math.min(low, lows[i]);
        high = Math.max(high, axis === "time" && lane.completion[i] ? lows[i] + 0.15 * (lows[i] - low) : highs[i]);
      }
    }
    if (low > high) return this.goTo("whole", axis);
    this.view = { axis, low, high: Math.max(high, low + 1e-5) };
    this.draw();
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.draw();
    });
  }

  draw() {
    const { run, view } = this,
      { top, height } = run.geometry;
    const theme = run.themes[run.theme || (this.darkness.matches ? "dark" : "light")];
    for (const [name, colour] of Object.entries(theme)) document.body.style.setProperty(`--${name}`, colour);
    this.painter = new Painter(element("lanes"), top + height + AXIS_HEIGHT, run, view, theme);
    this.painter.drawLanes(this.highlighted);
    const whole = { axis: view.axis, low: 0, high: run.extent[view.axis] };
    this.overview = new Painter(element("overview"), OVERVIEW_HEIGHT, run, whole, theme);
    this.overview.drawOverview(view);
    for (const axis of ["sequence", "time"]) element(axis).setAttribute("aria-pressed", axis === view.axis);
    const total = run.lanes.reduce((sum, lane) => sum + lane.count, 0);
    element("status").textContent = [
      `${count(this.painter.inView)} of ${count(total)} collectives in view.`,
      this.painter.thinned ? "Thinned: each sliver shows the share of each purpose. Faults are always drawn." : "",
      ...run.notes,
    ]
      .filter(Boolean)
      .join(" ");
    Object.assign(element("lanes").dataset, view);
  }

  legend() {
    const { run } = this,
      used = new Set(run.kinds.map((kind) => kind.purpose));
    const entry = (className, label, fill = "") => {
      const item = append(element("legend"), "span", "");
      append(item, "i", className).style.background = fill;
      item.append(label);
    };
    const any = (array, value) => run.lanes.some((lane) => lane[array].includes(value));
    for (const [name, { fill, label }] of Object.entries(run.purposes)) if (used.has(name)) entry("", label, fill);
    if (run.lanes.length > 1) entry("pair", "paired");
    if (any("clash", 1)) entry("clash", "paired, but not the same");
    if (any("completion", UNFINISHED)) entry("unfinished", "never finished");
    if (any("completion", FAILED)) entry("failed", "ended in an error");
  }

  // The collective under x. A fault wins however narrow it is; then the last to start, which is drawn on top.
  pick(lane, x) {
    const { painter } = this,
      under = ([left, right]) => left - 1 <= x && x <= right + 1;
    const narrow = lane.flagged.find((i) => {
      const [left, right] = painter.faultEdges(lane, i);
      return under([left, right]) && right - left <= LEAST_FAULT_WIDTH + 0.01;
    });
    if (narrow !== undefined) return narrow;
    const inside = painter.visible(lane),
      [lows, highs] = lane.spans[this.view.axis],
      value = painter.value(x);
    const near = (slack) => inside.findLast((i) => lows[i] - slack <= value && value < highs[i] + slack);
    return near(0) ?? near(2 / painter.scale);
  }

  hover(event) {
    const { run, painter } = this,
      x = event.offsetX,
      y = event.offsetY - painter.top,
      tip = element("tip");
    const n = run.lanes.findIndex(
      ({ y: rows }) =>
        y >= Math.min(rows.step, rows.box) && y <= Math.max(rows.box + painter.box, rows.step + painter.band),
    );
    if (n < 0) return this.highlight([]);
    const lane = run.lanes[n],
      margin = x < LEFT || x > painter.right,
      i = margin ? undefined : this.pick(lane, x);
    let lines = [];
    if (i !== undefined) {
      const others = counterparts(run, n, i);
      this.highlight([[n, i], ...others]);
      lines = this.details(lane, i, others);
    } else {
      this.highlight([]);
      if (margin)
        lines = [["head", `${lane.label}: ${lane.final.title}`], ...lane.final.details.map((text) => ["", text])];
      else if (!painter.timed && lane.absences.includes(Math.floor(painter.value(x)))) {
        lines = [
          ["alarm", `${lane.label} never issued this collective`],
          ["", `In the end: ${lane.final.title}`],
        ];
      }
    }
    tip.replaceChildren();
    for (const [className, text] of lines) if (text) append(tip, "div", className, text);
    tip.hidden = !lines.length;
    const fits = event.clientX + 20 + tip.offsetWidth <= innerWidth;
    tip.style.left = Math.max(fits ? event.clientX + 16 : event.clientX - 16 - tip.offsetWidth, 2) + "px";
    tip.style.top = Math.max(Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4), 2) + "px";
  }

  details(lane, i, others) {
    const { run } = this,
      kind = run.kinds[lane.kind[i]],
      took = lane.tookMicros[i],
      completion = lane.completion[i];
    const timing = completion === UNFINISHED || took < 0 ? "" : `, took ${duration(took / 1e6)}`;
    const whose = lane.folded > 1 ? ` on rank ${lane.rank}, one of ${count(lane.folded)} alike` : "";
    const elements = lane.elements[i] > 1 ? `${count(lane.elements[i])} elements` : "";
    const pairs = others.slice(0, 4).map(([n, j]) => {
      const other = run.kinds[run.lanes[n].kind[j]];
      return ["", `Paired with ${run.lanes[n].label}: ${other.call}`];
    });
    return [
      ["head", `${lane.label}: ${kind.call}`],
      ["alarm", lane.marks.parted === i ? "The ranks part here." : ""],
      ["alarm", ["", "It never finished.", "It ended in an error."][completion]],
      ["", [kind.hook, lane.steps[lane.step[i]]].filter(Boolean).join(", ")],
      ["code", kind.line && `${kind.line}  ${kind.source}`],
      ...pairs,
      ["faint", [elements, kind.request].filter(Boolean).join(", ")],
      [
        "faint",
        `Collective ${count(lane.column[i] + run.firstNumber)}${whose}, at ${lane.spans.time[0][i].toFixed(4)} s${timing}`,
      ],
    ];
  }

  highlight(collectives) {
    if (!collectives.length) element("tip").hidden = true;
    if (String(collectives) === String(this.highlighted)) return;
    this.highlighted = collectives;
    this.redraw();
  }
}

let controls;
unpack(element("data").textContent).then(
  (run) => (controls = new Controls(run)),
  (error) => (element("status").textContent = `This browser cannot draw the timeline: ${error}`),
);
