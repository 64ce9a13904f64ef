// The chart's controls: choosing a moment, a range and a pool, and zooming.

const KEY_STOPS = 100;

/** The coloured pools, by bytes freed. The steadiest is drawn lowest, so that it stays flat. */
function steadiestFirst({ device, starts, lastStep }) {
  const { lengths, sizes, sources } = device.allocations;
  const freed = device.pools.map(() => 0);
  for (let row = 0; row < sizes.length; row++)
    if (starts[row] + lengths[row] <= lastStep)
      freed[device.sources[sources[row]].pool] += sizes[row];
  return [...freed.keys()].slice(0, COLOURED_POOLS).sort((a, b) => freed[a] - freed[b]);
}

class Chart {
  constructor(view) {
    const { device, history } = view;
    Object.assign(this, { view, device, history });
    // The simulator's times say nothing about a GPU's.
    this.byTime = history.duration > 0 && !figures.simulated;
    this.stackOrder = steadiestFirst(history);
    this.lanes = inLanes(device.labels);
    this.zoom = null;
    this.dragStart = null;
    this.legend = html("div", { class: "legend" });
    this.area = html("div", {
      class: "plot",
      tabindex: 0,
      role: "slider",
      "aria-label": "The chosen moment",
      "aria-valuemin": 0,
      "aria-valuemax": history.lastStep,
      onpointerdown: (event) => this.startDrag(event),
      onpointermove: (event) => this.hover(event),
      onpointerup: (event) => this.endDrag(event),
      onpointercancel: () => (this.dragStart = null),
      onpointerleave: () => this.leave(),
      ondblclick: () => this.zoomTo(null),
      onkeydown: (event) => this.press(event),
    });
    const help = caption(
      "Click for a moment. Drag, or click a label, for a range. Keys: ← and → move, with Shift ",
      "over a range and with Ctrl by one event; + and − zoom.",
      device.failures.length < device.failureCount &&
        ` The last ${formatNumber(device.failures.length)} failures are marked.`,
    );
    this.node = card("chart", "Memory over time", this.toolbar(), this.legend, this.area, help);
    const resized = () => this.area.isConnected && this.area.clientWidth !== this.drawnWidth;
    new ResizeObserver(() => resized() && this.draw()).observe(this.area);
  }

  toolbar() {
    const { view, history, device } = this;
    const button = (text, onclick) => html("button", { onclick }, text);
    const group = (...buttons) => html("div", { class: "choices" }, buttons);
    const pools = html(
      "select",
      {
        "aria-label": "Pool",
        onchange: () => view.choose({ pool: pools.selectedIndex ? pools.selectedIndex - 1 : null }),
      },
      ["All pools", ...device.pools.map(({ name }) => name)].map((name) => html("option", {}, name)),
    );
    const setAxis = (index) => {
      this.byTime = index === 0;
      this.zoomTo(null);
    };
    view.follow(() => (pools.selectedIndex = (view.pool ?? -1) + 1));
    return html(
      "div",
      { class: "toolbar" },
      device.pools.length > 1 && pools,
      group(
        button("Peak", () => view.chooseMoment(null)),
        button("End", () => view.chooseMoment(history.lastStep)),
      ),
      group(
        button("Zoom in", () => this.zoomIn()),
        button("Zoom out", () => this.scale(4)),
        button("Reset", () => this.zoomTo(null)),
      ),
      history.duration > 0 && choices(["By time", "By event"], setAxis, this.byTime ? 0 : 1),
    );
  }

  /** The stacked areas from the bottom up. The last is whatever the others leave. */
  get layers() {
    const { history, view, device } = this;
    const layers = (view.pool === null ? this.stackOrder : [view.pool]).map((pool) => {
      const curve = history.allocated(pool);
      return { name: device.pools[pool].name, colour: poolColour(pool), size: (at) => curve[at] };
    });
    if (view.pool !== null || device.pools.length === layers.length) return layers;
    const all = history.allocated(null);
    const rest = {
      name: count(device.pools.length - layers.length, "other pool"),
      colour: poolColour("other"),
      size: (step) => layers.reduce((left, { size }) => left - size(step), all[step]),
    };
    return [...layers, rest];
  }

  /** The whole history's extent, with margins that give the first and last state some width. */
  get whole() {
    const end = this.byTime ? this.history.duration : this.history.lastStep;
    return [-0.01 * end, 1.015 * end];
  }

  draw() {
    const { view, byTime, lanes, layers, area } = this;
    // A choice that lies outside the zoomed part brings the chart to it.
    if (this.zoom && this.drawnStep !== view.step && !this.plot.shows(view.step))
      this.zoom = this.around(view.step, this.zoom[1] - this.zoom[0]);
    this.drawnStep = view.step;
    this.drawnWidth = area.clientWidth;
    const extent = this.zoom ?? this.whole;
    const plot = new Plot(view, { byTime, extent, layers, lanes, width: this.drawnWidth });
    this.plot = plot;
    this.cursor = svg("rect", { class: "cursor" });
    const x = plot.xOf(view.step);
    const marks = [
      view.range && svg("rect", { class: "range", ...plot.strip(plot.xOf(view.anchor), x, 0) }),
      plot.shows(view.step) && svg("rect", { class: "moment", ...plot.strip(x, x, 1.5) }),
      this.cursor,
    ];
    replace(area, fill(plot.draw(), {}, marks));
    const value = `${formatBytes(plot.allocated[view.step])} ${view.when}`;
    fill(area, { "aria-valuenow": view.step, "aria-valuetext": value }, []);
    const { captureCount, failures } = this.device;
    replace(
      this.legend,
      layers.map(({ colour, name }) => key(colour, name)),
      key("var(--reserved)", "Reserved", "line"),
      captureCount > 0 && key("var(--capture)", "Graph capture", "band"),
      this.history.pausesOf(view.pool).length > 0 && key("var(--paused)", "A pool is paused", "band"),
      view.fatal && key("var(--failure)", "Out of memory", "line"),
      failures.some(({ caught }) => caught) && key("var(--caught)", "Caught failure", "line"),
    );
  }

