// The source lines that hold memory, and their stacks.

const SHORT_NAMES = new Map(figures.shortNames);
const LABELS_NAMED = 3;

/** A frame's place, such as "model.py:12", with enough of the path to tell files apart. */
function placeOf(frame) {
  const [file, line] = figures.frames[frame];
  return `${SHORT_NAMES.get(file)}:${line}`;
}

/** The line that a stack's memory is charged to, such as "model.py:12 in forward". */
function siteName(stack) {
  if (!stack) return muted("No stack recorded");
  const [file, , name] = figures.frames[figures.sites[stack]];
  return html("code", { title: file }, placeOf(figures.sites[stack]), muted(` in ${name}`));
}

function stackListing(stack) {
  const frames = figures.stacks[stack];
  const site = frames.indexOf(figures.sites[stack]);
  const list = html("ol");
  const more = showSome(list, frames, 200, (frame, depth) => {
    const [file, line, name] = figures.frames[frame];
    const text = html("code", {}, `${file}:${line} in ${name}`);
    return html("li", { class: depth === site ? "site" : "" }, text);
  });
  return html("div", { class: "stack" }, list, more);
}

/** Add up totals by holder. The holders, and the parts of each, are largest first. */
function holdersOf(totals) {
  const holders = new Map();
  for (const total of totals.toSorted((a, b) => b.size - a.size)) {
    if (!holders.has(total.holder))
      holders.set(total.holder, { ...total, size: 0, blocks: 0, parts: [] });
    const holder = holders.get(total.holder);
    holder.size += total.size;
    holder.blocks += total.blocks;
    holder.parts.push(total);
  }
  return [...holders.values()].filter(({ size }) => size).sort((a, b) => b.size - a.size);
}

function sizeOf(items) {
  return items.reduce((sum, { size }) => sum + size, 0);
}

/** A holder's bytes for each value of a property, the largest first. */
function sizesBy({ parts }, property) {
  const sizes = new Map();
  for (const part of parts) sizes.set(part[property], (sizes.get(part[property]) ?? 0) + part.size);
  return [...sizes].sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
}

function labelTags(labels) {
  const names = labels.map(([name]) => name).filter(Boolean);
  const tags = names.slice(0, LABELS_NAMED).map((name) => html("span", { class: "tag" }, name));
  const rest = names.length - tags.length;
  const more = rest > 0 && muted(`and ${count(rest, "more label")}`);
  return tags.length > 0 && html("span", { class: "labels" }, tags, more);
}

function holderLabels(labels, format) {
  if (labels.length < 2) return null;
  const rows = html("div", { class: "by-label" });
  const more = showSome(rows, labels, 5, ([name, size]) =>
    tooltipRow(name ? html("span", { class: "tag" }, name) : muted("No label"), format(size)),
  );
  return html("div", { class: "stack" }, rows, more);
}

function holderStacks(holder, format) {
  if (!holder.stack)
    return caption("Not allocated within the history, or while stacks were not recorded.");
  const stacks = html("div");
  const more = showSome(stacks, sizesBy(holder, "stack"), 5, ([stack, size]) => [
    muted(`${format(size)} from this stack, innermost call first`),
    stackListing(stack),
  ]);
  return [stacks, more];
}

