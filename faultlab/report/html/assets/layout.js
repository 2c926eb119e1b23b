"use strict";
// Works out where things lie on the canvas. Times are microseconds; lengths are CSS pixels.

const AXIS_HEIGHT = 24;
const ROW_HEIGHT = 17;
const MARK_HEIGHT = 16; // the strip above a lane's rows
const TALLEST_ROWS = 6 * ROW_HEIGHT; // more rows than fit are drawn thinner
const RIGHT_MARGIN = 10;
const NARROWEST_VIEW = 20;
const REACH = 4; // how far from a thing the pointer may be

/** Returns the first index at which the ascending `values` reach `wanted`. */
function firstAtLeast(values, wanted) {
  let low = 0;
  let high = values.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

function timeText(time, digits) {
  return `${time < 0 ? "−" : "+"}${(Math.abs(time) / 1e6).toFixed(digits)} s`;
}

function durationText(time) {
  if (time < 1e3) return `${time} µs`;
  return time < 1e6 ? `${+(time / 1e3).toPrecision(3)} ms` : `${(time / 1e6).toFixed(3)} s`;
}

class Layout {
  constructor(data) {
    this.data = data;
    this.width = this.height = this.gutter = this.scroll = 0;
    let top = AXIS_HEIGHT;
    for (const lane of data.lanes) {
      const rows = Math.max(1, lane.rows.length);
      lane.top = top;
      lane.rowHeight = Math.min(ROW_HEIGHT, TALLEST_ROWS / rows);
      lane.height = Math.ceil(MARK_HEIGHT + rows * lane.rowHeight + 4);
      top += lane.height;
    }
    this.fullHeight = top;
    const margin = Math.max((data.end - data.start) * 0.01, NARROWEST_VIEW);
    this.whole = [data.start - margin, data.end + margin];
    this.show(...this.whole);
  }

  /** Sets the view, kept within the launch. */
  show(from, to) {
    const [first, last] = this.whole;
    const length = Math.min(Math.max(to - from, NARROWEST_VIEW), last - first);
    this.from = Math.min(Math.max((from + to - length) / 2, first), last - length);
    this.to = this.from + length;
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    factor = Math.min(factor, (this.to - this.from) / NARROWEST_VIEW);
    this.show(around - (around - this.from) / factor, around + (this.to - around) / factor);
  }

  pan(pixels) {
    this.show(this.from + pixels * this.perPixel, this.to + pixels * this.perPixel);
  }

  get perPixel() {
    return (this.to - this.from) / Math.max(1, this.width - this.gutter - RIGHT_MARGIN);
  }

  x(time) {
    return this.gutter + (time - this.from) / this.perPixel;
  }

  time(x) {
    return this.from + (x - this.gutter) * this.perPixel;
  }

  rowTop(lane, row) {
    return lane.top - this.scroll + MARK_HEIGHT + row * lane.rowHeight;
  }

  visibleLanes() {
    return this.data.lanes.filter((lane) => lane.top + lane.height > this.scroll && lane.top < this.scroll + this.height);
  }

  /** Returns the distance between ticks (1, 2 or 5 times a power of ten) and the decimals for their labels. */
  ticks() {
    const rough = Math.max(1, 90 * this.perPixel);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    return { step, digits: Math.max(0, 6 - Math.floor(Math.log10(step))) };
  }

  spanName(row, index) {
    const { name } = this.data.labels[row.label[index]];
    return row.nth[index] ? `${name} #${row.nth[index]}` : name;
  }

  spanText(lane, row, index) {
    const { kind, notes } = this.data.labels[row.label[index]];
    const ended = { completed: " completed", raised: " raised", aborted: " was aborted", pending: " never returned" };
    const when = `${timeText(row.start[index], 6)}, for ${durationText(row.end[index] - row.start[index])}`;
    return [`${lane.name}: ${this.spanName(row, index)}${ended[kind] ?? ""}`, when, ...notes].join("\n");
  }

  /** Describes what lies at a point, or returns "" if nothing does. */
  textAt(x, y) {
    const lane = this.data.lanes.find((lane) => y + this.scroll < lane.top + lane.height);
    if (!lane || y < AXIS_HEIGHT) return "";
    if (x < this.gutter) return lane.name;
    const time = this.time(x);
    const row = lane.rows[Math.floor((y - this.rowTop(lane, 0)) / lane.rowHeight)];
    for (const reach of row ? [0, REACH * this.perPixel] : []) {
      const index = firstAtLeast(row.end, time - reach);
      if (row.start[index] <= time + reach) return this.spanText(lane, row, index);
    }
    const marks = lane.marks.filter((mark) => Math.abs(mark.t - time) <= 2 * REACH * this.perPixel);
    const lines = marks.slice(0, 8).map((mark) => `${timeText(mark.t, 6)} ${lane.name}: ${mark.name} ${mark.site}`);
    return lines.join("\n");
  }
}
