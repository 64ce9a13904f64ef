// What every part of the page uses. Names reach the document only as text nodes.

const figures = JSON.parse(document.getElementById("figures").textContent);
const tooltip = document.getElementById("tooltip");

const POINTER_REACH = 4; // in pixels

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function replace(node, ...children) {
  node.replaceChildren();
  fill(node, {}, children);
}

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

function unitOf(bytes) {
  return Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
}

function formatBytes(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / 1024 ** unit).toFixed(unit ? 2 : 0)} ${UNITS[unit]}`;
}

function formatChange(bytes) {
  return `${bytes < 0 ? "−" : "+"}${formatBytes(Math.abs(bytes))}`;
}

function formatNumber(number) {
  return number.toLocaleString("en-US", { maximumFractionDigits: 6 });
}

function formatTime(microseconds, scale = microseconds) {
  const [size, unit] = scale >= 1e6 ? [1e6, "s"] : scale >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${formatNumber(Math.round(microseconds) / size)} ${unit}`;
}

function formatShare(part, whole) {
  const percent = whole ? (100 * part) / whole : 0;
  return percent > 0 && percent < 1 ? "<1%" : `${Math.round(percent)}%`;
}

function count(number, noun) {
  return `${formatNumber(number)} ${noun}${Math.abs(number) === 1 ? "" : "s"}`;
}

/** The index of the last value that is at most `target` in a sorted list, or 0. */
function lastAtMost(values, target) {
  let [low, high] = [0, values.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (values[middle] <= target) low = middle;
    else high = middle - 1;
  }
  return low;
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

function poolColour(number) {
  return `var(--pool-${number}, var(--pool-other))`;
}

function key(colour, text, shape = "") {
  return html(
    "span",
    { class: "key" },
    html("span", { class: `swatch ${shape}`, style: `--colour: ${colour}` }),
    html("span", {}, text),
  );
}

function muted(...children) {
  return html("span", { class: "muted" }, children);
}

function caption(...children) {
  return html("p", { class: "caption" }, children);
}

function heading(title, aside) {
  return html("div", { class: "heading" }, html("h2", {}, title), aside);
}

function card(id, title, aside, ...children) {
  return html("section", { id, class: "card" }, heading(title, aside), children);
}

/** Buttons of which one is pressed. */
function choices(labels, onChoice, first = 0) {
  const buttons = labels.map((label, index) =>
    html("button", { "aria-pressed": index === first, onclick: () => choose(index) }, label),
  );
  function choose(chosen) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    onChoice(chosen);
  }
  return html("div", { class: "choices" }, buttons);
}

/** Render the first items into `parent`, and return a button that doubles how many are shown. */
function showSome(parent, items, first, render) {
  const button = html("button", { class: "more", onclick: showMoreAndFocus });
  let shown = 0;
  function showMore() {
    const batch = items.slice(shown, Math.max(first, 2 * shown));
    fill(
      parent,
      {},
      batch.map((item, index) => render(item, shown + index)),
    );
    shown += batch.length;
    button.textContent = `Show more (${formatNumber(items.length - shown)} left)`;
    button.hidden = shown === items.length;
  }
  /** If the button disappears, the focus moves to the first of the new items. */
  function showMoreAndFocus() {
    const before = parent.children.length;
    showMore();
    if (!button.hidden) return;
    const item = parent.children[before];
    const control = item.querySelector("summary, button, [tabindex]");
    (control ?? fill(item, { tabindex: -1 }, [])).focus();
  }
  showMore();
  return button;
}

function tooltipRow(name, value) {
  return html("div", { class: "row" }, html("span", {}, name), html("span", {}, value));
}

function showTooltip({ clientX, clientY }, ...children) {
  replace(tooltip, children);
  tooltip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = (at, size, room) =>
    at + size + 20 < room ? at + 14 : Math.max(at - size - 14, 4);
  const left = beside(clientX, tooltip.offsetWidth, clientWidth);
  const top = beside(clientY, tooltip.offsetHeight, clientHeight);
  tooltip.style.translate = `${Math.round(left)}px ${Math.round(top)}px`;
}

function hideTooltip() {
  tooltip.hidden = true;
}
