// The page for one device: notices, headline figures, and the cards in order.

function notice(id, lead, ...children) {
  return html("p", { id, class: "notice" }, html("strong", {}, `${lead} `), children);
}

function failureNotice({ failures, failureCount }) {
  const { size, deviceFree, stack } = failures.at(-1);
  const summary = [
    html("strong", {}, "Out of memory. "),
    failureCount > 1
      ? `${count(failureCount, "request")} failed, the last asking for `
      : "No room for ",
    formatBytes(size),
    stack > 0 && [" at ", siteName(stack)],
    deviceFree !== null && `, with ${formatBytes(deviceFree)} free on the device`,
    ".",
  ];
  const attributes = { id: "failure", class: "notice failed" };
  return stack
    ? html("details", attributes, html("summary", {}, summary), stackListing(stack))
    : html("p", attributes, summary);
}

function notices(device) {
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
    device.events === 0 &&
      notice(
        "no-history",
        "No history was recorded.",
        "Call ",
        recorder,
        " before the work to see memory over time, the peak, and the lines that allocate.",
      ),
    device.failureCount > 0 && failureNotice(device),
  ];
}

function headlines(device) {
  const { byState, reserved, peakAt, events } = device;
  const headline = (id, name, bytes, detail) =>
    html(
      "div",
      { id, class: "card headline" },
      muted(name),
      html("strong", {}, formatBytes(bytes)),
      caption(detail),
    );
  const when = device.duration
    ? `at ${formatTime(Number(peakAt.time.toPrecision(3)))}`
    : `at event ${formatNumber(Math.min(peakAt.step, events))}`;
  const shareOfReserved = (state) => `${formatShare(byState[state], reserved)} of reserved`;
  return html(
    "div",
    { class: "headlines" },
    events > 0 && [
      headline("peak-allocated", "Peak allocated", device.peakAllocated, when),
      headline(
        "peak-reserved",
        "Peak reserved",
        device.peakReserved,
        `over ${count(events, "event")}`,
      ),
    ],
    headline("allocated", "Allocated now", byState[ALLOCATED], shareOfReserved(ALLOCATED)),
    headline("cached", "Cached now", byState[CACHED], shareOfReserved(CACHED)),
    headline("reserved", "Reserved now", reserved, `in ${count(device.segmentCount, "segment")}`),
  );
}

function poolsCard(device, chart) {
  const rows = html("tbody");
  function choose(number, button) {
    const pool = chart.pool === number ? null : number;
    rows.querySelector('[aria-pressed="true"]')?.setAttribute("aria-pressed", false);
    button.setAttribute("aria-pressed", pool !== null);
    chart.show({ pool });
    chart.node.scrollIntoView({ block: "nearest" });
  }
  const more = showSome(rows, device.pools, 8, (pool, number) => {
    const name = key(poolColour(number), pool.name);
    const onclick = (event) => choose(number, event.currentTarget);
    const sizes = [
      ...pool.byState,
      pool.reserved,
      ...(chart ? [pool.peakAllocated, pool.peakReserved] : []),
    ];
    return html(
      "tr",
      {},
      html("td", {}, chart ? html("button", { "aria-pressed": false, onclick }, name) : name),
      sizes.map((size) => html("td", {}, size ? formatBytes(size) : muted("–"))),
    );
  });
  const columns = [
    "Pool",
    ...STATES.map(({ name }) => name),
    "Reserved",
    ...(chart ? ["Peak allocated", "Peak reserved"] : []),
  ];
  const head = html(
    "thead",
    {},
    html(
      "tr",
      {},
      columns.map((name) => html("th", {}, name)),
    ),
  );
  return card(
    "pools",
    "Pools",
    null,
    html("div", { class: "scroller" }, html("table", {}, head, rows)),
    more,
  );
}

function showDevice(device) {
  const chart = device.events > 0 && new Chart(device);
  replace(
    document.querySelector("main"),
    notices(device),
    headlines(device),
    chart && chart.node,
    device.pools.length > 0 && poolsCard(device, chart),
    html(
      "div",
      { class: "columns" },
      chart && holdersCard("at-peak", "Held at the peak", device.holdersAtPeak),
      holdersCard("now", "Held now", device.holdersNow),
    ),
    segmentMapCard(device),
  );
  if (chart) chart.show();
}

const deviceNames = figures.devices.map(
  ({ index, failureCount }) => `Device ${index}${failureCount ? " (out of memory)" : ""}`,
);
replace(
  document.getElementById("devices"),
  figures.devices.length > 1
    ? choices(deviceNames, (index) => showDevice(figures.devices[index]))
    : muted(`Device ${figures.devices[0].index}`),
);
showDevice(figures.devices[0]);
