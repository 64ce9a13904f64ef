// The page for one device: notices, headline figures, and the cards in order.

function notice(id, lead, ...children) {
  return html("p", { id, class: "notice" }, html("strong", {}, `${lead} `), children);
}

function notices({ device }) {
  const recorder = figures.fromPyTorch
    ? [
        html("code", {}, "torch.cuda.memory._record_memory_history()"),
        " in PyTorch, or ",
        html("code", {}, "allocator.record_history()"),
        " in CuPy,",
      ]
    : html("code", {}, "allocator.record_history()");
  return [
    figures.simulated &&
      notice(
        "simulated",
        "Simulated device.",
        "These figures come from the simulator, not from a GPU.",
      ),
    figures.gaps.map((gap) => notice("gap", "These figures are not complete.", `${gap}.`)),
    device.events === 0 &&
      figures.hasHistory &&
      notice(
        "no-events",
        `Device ${device.index} has no events.`,
        "History was on, and holds no allocation or free on this device.",
      ),
    !figures.hasHistory &&
      notice(
        "no-history",
        "No history was recorded.",
        "Call ",
        recorder,
        " before the work to see memory over time, the peak, and the lines that allocate.",
      ),
    figures.droppedEvents > 0 &&
      notice(
        "dropped",
        "The history is not whole.",
        `Its first ${count(figures.droppedEvents, "event")} were dropped, and with them any `,
        "earlier peak. A larger ",
        html("code", {}, "max_entries"),
        " keeps more.",
      ),
    figures.poolNotes.length > 0 && notice("pool-notes", "At the end.", figures.poolNotes.join(" ")),
  ];
}

function headlines({ device, history, fatal }) {
  const { byState, reserved, events } = device;
  const headline = (id, name, bytes, detail) =>
    html(
      "div",
      { id, class: "card headline" },
      muted(name),
      html("strong", {}, formatBytes(bytes)),
      caption(detail),
    );
  // By the time of the snapshot, an error may have freed the arrays that caused it.
  function atFailure() {
    const [allocated, held] = [history.allocated(null), history.reserved(null)].map(
      (curve) => curve[fatal.step],
    );
    const share = `${formatShare(allocated, held)} of reserved`;
    return [
      headline("allocated", "Allocated at the failure", allocated, share),
      headline("reserved", "Reserved at the failure", held, `at ${history.when(fatal.step)}`),
    ];
  }
  const share = (state) => `${formatShare(byState[state], reserved)} of reserved`;
  const atEnd = [
    headline("allocated", "Allocated at the end", byState[ALLOCATED], share(ALLOCATED)),
    headline("cached", "Cached at the end", byState[CACHED], share(CACHED)),
    headline(
      "reserved",
      "Reserved at the end",
      reserved,
      `in ${count(device.segmentCount, "segment")}`,
    ),
  ];
  const peakAt = `at ${history.when(device.peakStep)}`;
  const extent = `over ${count(events, "event")}`;
  return html(
    "div",
    { class: "headlines" },
    events > 0 && [
      headline("peak-allocated", "Peak allocated", device.peakAllocated, peakAt),
      headline("peak-reserved", "Peak reserved", device.peakReserved, extent),
    ],
    fatal ? atFailure() : atEnd,
  );
}

function poolsCard(view) {
  const { device } = view;
  const peakNames = device.events ? ["Peak allocated", "Peak reserved"] : [];
  const columns = ["Pool", ...STATES.map(({ name }) => name), "Reserved", ...peakNames];
  const rows = html("tbody");
  const more = showSome(rows, device.pools, 8, (pool, number) => {
    const onclick = () => view.choose({ pool: view.pool === number ? null : number });
    const button = html("button", { onclick }, key(poolColour(number), pool.name));
    view.follow(() => button.setAttribute("aria-pressed", view.pool === number));
    const peaks = device.events ? [pool.peakAllocated, pool.peakReserved] : [];
    const cells = [...pool.byState, pool.reserved, ...peaks].map((size, column) =>
      html("td", { "data-name": columns[column + 1] }, size ? formatBytes(size) : muted("–")),
    );
    return html("tr", {}, html("td", {}, button), cells);
  });
  const cells = columns.map((name) => html("th", {}, name));
  const table = html("table", {}, html("thead", {}, html("tr", {}, cells)), rows);
  return card("pools", "Pools at the end", null, html("div", { class: "scroller" }, table), more);
}

function showDevice(device) {
  const view = new View(new History(device));
  const chart = device.events > 0 && new Chart(view);
  replace(
    document.querySelector("main"),
    notices(view),
    failureList(view),
    headlines(view),
    chart && chart.node,
    html("div", { class: "columns" }, chart && chosenCard(view), endCard(view)),
    figures.frames.length > 0 && callersCard(view),
    device.pools.length > 0 && poolsCard(view),
    html("div", { class: "columns" }, idleCards(view)),
    segmentMapCard(device),
  );
  if (chart) view.follow(() => chart.draw());
}

const deviceNames = figures.devices.map(
  ({ index, failureCount }) => `Device ${index}${failureCount ? " (out of memory)" : ""}`,
);
// The page opens on the device with the worst news: a fatal failure, any failure, the highest peak.
const isFatal = ({ failures }) => failures.some(({ caught }) => !caught);
const [firstShown] = figures.devices.toSorted(
  (a, b) =>
    isFatal(b) - isFatal(a) ||
    (b.failureCount > 0) - (a.failureCount > 0) ||
    b.peakAllocated - a.peakAllocated,
);
replace(
  document.getElementById("devices"),
  figures.devices.length > 1
    ? choices(
        deviceNames,
        (index) => showDevice(figures.devices[index]),
        figures.devices.indexOf(firstShown),
      )
    : muted(`Device ${figures.devices[0].index}`),
);
showDevice(firstShown);
