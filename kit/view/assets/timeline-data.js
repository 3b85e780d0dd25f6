// Unpacks what canvas.py packed.

const FINISHED = 0,
  UNFINISHED = 1,
  FAILED = 2;

async function unpack(base64) {
  const text = atob(base64),
    packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let offset = 4 + new DataView(bytes.buffer).getUint32(0, true);
  const run = JSON.parse(new TextDecoder().decode(bytes.subarray(4, offset)));
  const purposes = Object.keys(run.purposes);
  run.purposeOf = run.kinds.map((kind) => purposes.indexOf(kind.purpose));
  run.shortForms = new Map(run.shortForms.map((forms) => [forms[0], forms]));
  for (const lane of run.lanes) {
    for (const name of lane.arrays) {
      lane[name] = sumDeltas(bytes, offset, lane.count);
      offset += 8 * lane.count;
    }
    addSpans(lane, run.extent.time);
  }
  return run;
}

function sumDeltas(bytes, offset, count) {
  const values = new Float64Array(count),
    raw = new Uint8Array(values.buffer);
  for (let byte = 0; byte < 8; byte++) {
    for (let i = 0; i < count; i++) raw[8 * i + byte] = bytes[offset++];
  }
  for (let i = 1; i < count; i++) values[i] += values[i - 1];
  return values;
}

// Each collective's extent on each axis, and the collectives that must be drawn however crowded the view is.
function addSpans(lane, duration) {
  const next = new Float64Array(lane.count),
    start = new Float64Array(lane.count),
    end = new Float64Array(lane.count);
  const marked = Object.values(lane.marks);
  lane.flagged = [...new Set(marked)];
  for (let i = 0; i < lane.count; i++) {
    next[i] = lane.column[i] + 1;
    start[i] = lane.startMicros[i] / 1e6;
    end[i] = lane.completion[i] === UNFINISHED ? duration : start[i] + Math.max(lane.tookMicros[i], 0) / 1e6;
    if (lane.completion[i] !== FINISHED && !marked.includes(i)) lane.flagged.push(i);
  }
  lane.spans = { sequence: [lane.column, next], time: [start, end] };
}

// The counterparts of a collective in the other lanes, found by following the links up and down.
function counterparts(run, laneNumber, at) {
  const found = [];
  for (let n = laneNumber, i = at; run.lanes[n].partnerLane[i] >= 0;) {
    [n, i] = [run.lanes[n].partnerLane[i], run.lanes[n].partner[i]];
    found.push([n, i]);
  }
  for (let above = laneNumber - 1, n = laneNumber, i = at; above >= 0; above--) {
    const lane = run.lanes[above];
    const j = lane.partner.findIndex((partner, k) => partner === i && lane.partnerLane[k] === n);
    if (j >= 0) found.unshift([(n = above), (i = j)]);
  }
  return found;
}
