// What the reader has chosen: a pool or all, and a moment or a range. Every card follows it.

class View {
  #listeners = [];
  pool = null;
  /** A step, or null for the peak of whichever pool is chosen. */
  moment = null;
  /** The other end of the range, or null if there is none. */
  anchor = null;

  constructor(history) {
    this.history = history;
    this.device = history.device;
    this.fatal = this.device.failures.findLast((failure) => !failure.caught);
    if (this.fatal?.atPoolLimit) this.pool = this.fatal.pool;
    if (this.fatal) this.moment = this.fatal.step;
    else if (!this.device.events) this.moment = history.lastStep;
  }

  /** Call `listener` now, and after each choice. */
  follow(listener) {
    this.#listeners.push(listener);
    listener();
  }

  choose(changes) {
    Object.assign(this, changes);
    for (const listener of this.#listeners) listener();
  }

  chooseMoment(moment) {
    this.choose({ moment, anchor: null });
  }

  get usage() {
    return this.device.pools[this.pool] ?? this.device;
  }

  get step() {
    return this.moment ?? this.usage.peakStep;
  }

  get range() {
    if (this.anchor === null || this.anchor === this.step) return null;
    return [Math.min(this.anchor, this.step), Math.max(this.anchor, this.step)];
  }

  /** What was held at the moment, or how that changed over the range. */
  get totals() {
    const [before, step] = this.range ?? [-1, this.step];
    return this.history.heldAt(step, this.pool, before);
  }

  get title() {
    const { step } = this;
    if (this.range) return "Change over the range";
    if (this.device.failures.some((failure) => failure.step === step)) return "Held at the failure";
    if (step === this.history.lastStep) return "Held at the end";
    return step === this.usage.peakStep ? "Held at the peak" : "Held at the chosen moment";
  }

  get poolName() {
    return this.pool === null ? "All pools" : `Pool ${this.usage.name}`;
  }

  get when() {
    const { history, range, step } = this;
    if (range) return `from ${history.when(range[0])} to ${history.when(range[1])}`;
    const labels = history.labelsAt(step).join(" › ");
    const paused = history.pausesAt(step, this.pool).map((text) => `, while ${text}`);
    return `at ${history.when(step)}${labels && `, in ${labels}`}${paused.join("")}`;
  }
}
