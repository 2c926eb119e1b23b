// Draws a layout. The work is bounded by the pixels in view, not by the number of spans.

const SPAN_COLOURS = { fault: "stopped" }; // other kinds have a colour of their own name
const MARKS = {
  fault: ["▼", "fault"],
  deadline: ["", "fail"],
  crash: ["■", "fail"],
  leak: ["◆", "fail"],
  stuck: ["◆", "fail"],
  exit: ["■", "pass"],
  ended: ["■", "faint"],
};
const FONT = "11px system-ui, sans-serif";
const NAME_FONT = "12px system-ui, sans-serif";

class Painter {
  constructor(canvas, layout) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    this.layout = layout;
    // These are drawn last and never skipped, as one failed wait must show among thousands that completed.
    const usual = (label) => ["completed", "call"].includes(layout.data.labels[label].kind);
    for (const row of layout.data.lanes.flatMap((lane) => lane.rows)) {
      row.unusual = row.label.flatMap((label, index) => (usual(label) ? [] : [index]));
      row.unusualEnd = row.unusual.map((index) => row.end[index]);
    }
  }

  nameWidth() {
    this.pen.font = `bold ${NAME_FONT}`;
    return Math.max(40, ...this.layout.data.lanes.map((lane) => this.pen.measureText(lane.name).width));
  }

  paint(focus, band) {
    const { pen, layout, canvas } = this;
    canvas.width = Math.round(layout.width * devicePixelRatio);
    canvas.height = Math.round(layout.height * devicePixelRatio);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    pen.font = FONT;
    this.style = getComputedStyle(canvas);
    this.colours = {};
    const lanes = layout.visibleLanes();
    this.eachTick((x) => this.box("alive", x, 0, 1, layout.height));
    lanes.forEach((lane) => this.lane(lane));
    focus?.spans.forEach((place) => this.outline(...place));
    lanes.forEach((lane) => this.marks(lane));
    this.box("page", 0, 0, layout.gutter, layout.height);
    lanes.forEach((lane) => this.name(lane, focus));
    this.axis();
    if (band) {
      pen.globalAlpha = 0.2;
      this.box("accent", band[0], 0, band[1] - band[0], layout.height);
    }
  }

  colour(name) {
    return (this.colours[name] ??= this.style.getPropertyValue(`--${name}`));
  }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillRect(x, y, width, height);
  }

  /** Writes as much of `text` as fits in `room`. */
  write(colour, text, x, y, room = Infinity) {
    const width = this.pen.measureText(text).width;
    const letters = Math.floor((text.length * room) / width) - 2;
    if (width > room && letters < 4) return;
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillText(width > room ? `${text.slice(0, letters)}…` : text, x, y);
  }

  /** Returns the left edge and the width of a period, cut to the view. */
  extent(start, end) {
    const left = Math.max(this.layout.x(start), this.layout.gutter - 3);
    return [left, Math.max(Math.min(this.layout.x(end), this.layout.width + 3) - left, 1)];
  }

  eachTick(draw) {
    const { layout } = this;
    const { step, digits } = layout.ticks();
    for (let time = Math.ceil(layout.from / step) * step; time <= layout.to; time += step) {
      draw(Math.round(layout.x(time)), timeText(time, digits));
    }
  }

  axis() {
    this.pen.font = FONT;
    this.box("panel", 0, 0, this.layout.width, AXIS_HEIGHT);
    this.eachTick((x, text) => {
      this.box("faint", x, AXIS_HEIGHT - 8, 1, 8);
      this.write("faint", text, x + 4, AXIS_HEIGHT / 2, this.layout.width - x - 4);
    });
  }

  lane(lane) {
    const { layout } = this;
    const [left, width] = this.extent(lane.start, lane.end);
    this.box("alive", left, layout.rowTop(lane, 0), width, lane.rowHeight - 1);
    lane.rows.forEach((row, number) => {
      const top = layout.rowTop(lane, number);
      const draw = (index) => this.span(row, index, top, lane.rowHeight);
      this.eachPixel(row.end, (index) => row.start[index], draw);
      this.eachPixel(row.unusualEnd, (index) => row.start[row.unusual[index]], (index) => draw(row.unusual[index]));
    });
  }

  /** Visits the spans in view, passing over those that end in the pixel just drawn. */
  eachPixel(ends, startOf, draw) {
    const { from, to, perPixel } = this.layout;
    for (let index = firstAtLeast(ends, from); index < ends.length && startOf(index) <= to; ) {
      draw(index);
      index = Math.max(index + 1, firstAtLeast(ends, startOf(index) + perPixel));
    }
  }

  span(row, index, top, height) {
    const { kind } = this.layout.data.labels[row.label[index]];
    const [left, width] = this.extent(row.start[index], row.end[index]);
    const drawn = width > 4 ? width - 1 : Math.max(width, kind === "completed" || kind === "call" ? 1.5 : 3);
    this.box(SPAN_COLOURS[kind] ?? kind, left, top, drawn, Math.max(height - 1, 0.5));
    if (width > 36 && height > 12) {
      const ended = { raised: " raised", aborted: " aborted", pending: " never returned" }[kind] ?? "";
      this.write("ink", this.layout.spanName(row, index) + ended, left + 6, top + height / 2, width - 10);
    }
  }

  outline(laneNumber, rowNumber, index) {
    const lane = this.layout.data.lanes[laneNumber];
    const row = lane.rows[rowNumber];
    const [left, width] = this.extent(row.start[index], row.end[index]);
    this.pen.strokeStyle = this.colour("ink");
    this.pen.lineWidth = 1.5;
    this.pen.strokeRect(left, this.layout.rowTop(lane, rowNumber), Math.max(width, 3), lane.rowHeight - 1);
  }

  /** A mark's text goes to its right if there is room before the next mark, and else to its left. */
  marks(lane) {
    const { layout, pen } = this;
    const y = lane.top - layout.scroll + MARK_HEIGHT / 2 + 1;
    const placed = [];
    for (const mark of lane.marks.filter(({ t }) => t >= layout.from && t <= layout.to)) {
      const x = layout.x(mark.t);
      const last = placed.at(-1);
      if (!last || x - last.x > 6) placed.push({ x, mark });
      else if (mark.kind === "fault" || !["fault", "deadline"].includes(last.mark.kind)) last.mark = mark;
    }
    let used = layout.gutter;
    placed.forEach(({ x, mark }, index) => {
      const [glyph, colour] = MARKS[mark.kind] ?? ["◆", "ink"];
      const dash = glyph ? lane.height : 3;
      for (let offset = glyph ? MARK_HEIGHT - 4 : 2; offset < lane.height - 4; offset += dash + 2) {
        this.box(colour, x - 0.5, lane.top - layout.scroll + offset, 1.5, Math.min(dash, lane.height - 4 - offset));
      }
      this.write(colour, glyph, x - pen.measureText(glyph).width / 2, y);
      const width = pen.measureText(mark.name).width;
      const [before, after] = [x - used - 16, (placed[index + 1]?.x ?? layout.width) - x - 16];
      const onLeft = width > after && before > after;
      this.write(colour, mark.name, onLeft ? x - 8 - Math.min(width, before) : x + 8, y, onLeft ? before : after);
      used = onLeft ? x : x + 8 + Math.min(width, after);
    });
  }

  name(lane, focus) {
    const { layout } = this;
    const number = layout.data.lanes.indexOf(lane);
    const [named, blamed] = [focus?.lanes.includes(number), focus?.culprits.includes(number)];
    const y = layout.rowTop(lane, 0) + 8;
    if (blamed) this.write("fail", "to blame", 10, y - 14);
    this.pen.font = named ? `bold ${NAME_FONT}` : NAME_FONT;
    this.write(blamed ? "fail" : "ink", lane.name, 10, y, layout.gutter - 14);
    this.pen.font = FONT;
    this.box("line", 0, lane.top + lane.height - layout.scroll - 1, layout.width, 1);
  }
}
