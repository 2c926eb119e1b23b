// Connects each launch's canvas to the pointer, the keyboard, and its findings and events.

const LEAST_MARGIN = 2000; // microseconds shown on each side of a finding or an event

class Timeline {
  constructor(section) {
    this.find = (selector) => section.querySelector(selector);
    this.canvas = this.find("canvas");
    this.viewport = this.find(".viewport");
    this.layout = new Layout(JSON.parse(this.find("script").textContent));
    this.painter = new Painter(this.canvas, this.layout);
    this.focus = this.find(".finding") ? this.layout.data.focuses[0] : null;
    this.drag = null;
    this.listen(section);
    this.resize();
  }

  listen(section) {
    const { canvas } = this;
    addEventListener("resize", () => this.resize());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.paint());
    this.viewport.addEventListener("scroll", () => this.paint());
    section.addEventListener("click", (event) => this.click(event.target));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => this.grab(event));
    canvas.addEventListener("pointermove", (event) => (this.drag ? this.pull(event) : this.hover(event)));
    canvas.addEventListener("pointerup", (event) => this.release(event));
    canvas.addEventListener("pointercancel", () => (this.drag = null));
    canvas.addEventListener("pointerleave", () => (this.find(".tooltip").hidden = true));
    canvas.addEventListener("dblclick", (event) => this.zoomAt(event, 4));
    canvas.addEventListener("keydown", (event) => {
      if (!event.ctrlKey && !event.metaKey && !event.altKey && this.press(event.key)) event.preventDefault();
    });
  }

  /** The canvas covers only what is in view, as no browser makes one a thousand lanes tall. */
  resize() {
    const { layout } = this;
    layout.height = Math.min(layout.fullHeight, Math.floor(innerHeight * 0.7) - 2);
    this.canvas.style.height = `${layout.height}px`;
    this.find(".spacer").style.height = `${layout.fullHeight - layout.height}px`;
    layout.width = this.viewport.clientWidth;
    layout.gutter = Math.min(this.painter.nameWidth() + 28, layout.width / 3);
    this.paint();
  }

  paint(band) {
    const { layout } = this;
    layout.scroll = this.viewport.scrollTop;
    this.painter.paint(this.focus, band);
    const digits = Math.min(6, layout.ticks().digits + 1);
    this.find(".range").textContent = `${timeText(layout.from, digits)} to ${timeText(layout.to, digits)}`;
  }

  click(target) {
    const key = target.closest("[data-key]")?.dataset.key;
    const focus = target.closest("[data-focus]")?.dataset.focus;
    if (key) this.press(key);
    else if (focus && (target.closest("button") || getSelection().isCollapsed)) this.goTo(this.layout.data.focuses[focus]);
  }

  goTo(focus) {
    const { layout } = this;
    const margin = Math.max((focus.end - focus.start) * 0.15, LEAST_MARGIN);
    this.focus = focus;
    layout.show(focus.start - margin, focus.end + margin);
    const [number = focus.lanes[0], row, index] = focus.spans[0] ?? [];
    const lane = layout.data.lanes[number];
    this.find(".selection").textContent = focus.spans.length ? layout.spanText(lane, lane.rows[row], index) : "";
    if (lane) this.viewport.scrollTop = lane.top - layout.height / 3;
    this.viewport.scrollIntoView({ block: "nearest" });
    this.canvas.focus({ preventScroll: true });
    this.paint();
  }

  /** Returns whether the key means anything. */
  press(key) {
    const { layout } = this;
    if (key === "+" || key === "=") layout.zoom(2);
    else if (key === "-") layout.zoom(0.5);
    else if (key === "0") layout.show(...layout.whole);
    else if (key === "ArrowLeft") layout.pan(-layout.width / 5);
    else if (key === "ArrowRight") layout.pan(layout.width / 5);
    else return false;
    this.paint();
    return true;
  }

  zoomAt(event, factor) {
    this.layout.zoom(factor, this.layout.time(event.offsetX));
    this.paint();
  }

  /** A plain wheel is left to scroll the page. A pinch arrives as Ctrl+wheel. */
  wheel(event) {
    if (event.ctrlKey || event.metaKey) {
      this.zoomAt(event, Math.exp(-Math.max(-50, Math.min(50, event.deltaY)) / 100));
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.layout.pan(event.deltaX);
      this.paint();
    } else return;
    event.preventDefault();
  }

  grab(event) {
    if (event.button !== 0) return;
    this.drag = { first: event.offsetX, last: event.offsetX, onAxis: event.offsetY < AXIS_HEIGHT, moved: false };
    this.canvas.setPointerCapture(event.pointerId);
    this.find(".tooltip").hidden = true;
  }

  pull({ offsetX }) {
    const { drag } = this;
    if (!drag.onAxis) this.layout.pan(drag.last - offsetX);
    drag.last = offsetX;
    drag.moved ||= Math.abs(offsetX - drag.first) > REACH;
    this.paint(drag.onAxis && [drag.first, offsetX]);
  }

  release({ offsetX, offsetY }) {
    const { drag, layout } = this;
    if (!drag) return;
    this.drag = null;
    if (!drag.moved) this.find(".selection").textContent = layout.textAt(offsetX, offsetY);
    else if (drag.onAxis) layout.show(layout.time(Math.min(drag.first, offsetX)), layout.time(Math.max(drag.first, offsetX)));
    this.paint();
  }

  hover({ offsetX, offsetY, clientX, clientY }) {
    const tooltip = this.find(".tooltip");
    tooltip.textContent = this.layout.textAt(offsetX, offsetY);
    tooltip.hidden = !tooltip.textContent;
    tooltip.style.left = "0"; // so that its width is not squeezed by the window's edge when measured
    const below = clientY + 16 + tooltip.offsetHeight < innerHeight;
    tooltip.style.top = `${below ? clientY + 16 : clientY - 8 - tooltip.offsetHeight}px`;
    tooltip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
  }
}

document.querySelectorAll(".launch").forEach((section) => new Timeline(section));