  /** An extent of `length` around the step, or null if that would cover the whole history. */
  around(step, length) {
    const [first, last] = this.whole;
    if (length >= last - first) return null;
    const low = clamp(this.plot.position(step) - length / 2, first, last - length);
    return [low, low + length];
  }

  zoomTo(zoom) {
    this.zoom = zoom;
    this.draw();
  }

  scale(factor) {
    const [low, high] = this.plot.extent;
    this.zoomTo(this.around(this.view.step, Math.max((high - low) * factor, 4)));
  }

  /** Zoom to the chosen range, or by a fixed factor if it is absent, tiny or fills the chart. */
  zoomIn() {
    const [low, high] = (this.view.range ?? [0, 0]).map((step) => this.plot.position(step));
    const share = (this.plot.x(high) - this.plot.x(low)) / this.plot.width;
    const margin = Math.max((high - low) / 50, 1);
    if (share > 0 && share < 0.9 && high - low > 20) this.zoomTo([low - margin, high + margin]);
    else this.scale(1 / 4);
  }

  press(event) {
    const { view, plot, history } = this;
    if (event.altKey || event.metaKey) return;
    const stops = event.ctrlKey ? [] : plot.peaks(plot.allocated, KEY_STOPS);
    const move = (step) =>
      view.choose({
        anchor: event.shiftKey ? (view.anchor ?? view.step) : null,
        moment: clamp(step, 0, history.lastStep),
      });
    const zooms = {
      "+": () => this.zoomIn(),
      "=": () => this.zoomIn(),
      "-": () => this.scale(4),
      0: () => this.zoomTo(null),
    };
    const action = {
      ArrowLeft: () => move(stops.findLast((step) => step < view.step) ?? view.step - 1),
      ArrowRight: () => move(stops.find((step) => step > view.step) ?? view.step + 1),
      Home: () => move(0),
      End: () => move(history.lastStep),
      Escape: () => view.choose({ anchor: null }),
      ...(!event.ctrlKey && zooms), // With Ctrl, these keys zoom the browser.
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  pointer({ clientX, clientY }) {
    const { left, top } = this.area.getBoundingClientRect();
    return [this.plot.inside(clientX - left), clientY - top];
  }

  /** A failure near the pointer, or else the highest point there, so that a thin spike is found. */
  stepNear(x) {
    const { plot } = this;
    const near = ({ step }) => Math.abs(plot.xOf(step) - x) <= POINTER_REACH;
    const column = Math.min(Math.floor(x - PLOT.left), plot.width - 1);
    const nearby = plot.columns.slice(Math.max(column - POINTER_REACH, 0), column + POINTER_REACH);
    const higher = (best, step) => (plot.allocated[step] > plot.allocated[best] ? step : best);
    return this.device.failures.findLast(near)?.step ?? nearby.reduce(higher, plot.columns[column]);
  }

  startDrag(event) {
    if (event.button !== 0) return;
    [this.dragStart] = this.pointer(event);
    this.area.setPointerCapture(event.pointerId);
  }

  endDrag(event) {
    const { plot, view, dragStart } = this;
    const [x, y] = this.pointer(event);
    this.dragStart = null;
    if (dragStart === null) return;
    const dragged = Math.abs(x - dragStart) > POINTER_REACH;
    const [anchor, moment] = dragged
      ? [dragStart, x].map((end) => plot.stepAt(plot.positionAt(end)))
      : (plot.labelAt(x, y) ?? [null, this.stepNear(x)]);
    view.choose({ anchor, moment });
  }

  leave() {
    this.cursor.setAttribute("width", 0);
    hideTooltip();
  }

  hover(event) {
    const { plot, history, device } = this;
    const [x] = this.pointer(event);
    fill(this.cursor, plot.strip(this.dragStart ?? x, x, 1), []);
    const step = this.stepNear(x);
    const failure = device.failures.find((each) => each.step === step);
    const holders = holdersOf(history.heldAt(step, this.view.pool)).slice(0, 3);
    const layers = plot.layers.length > 1 ? plot.layers.toReversed() : [];
    showTooltip(
      event,
      muted(`At ${[history.when(step), ...history.labelsAt(step)].join(" › ")}`),
      tooltipRow(key("var(--reserved)", "Reserved", "line"), formatBytes(plot.reserved[step])),
      tooltipRow(html("strong", {}, "Allocated"), formatBytes(plot.allocated[step])),
      layers.map(({ colour, name, size }) => tooltipRow(key(colour, name), formatBytes(size(step)))),
      device.captures.some(([first, last]) => first <= step && step <= last) &&
        key("var(--capture)", "Graph capture", "band"),
      history
        .pausesAt(step, this.view.pool)
        .map((text) => html("div", {}, key("var(--paused)", text, "band"))),
      failure && [
        tooltipRow(key("var(--failure)", "Failed request", "line"), formatBytes(failure.size)),
        siteName(failure.stack),
      ],
      holders.length > 0 && html("hr"),
      holders.map(({ stack, size }) => tooltipRow(siteName(stack), formatBytes(size))),
    );
  }
}
