// Drawing memory over time: allocated bytes stacked by pool, under the line of reserved bytes.

const PLOT = { left: 64, right: 14, bottom: 28, height: 320, marks: 26 };
const LANE = { height: 20, most: 4, letterWidth: 6.5 };
const PEAK_LABEL = { width: 120, height: 28 };
const SPIKE_REACH = 2; // in pixels

/** Round values from `low` to `high`, about `wanted` of them. */
function ticks(low, high, wanted, smallestGap) {
  const rough = Math.max((high - low) / wanted, smallestGap);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const gap = decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

/** Put each label in the first free row. Labels that find none show only in the tooltip. */
function inLanes(labels) {
  const lanes = [];
  for (const label of labels) {
    const lane = lanes.find((spans) => spans.at(-1)[1] <= label[0]);
    if (lane) lane.push(label);
    else if (lanes.length < LANE.most) lanes.push([label]);
  }
  return lanes;
}

function shortened(name, width) {
  const [letters, room] = [[...name], Math.floor((width - 3) / LANE.letterWidth)];
  return letters.length > room ? `${letters.slice(0, room - 1).join("")}…` : name;
}

/** Widen narrow spikes, which are easy to miss and hide under the chosen moment's mark. */
function widened(columns, heightOf) {
  const heights = columns.map(heightOf);
  const result = [...columns];
  heights.forEach((height, at) => {
    if (height < heights[at - 1] || height < heights[at + 1]) return;
    const [before, after] = [-SPIKE_REACH, SPIKE_REACH].map((gap) => heights[at + gap] ?? 0);
    if (height <= before || height <= after) return;
    for (let near = Math.max(at - SPIKE_REACH, 0); near <= at + SPIKE_REACH; near++)
      if (near < result.length && heightOf(result[near]) < height) result[near] = columns[at];
  });
  return result;
}

/** A drawing of one pool or of all, over an extent of time or of steps, at one width. */
class Plot {
  constructor(view, { byTime, extent, layers, lanes, width }) {
    Object.assign(this, { view, byTime, extent, layers, lanes, history: view.history });
    this.allocated = view.history.allocated(view.pool);
    this.reserved = view.history.reserved(view.pool);
    this.width = Math.max(width - PLOT.left - PLOT.right, 1);
    this.top = lanes.length * LANE.height + PLOT.marks;
    this.floor = lanes.length * LANE.height + PLOT.height - PLOT.bottom;
    this.columns = this.peaks(this.allocated, this.width);
    this.reservedTops = this.peaks(this.reserved, this.width).map((step) => this.reserved[step]);
    const tops = this.columns.map((step) => this.allocated[step]);
    this.ceiling = 1.08 * Math.max(1024, ...tops, ...this.reservedTops);
  }

  /** For each of `slices` equal parts of the extent, the step at which the curve is highest. */
  peaks(curve, slices) {
    const [low, high] = this.extent;
    let step = this.stepAt(low);
    return Array.from({ length: slices }, (_, slice) => {
      const last = this.stepAt(low + ((slice + 1) * (high - low)) / slices);
      let best = step;
      while (step < last) if (curve[++step] > curve[best]) best = step;
      return best;
    });
  }

  position(step) {
    return this.byTime ? this.history.times[step] : step;
  }

  stepAt(position) {
    if (this.byTime) return lastAtMost(this.history.times, position);
    return clamp(Math.floor(position), 0, this.history.lastStep);
  }

  x(position) {
    const [low, high] = this.extent;
    return PLOT.left + ((position - low) / (high - low)) * this.width;
  }

  xOf(step) {
    return this.x(this.position(step));
  }

  y(bytes) {
    return this.floor - (bytes / this.ceiling) * (this.floor - this.top);
  }

  positionAt(x) {
    const [low, high] = this.extent;
    return low + ((x - PLOT.left) / this.width) * (high - low);
  }

  inside(x) {
    return clamp(x, PLOT.left, PLOT.left + this.width);
  }

  shows(step) {
    return this.xOf(step) === this.inside(this.xOf(step));
  }

  draw() {
    const reserved = this.outline(widened(this.reservedTops, (bytes) => bytes));
    const size = { width: PLOT.left + this.width + PLOT.right, height: this.floor + PLOT.bottom };
    return svg(
      "svg",
      { ...size, "aria-hidden": true },
      svg("path", { class: "headroom", d: this.area(reserved) }),
      this.drawAxes(),
      this.drawLayers(),
      svg("path", { class: "reserved", d: reserved }),
      this.drawLabels(),
      this.drawBands(this.view.device.captures, "captures", "capture-caps"),
      this.drawBands(this.history.pausesOf(this.view.pool), "pauses", "pause-caps"),
      this.drawFailures(),
      this.drawPeak(),
    );
  }

  outline(sizes) {
    const heights = sizes.map((bytes) => this.y(bytes).toFixed(1));
    const steps = heights.map((y, column) =>
      y === heights[column - 1] ? "" : `H${PLOT.left + column}V${y}`,
    );
    return `M${PLOT.left} ${heights[0]}${steps.join("")}H${PLOT.left + this.width}`;
  }

  area(outline) {
    return `${outline}V${this.floor}H${PLOT.left}Z`;
  }

  drawAxes() {
    const unit = unitOf(this.ceiling / 2);
    const sizes = ticks(0, this.ceiling / 1024 ** unit, 6, 0).map((value) => {
      const y = Math.round(this.y(value * 1024 ** unit)) + 0.5;
      const place = { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" };
      return [
        svg("path", { class: "grid", d: `M${PLOT.left} ${y}h${this.width}` }),
        svg("text", place, `${formatNumber(value)} ${UNITS[unit]}`),
      ];
    });
    const low = Math.max(this.extent[0], 0);
    const high = Math.min(this.extent[1], this.position(this.history.lastStep));
    const moments = ticks(low, high, Math.max(this.width / 110, 3), 1).map((value) => [
      svg("path", { class: "grid", d: `M${this.x(value)} ${this.floor}v6` }),
      svg(
        "text",
        { x: this.x(value), y: this.floor + 20, "text-anchor": "middle" },
        this.byTime ? formatTime(value, high) : value ? formatNumber(value) : "event 0",
      ),
    ]);
    return [sizes, moments];
  }

  drawLayers() {
    const columns = widened(this.columns, (step) => this.allocated[step]);
    let tops = columns.map(() => 0);
    const areas = this.layers.map(({ colour, size }) => {
      tops = tops.map((below, column) => below + size(columns[column]));
      const d = this.area(this.outline(tops));
      return svg("path", { class: "layer", style: `--colour: ${colour}`, d });
    });
    // Each area reaches down to the axis, so the tallest is painted first.
    return areas.reverse();
  }

  /** The spans that are in view, with their x and width, less those that an earlier one hides. */
  placed(spans) {
    const found = [];
    let covered = 0;
    for (const span of spans) {
      const [from, to] = [this.xOf(span[0]), this.xOf(span[1])];
      if (to < PLOT.left || from > PLOT.left + this.width || to < covered) continue;
      const x = this.inside(from);
      found.push({ span, x, width: Math.max(this.inside(to) - x, 2) });
      covered = x + found.at(-1).width;
    }
    return found;
  }

  drawLabels() {
    return this.lanes.map((spans, lane) =>
      this.placed(spans).map(({ span: [, , name], x, width }) =>
        svg(
          "svg",
          { class: "label", x, y: lane * LANE.height, width, height: LANE.height - 2 },
          svg("rect", { width: width - 1, height: "100%", rx: 3 }),
          width > 24 && svg("text", { x: 3, y: 13 }, shortened(name, width)),
        ),
      ),
    );
  }

  /** The span of the label that is drawn at a point, if any. */
  labelAt(x, y) {
    const bands = this.placed(this.lanes[Math.floor(y / LANE.height)] ?? []);
    return bands.find((band) => band.x <= x && x <= band.x + band.width)?.span;
  }

  drawBands(stretches, name, capName) {
    const spans = this.placed(stretches);
    const bands = (top, tall) =>
      spans.map(({ x, width }) => `M${x} ${top}h${width}v${tall}h${-width}Z`).join("");
    return [
      svg("path", { class: name, d: bands(this.top, this.floor - this.top) }),
      svg("path", { class: capName, d: bands(this.top - 4, 4) }),
    ];
  }

  drawFailures() {
    return [true, false].map((caught) => {
      const places = this.view.device.failures
        .filter((failure) => failure.caught === caught && this.shows(failure.step))
        .map((failure) => `M${this.xOf(failure.step)} ${this.top}`);
      const each = (shape) => places.map((place) => place + shape).join("");
      return (
        places.length > 0 &&
        svg(
          "g",
          { class: caught ? "caught" : "fatal" },
          svg("path", { class: "failures", d: each(`V${this.floor}`) }),
          svg("path", { class: "failure-caps", d: each("l-6 -10h12Z") }),
        )
      );
    });
  }

  drawPeak() {
    const { peakAllocated, peakStep } = this.view.usage;
    if (!this.shows(peakStep) || !peakAllocated) return null;
    const [x, y] = [this.xOf(peakStep), this.y(peakAllocated)];
    const onRight = x > PLOT.left + this.width / 2;
    // Lift the label over the reserved line if that would run through it.
    const column = Math.floor(x - PLOT.left) - (onRight ? PEAK_LABEL.width : 0);
    const nearby = this.reservedTops.slice(Math.max(column, 0), column + PEAK_LABEL.width + 1);
    const line = Math.min(y, ...nearby.map((bytes) => this.y(bytes)));
    const place = {
      x: x + (onRight ? -8 : 8),
      y: (y - line < PEAK_LABEL.height ? line : y) - 8,
      "text-anchor": onRight ? "end" : "start",
    };
    return svg(
      "g",
      { class: "peak" },
      svg("circle", { cx: x, cy: y, r: 4 }),
      svg("text", place, `Peak ${formatBytes(peakAllocated)}`),
    );
  }

  /** The attributes of a full-height rectangle between two places. */
  strip(from, to, least) {
    const [x, end] = [Math.min(from, to), Math.max(from, to)].map((each) => this.inside(each));
    return { x, y: this.top, width: Math.max(end - x, least), height: this.floor - this.top };
  }
}
