// The chosen memory by caller, as a flame graph that grows downward.

const LIBRARY_FRAMES = new Set(figures.libraryFrames);
const NO_STACK = -1;
const FLAME = { leastShare: 0.005, depth: 40 };

/** The user's frames from the outermost in, or else the frame that the stack is charged to. */
function callsOf(stack) {
  const own = figures.stacks[stack].filter((frame) => !LIBRARY_FRAMES.has(frame));
  return own.length ? own.reverse() : [figures.sites[stack] ?? NO_STACK];
}

function callTree(totals) {
  const newCall = (frame, pool) => ({ frame, pool, size: 0, callees: new Map() });
  const root = newCall(null, "other");
  for (const { stack, pool, size } of totals) {
    let call = root;
    root.size += size;
    for (const frame of callsOf(stack)) {
      if (!call.callees.has(frame)) call.callees.set(frame, newCall(frame, pool));
      call = call.callees.get(frame);
      call.size += size;
      if (call.pool !== pool) call.pool = "other";
    }
  }
  return root;
}

function callName({ frame }) {
  if (frame === null) return "All";
  return frame === NO_STACK ? "No stack recorded" : `${placeOf(frame)} ${figures.frames[frame][2]}`;
}

/** Draw the flame graph. `path` leads from the root to the call that fills the width. */
function drawFlames(parent, path) {
  const widest = path.at(-1);
  function draw(call, callers, share) {
    const chain = [...callers, call];
    const callees =
      chain.length < path.length
        ? [path[chain.length]]
        : [...call.callees.values()]
            .filter(({ size }) => size >= widest.size * FLAME.leastShare)
            .sort((a, b) => b.size - a.size);
    const text = `${callName(call)} · ${formatBytes(call.size)}`;
    const onclick = () => {
      drawFlames(parent, chain);
      parent.querySelectorAll("button")[callers.length].focus();
    };
    const shareOf = ({ size }) => (chain.length < path.length ? 1 : size / call.size);
    const style =
      `--share: ${100 * share}%; --of-widest: ${(100 * call.size) / widest.size || 0}%; ` +
      `--colour: ${poolColour(call.pool)}`;
    return html(
      "div",
      { class: "call", style },
      html("button", { title: text, onclick }, text),
      chain.length < path.length + FLAME.depth &&
        html(
          "div",
          { class: "callees" },
          callees.map((callee) => draw(callee, chain, shareOf(callee))),
        ),
    );
  }
  replace(parent, draw(path[0], [], 1));
}

function callersCard(view) {
  const node = html("section", { id: "callers", class: "card" });
  view.follow(() => {
    const flames = html("div");
    drawFlames(flames, [callTree(view.totals.filter(({ size }) => size > 0))]);
    replace(
      node,
      heading(`${view.range ? "Growth over the range" : view.title}, by caller`),
      flames,
      caption("Each call is above those it makes, and as wide as its memory. Click one to widen it."),
    );
  });
  return node;
}
