// Memory over time: allocated bytes stacked by pool, under the line of reserved bytes.

const PLOT = { left: 68, right: 14, top: 26, bottom: 28, height: 340 };
const PEAK_LABEL = { width: 120, height: 28 };
const POINTER_REACH = 5;

/** Round values from `low` to `high`, about `wanted` of them. */
function ticks(low, high, wanted, smallestGap) {
  const rough = Math.max((high - low) / wanted, smallestGap);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const gap = decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

/** For each pixel column, the points with the most allocated and the most reserved. */
function columnPeaks(curve, positions, [low, high], width) {
  let point = lastAtMost(positions, low);
  return Array.from({ length: width }, (_, column) => {
    const end = low + ((column + 1) * (high - low)) / width;
    const peaks = { allocated: point, reserved: point };
    while (positions[point + 1] <= end) {
      point += 1;
      for (const name in peaks)
        if (curve[name][point] > curve[name][peaks[name]]) peaks[name] = point;
    }
    return peaks;
  });
}

/** Pools by how much they give back. The steadiest is drawn lowest, where it stays flat. */
function steadiestFirst(layers) {
  const falls = layers.map((sizes) =>
    sizes.reduce((sum, size, point) => sum + Math.max((sizes[point - 1] ?? 0) - size, 0), 0),
  );
  return [...layers.keys()].sort((a, b) => falls[a] - falls[b]);
}

class Chart {
  constructor(device) {
    this.device = device;
    this.axis = device.duration ? "time" : "step";
    this.stackOrder = steadiestFirst(device.curve.layers);
    this.pool = null;
    this.zoom = null;
    this.dragStart = null;
    this.legend = html("div", { class: "legend" });
    this.note = caption();
    this.plot = html("div", {
      class: "plot",
      onpointerdown: (event) => this.startDrag(event),
      onpointermove: (event) => this.hover(event),
      onpointerup: (event) => this.endDrag(event),
      onpointercancel: () => (this.dragStart = null),
      onpointerleave: () => this.leave(),
      ondblclick: () => this.show({ zoom: null }),
    });
    this.reset = html("button", { onclick: () => this.show({ zoom: null }) }, "Reset zoom");
    const axes =
      device.duration > 0 &&
      choices(["By time", "By event"], (index) =>
        this.show({ axis: index ? "step" : "time", zoom: null }),
      );
    const controls = html("div", { class: "choices" }, this.reset, axes);
    this.node = card("chart", "Memory over time", controls, this.legend, this.plot, this.note);
    new ResizeObserver(() => this.plot.isConnected && this.show()).observe(this.plot);
  }

  get curve() {
    return (this.device.pools[this.pool] ?? this.device).curve;
  }

  /** The stacked areas from the bottom up. The last is whatever the others leave. */
  get layers() {
    const {
      curve,
      device: { pools },
    } = this;
    const layer = (pool, size) => ({ name: pools[pool].name, colour: poolColour(pool), size });
    if (this.pool !== null) return [layer(this.pool, (point) => curve.allocated[point])];
    const layers = this.stackOrder.map((pool) => layer(pool, (point) => curve.layers[pool][point]));
    if (pools.length === layers.length) return layers;
    return [
      ...layers,
      {
        name: count(pools.length - layers.length, "other pool"),
        colour: poolColour("other"),
        size: (point) =>
          curve.layers.reduce((rest, sizes) => rest - sizes[point], curve.allocated[point]),
      },
    ];
  }

  show(changes = {}) {
    Object.assign(this, changes);
    const { device, curve } = this;
    const end = this.axis === "time" ? device.duration : device.events + 1;
    // The margin gives the first and the last state some width.
    this.range = this.zoom ?? [-0.01 * end, 1.015 * end];
    this.width = Math.max(this.plot.clientWidth - PLOT.left - PLOT.right, 1);
    this.columns = columnPeaks(curve, curve[this.axis], this.range, this.width);
    this.ceiling =
      1.08 *
      Math.max(
        1024,
        ...this.columns.map((peaks) =>
          Math.max(curve.allocated[peaks.allocated], curve.reserved[peaks.reserved]),
        ),
      );
    this.cursor = svg("rect", { class: "cursor", y: PLOT.top, height: this.y(0) - PLOT.top });

    const reserved = this.outline((peaks) => curve.reserved[peaks.reserved]);
    const size = { width: this.plot.clientWidth, height: PLOT.height };
    replace(
      this.plot,
      svg(
        "svg",
        { ...size, role: "img", "aria-label": "Memory over time" },
        svg("path", { class: "headroom", d: this.area(reserved) }),
        this.drawAxes(end),
        this.drawLayers(),
        svg("path", { class: "reserved", d: reserved }),
        this.drawMarks(),
        this.drawPeak(),
        this.cursor,
      ),
    );
    this.reset.hidden = !this.zoom;
    this.explain();
  }

  explain() {
    const { captures, captureCount, failures, failureCount } = this.device;
    replace(
      this.legend,
      this.layers.map(({ colour, name }) => key(colour, name)),
      key("var(--reserved)", "Reserved", "line"),
      captureCount > 0 && key("var(--capture)", "Graph capture", "band"),
      failureCount > 0 && key("var(--failure)", "Out of memory", "line"),
    );
    const latest = (marks, total, noun) =>
      marks.length < total &&
      ` The last ${formatNumber(marks.length)} of ${count(total, noun)} are marked.`;
    replace(
      this.note,
      "Coloured areas are allocated memory. Drag to zoom, or choose a pool in the table below.",
      this.curve.allocated[0] > 0 &&
        ` The history begins with ${formatBytes(this.curve.allocated[0])} already allocated; any earlier peak is not in it.`,
      this.curve.thinned && " The curve is thinned; its peaks are exact.",
      latest(captures, captureCount, "capture"),
      latest(failures, failureCount, "failure"),
    );
  }

  x(position) {
    const [low, high] = this.range;
    return PLOT.left + ((position - low) / (high - low)) * this.width;
  }

  y(bytes) {
    return PLOT.top + (1 - bytes / this.ceiling) * (PLOT.height - PLOT.top - PLOT.bottom);
  }

  positionAt(x) {
    const [low, high] = this.range;
    return low + ((x - PLOT.left) / this.width) * (high - low);
  }

  clamp(x) {
    return Math.min(Math.max(x, PLOT.left), PLOT.left + this.width);
  }

  outline(bytesIn) {
    const heights = this.columns.map((peaks) => this.y(bytesIn(peaks)).toFixed(1));
    const steps = heights.map((y, column) =>
      y === heights[column - 1] ? "" : `H${PLOT.left + column}V${y}`,
    );
    return `M${PLOT.left} ${heights[0]}${steps.join("")}H${PLOT.left + this.width}`;
  }

  area(outline) {
    return `${outline}V${this.y(0)}H${PLOT.left}Z`;
  }

  drawAxes(end) {
    const unit = unitOf(this.ceiling / 2);
    const sizes = ticks(0, this.ceiling / 1024 ** unit, 6, 0).map((value) => {
      const y = Math.round(this.y(value * 1024 ** unit)) + 0.5;
      return [
        svg("path", { class: "grid", d: `M${PLOT.left} ${y}h${this.width}` }),
        svg(
          "text",
          { x: PLOT.left - 8, y: y + 4, "text-anchor": "end" },
          `${formatNumber(value)} ${UNITS[unit]}`,
        ),
      ];
    });
    const [low, high] = this.range;
    const moments = ticks(
      Math.max(low, 0),
      Math.min(high, end),
      Math.max(this.width / 110, 2),
      1,
    ).map((value) => [
      svg("path", { class: "grid", d: `M${this.x(value)} ${this.y(0)}v6` }),
      svg(
        "text",
        { x: this.x(value), y: PLOT.height - 8, "text-anchor": "middle" },
        this.axis === "time" ? formatTime(value, high) : value ? formatNumber(value) : "event 0",
      ),
    ]);
    return [sizes, moments];
  }

  drawLayers() {
    // Each area reaches down to the axis, so the tallest is painted first.
    return this.layers
      .map(({ colour }, index, layers) => {
        const below = layers.slice(0, index + 1);
        const top = this.outline((peaks) =>
          below.reduce((sum, { size }) => sum + size(peaks.allocated), 0),
        );
        return svg("path", { class: "layer", style: `--colour: ${colour}`, d: this.area(top) });
      })
      .reverse();
  }

  drawMarks() {
    const height = this.y(0) - PLOT.top;
    const spans = this.device.captures
      .map((span) => span.map((moment) => this.x(moment[this.axis])))
      .filter(([from, to]) => to >= PLOT.left && from <= PLOT.left + this.width)
      .map(([from, to]) => [this.clamp(from), Math.max(this.clamp(to) - this.clamp(from), 2)]);
    const bands = (top, tall) =>
      spans.map(([x, wide]) => `M${x} ${top}h${wide}v${tall}h${-wide}Z`).join("");
    const failures = this.device.failures
      .map((each) => this.x(each[this.axis]))
      .filter((x) => x === this.clamp(x));
    return [
      svg("path", { class: "captures", d: bands(PLOT.top, height) }),
      svg("path", { class: "capture-caps", d: bands(PLOT.top - 4, 4) }),
      svg("path", {
        class: "failures",
        d: failures.map((x) => `M${x} ${PLOT.top}v${height}`).join(""),
      }),
      svg("path", {
        class: "failure-caps",
        d: failures.map((x) => `M${x} ${PLOT.top}l-6 -10h12Z`).join(""),
      }),
    ];
  }

  drawPeak() {
    const { peakAllocated, curve } = this.device.pools[this.pool] ?? this.device;
    const x = this.x(curve[this.axis][curve.allocated.indexOf(peakAllocated)]);
    if (x !== this.clamp(x) || !peakAllocated) return null;
    const y = this.y(peakAllocated);
    const onRight = x > PLOT.left + this.width / 2;
    // Lift the label over the reserved line if that would run through it.
    const column = Math.floor(x - PLOT.left) - (onRight ? PEAK_LABEL.width : 0);
    const nearby = this.columns.slice(Math.max(column, 0), column + PEAK_LABEL.width + 1);
    const line = Math.min(y, ...nearby.map((peaks) => this.y(curve.reserved[peaks.reserved])));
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

  pointerX(event) {
    return this.clamp(event.clientX - this.plot.getBoundingClientRect().left);
  }

  startDrag(event) {
    if (event.button !== 0) return;
    this.dragStart = this.pointerX(event);
    this.plot.setPointerCapture(event.pointerId);
  }

  endDrag(event) {
    const [start, end] = [this.dragStart, this.pointerX(event)];
    this.dragStart = null;
    if (start === null || Math.abs(end - start) < POINTER_REACH) return;
    const [low, high] = [Math.min(start, end), Math.max(start, end)].map((x) => this.positionAt(x));
    this.show({ zoom: [low, Math.max(high, low + 2)] });
  }

  leave() {
    this.cursor.setAttribute("width", 0);
    hideTooltip();
  }

  hover(event) {
    const x = this.pointerX(event);
    const from = this.dragStart ?? x;
    fill(this.cursor, { x: Math.min(from, x), width: Math.max(Math.abs(x - from), 1) }, []);

    const { curve, device, axis } = this;
    const point = this.columns[Math.min(Math.floor(x - PLOT.left), this.width - 1)].allocated;
    const within = (first, last) =>
      this.x(first[axis]) - POINTER_REACH <= x && x <= this.x(last[axis]) + POINTER_REACH;
    const failure = device.failures.findLast((each) => within(each, each));
    const position = Math.max(Math.floor(this.positionAt(x)), 0);
    showTooltip(
      event,
      muted(
        axis === "time"
          ? `At ${formatTime(Math.min(position, device.duration))}`
          : `After ${count(Math.min(position, device.events), "event")}`,
      ),
      tooltipRow(key("var(--reserved)", "Reserved", "line"), formatBytes(curve.reserved[point])),
      tooltipRow(html("strong", {}, "Allocated"), formatBytes(curve.allocated[point])),
      this.layers
        .reverse()
        .map(({ colour, name, size }) => tooltipRow(key(colour, name), formatBytes(size(point)))),
      device.captures.some((span) => within(...span)) &&
        key("var(--capture)", "Graph capture", "band"),
      failure && [
        tooltipRow(key("var(--failure)", "Failed request", "line"), formatBytes(failure.size)),
        siteName(failure.stack),
      ],
    );
  }
}