function holderRow(device, holder, whole, isChange) {
  const format = isChange ? formatChange : formatBytes;
  const blocks = `${isChange && holder.blocks > 0 ? "+" : ""}${count(holder.blocks, "block")}`;
  const arrays = holder.parts.reduce((sum, part) => sum + (part.arrays ?? 0), 0);
  const share = Math.abs(holder.size) / whole;
  const colour = holder.size > 0 ? poolColour(holder.pool) : "var(--pool-other)";
  const labels = sizesBy(holder, "label");
  const row = html(
    "details",
    { class: "holder" },
    html(
      "summary",
      {},
      html(
        "span",
        { class: "origin" },
        siteName(holder.stack),
        device.pools.length > 1 && key(poolColour(holder.pool), device.pools[holder.pool].name),
      ),
      html(
        "span",
        { class: "amount" },
        muted(
          arrays > 0 ? `${formatBytes(arrays)} in ${blocks} pins ` : `${blocks} · `,
          !isChange && !arrays && `${formatShare(share, 1)} · `,
        ),
        html("strong", {}, format(holder.size)),
      ),
      labelTags(labels),
      html(
        "span",
        { class: "bar" },
        html("span", { style: `--colour: ${colour}; width: ${100 * share}%` }),
      ),
    ),
  );
  const open = () => fill(row, {}, [holderLabels(labels, format), holderStacks(holder, format)]);
  row.addEventListener("toggle", open, { once: true });
  return row;
}

function holderList(device, totals, isChange = false) {
  const holders = holdersOf(totals);
  const whole = holders.reduce((sum, { size }) => sum + Math.abs(size), 0);
  const rows = html("div");
  const more = showSome(rows, holders, 6, (holder) => holderRow(device, holder, whole, isChange));
  const nothing = isChange ? "No line holds more or less." : "Nothing is allocated.";
  return [rows, more, holders.length === 0 && muted(nothing)];
}

/** The holders at the chosen moment, or the change over the chosen range. */
function chosenCard(view) {
  const node = html("section", { id: "chosen", class: "card" });
  view.follow(() => {
    const { totals, range } = view;
    replace(
      node,
      heading(view.title, muted((range ? formatChange : formatBytes)(sizeOf(totals)))),
      html("p", { class: "about" }, `${view.poolName}, ${view.when}`),
      view.usage.hasEvents === false &&
        html("p", { id: "quiet-pool" }, `${view.poolName} has no events in the history.`),
      holderList(view.device, totals, Boolean(range)),
    );
  });
  return node;
}

/** The holders of `totalsIn(pool)`. An optional card is hidden while there are none. */
function poolCard(view, { id, title, about, optional }, totalsIn) {
  const node = html("section", { id, class: "card" });
  let pool;
  view.follow(() => {
    if (pool === view.pool) return;
    const totals = totalsIn((pool = view.pool));
    node.hidden = optional && totals.length === 0;
    replace(
      node,
      heading(title, muted(formatBytes(sizeOf(totals)))),
      html("p", { class: "about" }, view.poolName, about),
      holderList(view.device, totals),
    );
  });
  return node;
}

function endCard(view) {
  const about = ", when the snapshot was taken";
  return poolCard(view, { id: "now", title: "Held at the end", about }, (pool) =>
    view.history.heldAt(view.history.lastStep, pool),
  );
}

/** The arrays that pin idle memory at the chosen moment; by default the peak, or else the end. */
function pinsCard(view) {
  const { history } = view;
  const node = html("section", { id: "pins", class: "card" });
  view.follow(() => {
    let [totals, step] = [history.pinningAt(view.step, view.pool), view.step];
    if (!totals.length && view.moment === null)
      totals = history.pinningAt((step = history.lastStep), view.pool);
    const when = step === history.lastStep ? "the end" : history.when(step);
    const about = `${view.poolName}, at ${when}. A segment goes back only once all its arrays are freed.`;
    node.hidden = totals.length === 0;
    replace(
      node,
      heading("Idle memory that small arrays pin", muted(formatBytes(sizeOf(totals)))),
      html("p", { class: "about" }, about),
      holderList(view.device, totals),
    );
  });
  return node;
}

function idleCards(view) {
  const { device, history } = view;
  const graphs = {
    id: "graphs",
    title: "Held for graphs",
    about: ". Freed arrays that a live graph still uses, and the rest of its segments.",
    optional: true,
  };
  return [
    pinsCard(view),
    poolCard(view, graphs, (pool) => history.describe(device.heldForGraphs, pool)),
  ];
}
