// The source lines that hold memory, and their stacks.

/** The line that a stack's memory is charged to, such as "model.py:12 in forward". */
function siteName(stack) {
  if (!stack) return muted("No stack recorded");
  const [file, line, name] = figures.frames[figures.sites[stack]];
  return html(
    "code",
    { title: file },
    `${file.split(/[\\/]/).pop()}:${line}`,
    muted(` in ${name}`),
  );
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

function holderStacks(line) {
  if (!line.stacks[0][0]) {
    return caption("Allocated before the history begins, or while stacks were not recorded.");
  }
  const unlisted = line.stackCount - line.stacks.length;
  return [
    line.stacks.map(([stack, size]) => [
      muted(`${formatBytes(size)} from this stack, innermost call first`),
      stackListing(stack),
    ]),
    unlisted > 0 && caption(`And ${count(unlisted, "smaller stack")}.`),
  ];
}

function holderRow(line, total) {
  const bar = line.pools.map(([pool, size]) =>
    html("span", { style: `--colour: ${poolColour(pool)}; width: ${(100 * size) / total}%` }),
  );
  const row = html(
    "details",
    { class: "holder" },
    html(
      "summary",
      {},
      html("span", { class: "clipped" }, siteName(line.stacks[0][0])),
      html(
        "span",
        {},
        muted(`${count(line.blocks, "block")} · ${formatShare(line.size, total)} · `),
        html("strong", {}, formatBytes(line.size)),
      ),
      html("span", { class: "bar" }, bar),
    ),
  );
  row.addEventListener("toggle", () => fill(row, {}, [holderStacks(line)]), { once: true });
  return row;
}

function holdersCard(id, title, holders) {
  const rows = html("div");
  const more = showSome(rows, holders.lines, 6, (line) => holderRow(line, holders.size));
  return card(
    id,
    title,
    muted(formatBytes(holders.size)),
    rows,
    more,
    holders.lines.length === 0 && muted("Nothing is allocated."),
    holders.otherLines > 0 &&
      caption(
        `Not listed: ${formatBytes(holders.otherSize)} from `,
        `${count(holders.otherLines, "smaller line")}.`,
      ),
  );
}
