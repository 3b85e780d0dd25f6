// The axis under the lanes. It shows each collective's own number, so a column of another group has none.

function drawAxis(painter) {
  const { left, right, run, theme } = painter,
    y = painter.top + painter.height + 8.5,
    taken = [];
  painter.line(left, y, right, y, theme.link, 1);
  for (const [x, label] of painter.timed ? timeTicks(painter) : numberTicks(painter)) {
    const half = textWidth(label, 10.5) / 2 + 3;
    if (x < left || x > right || x + half - 3 > painter.width) continue;
    if (taken.some(([other, itsHalf]) => Math.abs(x - other) <= half + itsHalf)) continue;
    taken.push([x, half]);
    painter.line(x, y, x, y + 4, theme.link, 1);
    painter.text(label, x, y + 12, { size: 10.5, colour: theme.faint, align: "center" });
  }
  const name = run.axisNames[painter.view.axis],
    middle = Math.min((left + right) / 2, painter.width - textWidth(name, 11) / 2);
  painter.text(name, middle, y + 26, { colour: theme.faint, align: "center" });
}

function roundUp(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
}

function timeTicks(painter) {
  const step = roundUp(90 / painter.scale),
    digits = Math.max(0, -Math.floor(Math.log10(step) + 1e-6)),
    format = { minimumFractionDigits: digits, maximumFractionDigits: digits },
    ticks = [];
  for (let n = Math.max(Math.ceil(painter.view.low / step), 0); n * step <= painter.view.high; n++) {
    ticks.push([painter.x(n * step), (n * step).toLocaleString("en", format)]);
  }
  return ticks;
}

// The lowest and the highest number in view. With none in view, the lowest is the greater.
function numbersInView({ run, shown }) {
  let lowest = Infinity,
    highest = 0;
  run.lanes.forEach((lane, n) => {
    for (const i of shown[n]) {
      if (!lane.counted[i]) continue;
      lowest = Math.min(lowest, lane.number[i]);
      highest = Math.max(highest, lane.number[i]);
    }
  });
  return [lowest, highest];
}

// The numbers of the marked collectives, and then round ones.
function numberTicks(painter) {
  const [lowest, highest] = numbersInView(painter),
    { lanes } = painter.run;
  if (lowest > highest) return [];
  const room = (painter.right - painter.left) / (highest > 9999 ? 90 : 44),
    step = roundUp(Math.max((highest - lowest + 1) / room, 1));
  const ticks = (lane, chosen) =>
    chosen.filter((i) => lane.counted[i]).map((i) => [painter.anchor(lane, i), count(lane.number[i])]);
  const round = (lane, n) => painter.shown[n].filter((i) => lane.number[i] % step === 0);
  return [
    ...lanes.flatMap((lane) => ticks(lane, Object.values(lane.marks))),
    ...lanes.flatMap((lane, n) => ticks(lane, round(lane, n))),
  ];
}
