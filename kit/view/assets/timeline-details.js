// The details of one collective, under the pointer or chosen by keyboard.

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(2)} ms` : `${Math.round(seconds * 1e6)} µs`;
}

class Details {
  constructor(controls) {
    this.controls = controls;
    this.run = controls.run;
    this.tip = element("tip");
    this.highlighted = [];
    this.chosen = null; // [lane, collective]; it outlasts the box, so that the keys go on from there
  }

  hide() {
    this.tip.hidden = true;
    this.highlight([]);
  }

  highlight(collectives) {
    if (String(collectives) === String(this.highlighted)) return;
    this.highlighted = collectives;
    this.controls.redraw();
  }

  // The collective under x. A fault wins however narrow it is; then the last to start, which is drawn on top.
  pick(lane, x) {
    const { painter } = this.controls,
      under = ([left, right]) => left - 1 <= x && x <= right + 1;
    const narrow = lane.flagged.find((i) => {
      const [left, right] = painter.faultEdges(lane, i);
      return under([left, right]) && right - left <= LEAST_FAULT_WIDTH + 0.01;
    });
    if (narrow !== undefined) return narrow;
    const inside = painter.visible(lane),
      [lows, highs] = lane.spans[painter.view.axis],
      value = painter.value(x);
    const near = (slack) => inside.findLast((i) => lows[i] - slack <= value && value < highs[i] + slack);
    return near(0) ?? near(2 / painter.scale);
  }

  // A click or a tap also chooses the collective.
  pointAt({ offsetX: x, offsetY, pageX, pageY }, chooses) {
    const { run, painter } = this.controls,
      y = offsetY - painter.top;
    const n = run.lanes.findIndex(
      ({ y: rows }) =>
        y >= Math.min(rows.step, rows.box) && y <= Math.max(rows.box + painter.box, rows.step + painter.band),
    );
    if (n < 0 || x < painter.left || x > painter.right) return this.hide();
    const lane = run.lanes[n],
      i = this.pick(lane, x);
    if (i !== undefined && chooses) return this.choose(n, i);
    if (i !== undefined) return this.open(this.describe(n, i), pageX, pageY);
    this.hide();
    if (!painter.timed && lane.absences.includes(Math.floor(painter.value(x)))) {
      const lines = [
        ["alarm", `${lane.label} never issued this collective`],
        ["", lane.ending],
      ];
      this.open(lines, pageX, pageY);
    }
  }

  // The box opens under the collective's lane or, of two lanes, under both.
  choose(n, i) {
    const { controls, run } = this,
      lane = run.lanes[n];
    controls.reveal(lane, i);
    this.chosen = [n, i];
    const { painter } = controls,
      [left, right] = painter.edges(lane, i),
      bottom = run.lanes.length === 2 ? painter.height : lane.y.box + painter.box,
      { offsetLeft, offsetTop } = element("lanes");
    const y = offsetTop + painter.top + bottom + 6;
    this.open(this.describe(n, i), offsetLeft + (left + right) / 2, y);
    // Unlike a box under the pointer, this one keeps its place, and the frame grows to hold it.
    this.tip.style.top = y + "px";
    document.body.style.minHeight = Math.max(y + this.tip.offsetHeight + 4, document.body.offsetHeight) + "px";
    tellHeight();
  }

  // Where the keys begin: the last choice if it is still in view, else a marked collective, else the first in view.
  start() {
    const { shown } = this.controls.painter,
      inView = ([n, i]) => shown[n].includes(i);
    const marked = (role) => this.run.lanes.map((lane, n) => [n, lane.marks[role]]);
    const firsts = shown.map((inside, n) => [n, inside[0]]);
    return [this.chosen ?? [0, -1], ...marked("parted"), ...marked("blocked"), ...firsts].find(inView);
  }

  // Returns whether the key had a use, so that the page may have it otherwise.
  press(key) {
    const from = this.start(),
      { lanes } = this.run;
    if (!from) return false;
    const [n, i] = from,
      last = lanes[n].count - 1;
    const along = { Enter: i, ArrowLeft: i - 1, ArrowRight: i + 1, Home: 0, End: last }[key],
      across = { ArrowUp: -1, ArrowDown: 1 }[key];
    const to = across ? this.neighbour(n, i, across) : along !== undefined && [n, Math.min(Math.max(along, 0), last)];
    if (!to) return false;
    this.choose(...to);
    this.tip.scrollIntoView({ block: "nearest" });
    return true;
  }

  // In the next lane that has any collective: the counterpart, or else the nearest.
  neighbour(n, i, direction) {
    const { lanes } = this.run,
      { axis } = this.controls.view;
    let next = n + direction;
    while (lanes[next]?.count === 0) next += direction;
    if (!lanes[next]) return null;
    const after = lanes[next].spans[axis][0].findIndex((low) => low >= lanes[n].spans[axis][0][i]);
    const paired = counterparts(this.run, n, i).find(([lane]) => lane === next);
    return paired ?? [next, after < 0 ? lanes[next].count - 1 : after];
  }

  open(lines, x, y) {
    const { tip } = this,
      { clientWidth, offsetHeight } = document.documentElement;
    tip.replaceChildren();
    for (const [className, text] of lines) if (text) append(tip, "div", className, text);
    tip.hidden = false;
    tip.style.left = Math.max(Math.min(x - 24, clientWidth - tip.offsetWidth - 4), 2) + "px";
    const fitsBelow = y + 20 + tip.offsetHeight <= offsetHeight;
    tip.style.top = (fitsBelow ? y + 16 : Math.max(y - 16 - tip.offsetHeight, 2)) + "px";
  }

  describe(n, i) {
    const { run } = this,
      lane = run.lanes[n],
      others = counterparts(run, n, i),
      kind = run.kinds[lane.kind[i]],
      took = lane.tookMicros[i],
      completion = lane.completion[i];
    this.highlight([[n, i], ...others]);
    const name = lane.number[i] ? kind.numbered.replace("{}", count(lane.number[i])) : "";
    const whose = lane.folded > 1 ? `on rank ${lane.rank}, one of ${count(lane.folded)} alike` : "";
    const timing = completion === UNFINISHED || took < 0 ? "" : `took ${duration(took / 1e6)}`;
    const elements = lane.elements[i] > 1 ? `${count(lane.elements[i])} elements` : "";
    const pairs = others
      .slice(0, 4)
      .map(([m, j]) => ["", `Paired with ${run.lanes[m].label}: ${run.kinds[run.lanes[m].kind[j]].call}`]);
    const absent = run.lanes.filter((other) => other.absences.includes(lane.column[i])).slice(0, 4);
    const listed = (...parts) => parts.filter(Boolean).join(", ");
    return [
      ["head", `${lane.label}: ${kind.call}`],
      ["alarm", lane.marks.parted === i ? "The ranks part here." : ""],
      ["alarm", ["", "It never finished.", "It ended in an error."][completion]],
      ["", listed(kind.hook, lane.steps[lane.step[i]])],
      ["code", kind.line && `${kind.line}  ${kind.source}`],
      ...pairs,
      ...absent.map((other) => ["alarm", `${other.label} never issued this collective`]),
      ["faint", listed(elements, kind.request)],
      ["faint", listed(name, whose, `at ${lane.spans.time[0][i].toFixed(4)} s`, timing)],
    ];
  }
}
