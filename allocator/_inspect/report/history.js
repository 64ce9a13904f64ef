// One device's past. Steps are those of history.py, and a pool of null is all pools.

const COLOURED_POOLS = 7;

function runningSums(values) {
  for (let index = 1; index < values.length; index++) values[index] += values[index - 1];
  return values;
}

class History {
  #curves = new Map();

  constructor(device) {
    this.device = device;
    this.lastStep = device.events + 1;
    this.times = new Float64Array(this.lastStep + 1);
    this.times.set(device.timeGaps, 1);
    this.duration = runningSums(this.times).at(-1);
    this.starts = runningSums(new Int32Array(device.allocations.startGaps));
  }

  /** Bytes allocated at each step. */
  allocated(pool) {
    return this.#curve("allocated", pool, (changes) => {
      const { lengths, sizes, sources } = this.device.allocations;
      for (let row = 0; row < sizes.length; row++) {
        if (pool !== null && this.device.sources[sources[row]].pool !== pool) continue;
        changes[this.starts[row]] += sizes[row];
        changes[this.starts[row] + lengths[row]] -= sizes[row];
      }
    });
  }

  reserved(pool) {
    return this.#curve("reserved", pool, (changes) => {
      for (const each of pool === null ? this.device.pools : [this.device.pools[pool]])
        for (const [step, change] of each.reservedChanges) changes[step] += change;
    });
  }

  /** Build and cache a curve. The pools without a colour may be many, so they share one slot. */
  #curve(figure, pool, addChanges) {
    const slot = `${figure} ${pool >= COLOURED_POOLS ? "other" : pool}`;
    if (this.#curves.get(slot)?.pool !== pool) {
      const changes = new Float64Array(this.lastStep + 2);
      addChanges(changes);
      this.#curves.set(slot, { pool, values: runningSums(changes) });
    }
    return this.#curves.get(slot).values;
  }

  /** The size and blocks of each source at a step, less those at the step `before`, if given. */
  heldAt(step, pool, before = -1) {
    const { lengths, sizes, blocks, sources } = this.device.allocations;
    const totals = new Map();
    for (let row = 0; row < sizes.length && this.starts[row] <= step; row++) {
      const end = this.starts[row] + lengths[row];
      const sign = (step < end) - (this.starts[row] <= before && before < end);
      if (!sign) continue;
      const source = sources[row];
      if (!totals.has(source)) totals.set(source, { source, size: 0, blocks: 0 });
      totals.get(source).size += sign * sizes[row];
      totals.get(source).blocks += sign * blocks[row];
    }
    return this.describe([...totals.values()], pool);
  }

  /** Totals by source, with each source's stack, pool, label and holder. */
  describe(totals, pool) {
    return totals
      .map((total) => ({ ...total, ...this.device.sources[total.source] }))
      .filter((total) => total.size && (pool === null || total.pool === pool));
  }

  /** The idle memory pinned at a step, as `pinning` in idle.py finds it for the last step. */
  pinningAt(step, pool) {
    const { allocations, pinnableSizes, pinning } = this.device;
    if (step === this.lastStep) return this.describe(pinning, pool);
    const { lengths, sizes, blocks, sources, segments } = allocations;
    const rows = [];
    const used = new Float64Array(pinnableSizes.length);
    for (let row = 0; row < sizes.length && this.starts[row] <= step; row++) {
      if (step >= this.starts[row] + lengths[row] || segments[row] < 0) continue;
      used[segments[row]] += sizes[row];
      rows.push(row);
    }
    const totals = new Map();
    for (const row of rows) {
      const [source, inUse] = [sources[row], used[segments[row]]];
      const idle = pinnableSizes[segments[row]] - inUse;
      if (!inUse || idle <= inUse) continue;
      if (!totals.has(source)) totals.set(source, { source, size: 0, blocks: 0, arrays: 0 });
      totals.get(source).size += Math.floor((idle * sizes[row]) / inUse);
      totals.get(source).blocks += blocks[row];
      totals.get(source).arrays += sizes[row];
    }
    const found = [...totals.values()];
    return sizeOf(found) >= figures.leastPinned ? this.describe(found, pool) : [];
  }

  pausesOf(pool) {
    return this.device.pauses.filter(([, , paused]) => pool === null || pool === paused);
  }

  pausesAt(step, pool) {
    return this.pausesOf(pool)
      .filter(([first, last]) => first <= step && (step < last || last === this.lastStep))
      .map(([, , paused]) => `pool ${this.device.pools[paused].name} is paused`);
  }

  labelsAt(step) {
    const open = this.device.labels.filter(([first, last]) => first <= step && step < last);
    return [...new Set(open.map(([, , name]) => name))];
  }

  when(step) {
    const event = `event ${formatNumber(Math.min(step, this.device.events))}`;
    return this.duration ? `${formatTime(this.times[step])}, ${event}` : event;
  }
}
