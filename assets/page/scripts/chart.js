// Gradio patches a gr.HTML in place when its value changes. A chart keeps the reader's zoom in a shadow root, which that
// patching doesn't reach. Texts only ever enter as text nodes.

const make = (parent, tag, attributes = {}, text = "") => {
  const space = parent.namespaceURI?.endsWith("svg") ? parent.namespaceURI : "http://www.w3.org/1999/xhtml";
  const element = document.createElementNS(space, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
};

function short(value) {
  const rounded = Number(value.toPrecision(4));
  if (rounded && Math.abs(rounded) < 1e-3) return Number(value.toPrecision(2)).toExponential();
  return rounded.toLocaleString("en", { maximumSignificantDigits: 4 });
}

/** About `count` round numbers between low and high. */
function ticks(low, high, count, least = 0) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

/** A centred moving average, which unlike an exponential one doesn't lag. Few points stay as they are. */
function smooth(points) {
  const reach = points.length < 25 ? 0 : Math.ceil(points.length / 30);
  return points.map(([x], index) => {
    const radius = Math.min(reach, index), near = points.slice(index - radius, index + radius + 1);
    return [x, near.reduce((sum, [, y]) => sum + y, 0) / near.length];
  });
}

customElements.define("workbench-chart", class extends HTMLElement {
  static observedAttributes = ["data-chart"];
  zoom = null;

  constructor() {
    super();
    this.attachShadow({ mode: "open" }).innerHTML = `
      <style>
        div { display: flex; flex-wrap: wrap; gap: 0 12px; align-items: baseline; min-height: 22px; padding: 8px 12px 0; }
        b { margin-right: auto; font-weight: 600; }
        span, button { font: inherit; font-size: 12px; font-variant-numeric: tabular-nums; overflow-wrap: anywhere; }
        span[style]::before { content: "● "; color: var(--colour); }
        button { padding: 0; border: 0; background: none; color: var(--accent); cursor: pointer; text-decoration: underline; }
        svg { display: block; width: 100%; height: var(--plot-height, 190px); outline-color: var(--accent); cursor: crosshair; touch-action: pan-y; user-select: none; }
        text { fill: var(--body-text-color-subdued); font-size: 11px; }
        line { stroke: var(--border-color-primary); }
        polyline { fill: none; stroke-linejoin: round; }
      </style><div><b></b><button hidden></button></div><svg role="img" tabindex="0"></svg>`;
    [, this.legend, this.svg] = this.shadowRoot.children;
    this.legend.lastChild.onclick = () => { this.zoom = null; this.draw(); };
    this.svg.onpointerdown = (event) => {
      this.svg.setPointerCapture(event.pointerId);
      this.dragStart = this.pointer = this.xAt(event);
    };
    this.svg.onpointermove = (event) => { this.pointer = this.xAt(event); this.draw(); };
    this.svg.onkeydown = (event) => this.press(event);
    this.svg.onpointerleave = this.svg.onpointercancel = this.svg.onblur = () => { this.pointer = this.dragStart = undefined; this.draw(); };
    this.svg.onpointerup = () => {
      const range = [this.dragStart, this.pointer].sort((a, b) => a - b);
      if (range[1] - range[0] > (this.range[1] - this.range[0]) / 50) this.zoom = range;
      this.dragStart = undefined;
      this.draw();
    };
    new ResizeObserver(() => this.draw()).observe(this.svg);
  }

  attributeChangedCallback(_name, _old, value) {
    const chart = JSON.parse(value);
    if (chart.key !== this.chart?.key || chart.title !== this.chart?.title) this.zoom = null;
    this.chart = chart;
    this.draw();
  }

  /** The arrows move the pointer, + zooms in around it, and - or Escape shows all. */
  press(event) {
    const [from, to] = this.range, at = this.pointer ?? to, by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (by) this.pointer = Math.min(to, Math.max(from, at + by * Math.max(1, (to - from) / 50)));
    else if (event.key === "+" && to - from > 2) this.zoom = [(from + at) / 2, (at + to) / 2];
    else if (event.key === "-" || event.key === "Escape") this.zoom = null;
    else return;
    event.preventDefault();
    this.draw();
  }

  xAt(event) {
    const { left, width } = this.svg.getBoundingClientRect(), [low, high] = this.range;
    return low + Math.min(1, Math.max(0, (event.clientX - left - 52) / (width - 68))) * (high - low);
  }

  draw() {
    const { title, x: xName, curves } = this.chart, { width, height } = this.svg.getBoundingClientRect();
    const xs = curves.flatMap(([, points]) => points.map(([x]) => x));
    const [from, to] = this.range = this.zoom ?? [Math.min(...xs), Math.max(...xs, Math.min(...xs) + 1)];
    this.drawLegend();
    this.svg.replaceChildren();
    this.svg.setAttribute("aria-label", `${translated(title)}. ${translated("Drag or press + to zoom. The arrow keys read values.")}`);
    const ys = curves.flatMap(([, points]) => points.filter(([x]) => x >= from && x <= to).map(([, y]) => y));
    if (!ys.length) make(this.svg, "text", { x: "50%", y: "45%", "text-anchor": "middle" }, translated("Nothing measured yet"));
    if (!ys.length || !width) return;

    const least = Math.min(...ys), most = Math.max(...ys);
    const margin = Math.max((most - least) * 0.08, Math.abs(most) * 0.005) || 1, low = least - margin, high = most + margin;
    const across = (x) => 52 + ((x - from) / (to - from)) * (width - 68);
    const up = (y) => height - 26 - ((y - low) / (high - low)) * (height - 36);
    for (const y of ticks(low, high, height / 36)) {
      make(this.svg, "line", { x1: 52, x2: width - 16, y1: up(y), y2: up(y) });
      make(this.svg, "text", { x: 46, y: up(y) + 4, "text-anchor": "end" }, short(y));
    }
    make(this.svg, "text", { x: 10, y: height - 9 }, translated(xName));
    for (const x of ticks(from, to, width / 70, xs.every(Number.isInteger) ? 1 : 0))
      make(this.svg, "text", { x: across(x), y: height - 9, "text-anchor": x >= 1e4 && across(x) > width - 30 ? "end" : "middle" }, x.toLocaleString("en"));

    const plot = make(this.svg, "svg", { x: 48, width: width - 60, height: height - 22, viewBox: `48 0 ${width - 60} ${height - 22}` });
    plot.style.all = "revert";
    curves.forEach(([, points], index) => {
      const colour = `var(--curve-${index % 6})`, path = (line) => line.map(([x, y]) => `${across(x)},${up(y)}`).join(" ");
      make(plot, "polyline", { points: path(points), stroke: colour, opacity: 0.3 });
      make(plot, "polyline", { points: path(smooth(points)), stroke: colour, "stroke-width": 2 });
      if (points.length < 25) for (const [x, y] of points) make(plot, "circle", { cx: across(x), cy: up(y), r: 2.5, fill: colour });
    });
    if (this.pointer === undefined) return;
    const ends = [across(this.dragStart ?? this.pointer), across(this.pointer)];
    make(plot, "rect", { x: Math.min(...ends), width: Math.abs(ends[0] - ends[1]) + 1, height, fill: "var(--accent)", opacity: 0.25 });
  }

  /** Each curve's raw value under the pointer, or its last one. */
  drawLegend() {
    // The button stays, as one that is replaced between press and release gets no click.
    const [title, showAll, ...values] = this.legend.children;
    values.forEach((value) => value.remove());
    title.textContent = translated(this.chart.title);
    if (showAll.textContent !== translated("Show all")) showAll.textContent = translated("Show all");
    showAll.hidden = !this.zoom;
    if (this.pointer !== undefined) make(this.legend, "span", {}, `${translated(this.chart.x)} ${Math.round(this.pointer).toLocaleString("en")}`);
    this.chart.curves.forEach(([name, points], index) => {
      const away = ([x]) => Math.abs(x - (this.pointer ?? points.at(-1)[0]));
      const [, y] = points.reduce((best, point) => (away(point) < away(best) ? point : best));
      make(this.legend, "span", { style: `--colour: var(--curve-${index % 6})` }, `${translated(name)} ${short(y)}`);
    });
  }
});
