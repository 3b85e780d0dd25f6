// Measures and fits text, and works out the margins that it needs. pixel_figure.py does this for the figure.

const ENDS_HEADING = "how each rank ended";

const ruler = document.createElement("canvas").getContext("2d");
const font = (size, bold) => `${bold ? "600 " : ""}${size}px system-ui, sans-serif`;
const count = (number) => number.toLocaleString("en");

function textWidth(text, size, bold = false) {
  ruler.font = font(size, bold);
  return ruler.measureText(text).width;
}

const fitting = (forms, room, size) => forms.find((form) => textWidth(form, size) <= room);

// Breaks between words, and within a word only if it is longer than a line.
function wrapped(text, room, size, bold) {
  const lines = [];
  for (const word of text.split(" ")) {
    if (lines.length && textWidth(`${lines.at(-1)} ${word}`, size, bold) <= room) {
      lines[lines.length - 1] += ` ${word}`;
      continue;
    }
    lines.push("");
    for (const character of word) {
      if (textWidth(lines.at(-1) + character, size, bold) > room) lines.push("");
      lines[lines.length - 1] += character;
    }
  }
  return lines;
}

// "epoch 1, step 2" is "step 2" if no other in view is, and else "e1 s2".
function shortSteps(labels) {
  const tail = (label) => label.split(", ").at(-1),
    distinct = [...new Set(labels)],
    tails = distinct.map(tail);
  return new Map(
    distinct.map((label) => {
      const initials = label.replace(/(e)poch (?=\d)|(s)tep (?=\d)|,/g, "$1$2"),
        alone = tails.indexOf(tail(label)) === tails.lastIndexOf(tail(label));
      return [label, alone ? [label, tail(label), initials] : [label, initials]];
    }),
  );
}

function calloutLines(point, title, width) {
  const room = Math.min(Math.max(width - 26, 100), 700);
  return [title, ...point.lines].flatMap((line, n) =>
    wrapped(line, room, 12, !n).map((text) => ({ text, bold: !n })),
  );
}

// Where the plot lies in a canvas of that width. How each rank ended stands beside its lane if that takes no more
// than a quarter of the width, and else in a list below.
function marginsFor(run, width) {
  const names = run.lanes.flatMap((lane) => lane.labelLines.map((line) => textWidth(line, 12, true)));
  const ends = run.lanes.flatMap(({ final }) => [
    textWidth(final.title, 12, final.alarming),
    ...final.details.map((detail) => textWidth(detail, 11)),
  ]);
  const left = Math.max(textWidth("whole run", 10), ...names) + 8,
    endsWidth = Math.max(textWidth(ENDS_HEADING, 11), ...ends) + 14,
    endsBeside = endsWidth <= width / 4;
  // The label's title is at its longest when it points to an earlier place.
  const point = run.divergence,
    lines = point ? calloutLines(point, `← ${point.title.replace(" here", " earlier")}`, width).length : 0;
  const right = Math.max(width - (endsBeside ? endsWidth : 4), left + 40);
  return { width, left, right, top: lines ? 32 + 16 * lines : 12, endsBeside };
}
