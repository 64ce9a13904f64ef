// Each segment as a strip of its blocks, in address order.

// In the order of STATES in segment_map.py. Allocated blocks take their pool's colour.
const STATES = [
  { name: "Allocated" },
  { name: "Awaiting a stream", colour: "var(--pending)" },
  { name: "Held for a graph", colour: "var(--capture)" },
  { name: "Cached", colour: "var(--cached)" },
];
const [ALLOCATED, PENDING, HELD_FOR_GRAPH, CACHED] = STATES.keys();
const STRIP_UNITS = 1000;

function stateKey(state, pool) {
  return key(STATES[state].colour ?? poolColour(pool), STATES[state].name);
}

function bytesByState(piece) {
  return piece.byState ?? STATES.map((_, state) => (state === piece.state ? piece.size : 0));
}

function pieceDetails(segment, piece, offset) {
  const address = `0x${(BigInt(segment.address) + BigInt(offset)).toString(16)}`;
  return [
    piece.blocks > 1 && html("strong", {}, count(piece.blocks, "small block")),
    bytesByState(piece).map(
      (size, state) =>
        size > 0 &&
        tooltipRow(stateKey(state, segment.pool), html("strong", {}, formatBytes(size))),
    ),
    piece.requested > 0 && tooltipRow(muted("Requested"), count(piece.requested, "byte")),
    tooltipRow(muted("Address"), html("code", {}, address)),
    tooltipRow(muted("Stream"), html("code", {}, segment.stream)),
    tooltipRow(
      muted(segment.reserve ? "Reserve" : segment.expandable ? "Expandable segment" : "Segment"),
      formatBytes(segment.size),
    ),
    piece.stack > 0 && siteName(piece.stack),
  ];
}

function segmentStrip(segment, share, onPick) {
  const scale = STRIP_UNITS / Math.max(segment.size, 1);
  const box = (offset, size, top = 0, height = 1) =>
    `M${offset * scale} ${top}h${size * scale}v${height}h${-size * scale}Z`;
  const offsets = [];
  const shapes = STATES.map(() => "");
  let [offset, edges, slivers] = [0, "", ""];
  for (const piece of segment.pieces) {
    // A run of small blocks is filled from the bottom, each state by its share.
    let top = 1;
    bytesByState(piece).forEach((size, state) => {
      if (!size) return;
      top -= size / piece.size;
      shapes[state] += box(offset, piece.size, top, size / piece.size);
    });
    const roomForEdge = piece.size * scale * Math.max(share, 0.08) > 3;
    if (offset && roomForEdge) edges += `M${offset * scale} 0v1`;
    if (!roomForEdge && piece.state === ALLOCATED) slivers += `M${offset * scale} 0v1`;
    offsets.push(offset);
    offset += piece.size;
  }

  const outline = svg("path", { class: "outline" });
  const strip = svg(
    "svg",
    {
      viewBox: `0 0 ${STRIP_UNITS} 1`,
      preserveAspectRatio: "none",
      tabindex: 0,
      role: "group",
      "aria-label": `A segment of ${formatBytes(segment.size)}. Arrow keys choose a block.`,
    },
    shapes.map(
      (d, state) =>
        d &&
        svg("path", { d, style: `--colour: ${STATES[state].colour ?? poolColour(segment.pool)}` }),
    ),
    svg("path", { class: "edges", d: edges }),
    svg("path", { class: "slivers", d: slivers, style: `--colour: ${poolColour(segment.pool)}` }),
    outline,
  );
  let chosen = 0;
  const mark = (index) => outline.setAttribute("d", box(offsets[index], segment.pieces[index].size));
  const details = (index) => pieceDetails(segment, segment.pieces[index], offsets[index]);
  function pieceAt({ clientX }) {
    const { left, width } = strip.getBoundingClientRect();
    const at = (x) => lastAtMost(offsets, ((x - left) / width) * segment.size);
    // An array too small to point at is found from beside it.
    for (let index = at(clientX - POINTER_REACH); index <= at(clientX + POINTER_REACH); index++) {
      const { state, size } = segment.pieces[index];
      if (state === ALLOCATED && (size / segment.size) * width < 1) return index;
    }
    return at(clientX);
  }
  function pick(index) {
    mark((chosen = clamp(index, 0, offsets.length - 1)));
    onPick(details(chosen), segment.pieces[chosen].stack);
  }
  const listeners = {
    onpointermove: (event) => {
      mark(pieceAt(event));
      showTooltip(event, details(pieceAt(event)));
    },
    onpointerleave: () => {
      outline.removeAttribute("d");
      hideTooltip();
    },
    onclick: (event) => pick(pieceAt(event)),
    onfocus: () => strip.matches(":focus-visible") && pick(chosen),
    onblur: () => outline.removeAttribute("d"),
    onkeydown: (event) => {
      const to = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: Infinity };
      if (!(event.key in to)) return;
      event.preventDefault();
      pick(to[event.key]);
    },
  };
  if (offsets.length) fill(strip, listeners, []);
  return html(
    "div",
    { class: "segment", style: `width: ${100 * share}%` },
    strip,
    formatBytes(segment.size),
    segment.reserve && " reserve",
  );
}

function poolMap(pool, number, segments, bytesPerRow) {
  const strips = html("div", { class: "segments" });
  const picked = html("div", { class: "picked", "aria-live": "polite" });
  const onPick = (details, stack) => {
    replace(picked, html("div", { class: "details" }, details), stack > 0 && stackListing(stack));
    picked.scrollIntoView({ block: "nearest" });
  };
  const more = showSome(strips, segments, 48, (segment) =>
    segmentStrip(segment, segment.size / bytesPerRow, onPick),
  );
  const summary =
    `${count(pool.segmentCount, "segment")}, ${formatBytes(pool.reserved)}, ` +
    `${formatShare(pool.byState[ALLOCATED], pool.reserved)} allocated`;
  return html(
    "div",
    { class: "pool-map" },
    html("h3", {}, key(poolColour(number), pool.name), muted(summary)),
    strips,
    more,
    picked,
  );
}

function segmentMapCard(device) {
  const byPool = device.pools.map(() => []);
  for (const segment of device.segments) byPool[segment.pool].push(segment);
  const pools = [...byPool.keys()].filter((number) => byPool[number].length);
  const bytesPerRow = Math.max(device.segments[0]?.size ?? 0, device.reserved / 6, 1);
  const maps = html("div");
  const more = showSome(maps, pools, 8, (number) =>
    poolMap(device.pools[number], number, byPool[number], bytesPerRow),
  );
  const legend = html(
    "div",
    { class: "legend" },
    key(poolColour(0), "Allocated (in the pool's colour)"),
    [PENDING, HELD_FOR_GRAPH, CACHED].map((state) => stateKey(state)),
  );
  const omitted = device.segmentCount - device.segments.length;
  return card(
    "map",
    "Segments at the end",
    legend,
    maps,
    more,
    pools.length
      ? caption(
          "Widths are to scale, but small segments and arrays are widened. Click a block for its ",
          "stack, or move to a segment with Tab and between its blocks with ← and →.",
          omitted > 0 && ` The smallest ${count(omitted, "segment")} are left out.`,
        )
      : muted("No memory is reserved."),
  );
}
