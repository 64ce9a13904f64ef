// Requests that failed: why, what would help, and who held the memory then.

function failureSummary(device, failure) {
  const { size, stack, pool, caught, deviceFree, limit, poolLimit } = failure;
  const bounds = [
    poolLimit > 0 && `the pool's limit was ${formatBytes(poolLimit)}`,
    limit > 0 && `the overall limit was ${formatBytes(limit)}`,
    !failure.atPoolLimit && deviceFree !== null && `the device had ${formatBytes(deviceFree)} free`,
  ];
  return [
    html("strong", {}, caught ? "A request failed, and the program went on. " : "Out of memory. "),
    `No room for ${formatBytes(size)}`,
    pool !== null && ` in pool “${device.pools[pool].name}”`,
    stack > 0 && [" at ", siteName(stack)],
    bounds.map((bound) => bound && `; ${bound}`),
    ".",
  ];
}

function failureDetails(view, failure) {
  const { step, stack, reasons, advice } = failure;
  const pool = failure.atPoolLimit ? failure.pool : null;
  const totals = view.history.heldAt(step, pool);
  const part = (title, ...children) => [html("h3", {}, title), children];
  const terms = reasons.map(([source, why]) => [html("dt", {}, source), html("dd", {}, why)]);
  const items = advice.map((text) => html("li", {}, text));
  const onclick = () => {
    view.choose({ pool, moment: step, anchor: null });
    document.querySelector(".plot").focus();
  };
  return html(
    "div",
    { class: "columns" },
    html(
      "div",
      {},
      part(
        `Held ${pool === null ? "" : "in this pool "}at that moment: ${formatBytes(sizeOf(totals))}`,
        holderList(view.device, totals),
      ),
      advice.length > 0 && part("What would help", html("ul", {}, items)),
      stack > 0 && part("The request", stackListing(stack)),
      html("button", { onclick }, "Show on the chart"),
    ),
    reasons.length > 0 && html("div", {}, part("Why it could not be served", html("dl", {}, terms))),
  );
}

/** Lists uncaught failures and then caught ones, latest first. The last uncaught one is open. */
function failureList(view) {
  const { device, fatal } = view;
  if (!device.failureCount) return null;
  const rows = html("div");
  const failures = device.failures.toReversed().sort((a, b) => a.caught - b.caught);
  const more = showSome(rows, failures, 3, (failure) => {
    const row = html(
      "details",
      { class: `notice ${failure.caught ? "caught" : "fatal"}` },
      html("summary", {}, failureSummary(device, failure)),
    );
    const explain = () => fill(row, {}, [failureDetails(view, failure)]);
    if (failure === fatal) explain().open = true;
    else row.addEventListener("toggle", explain, { once: true });
    return row;
  });
  return html("section", { id: "failures" }, rows, more);
}
