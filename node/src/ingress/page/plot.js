// A small live plot of one figure, from the moment that the page was opened.

const SHORTEST_MS = 60_000;
const LONGEST_MS = 15 * 60_000;
const TOP = 14;
const BOTTOM = 76;

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...(Node | string)} children
 * @returns {SVGElement}
 */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, `${value}`);
  made.append(...children);
  return made;
}

/**
 * The first of 2, 3, 4, 6, 8, 12, ... that is above the value, which is round in bytes too.
 * @param {number} value
 * @returns {number}
 */
function ceiling(value) {
  const power = 2 ** Math.floor(Math.log2(Math.max(value, 1)) + 1);
  return power >= 4 && power * 0.75 > value ? power * 0.75 : power;
}

export class Plot {
  /** @type {{ at: number, value: number }[]} */
  #samples = [];
  #box;
  #format;

  /**
   * @param {HTMLElement} box
   * @param {(value: number) => string} format
   */
  constructor(box, format) {
    this.#box = box;
    this.#format = format;
    new ResizeObserver(() => this.#draw()).observe(box);
  }

  /** @param {number} value */
  add(value) {
    const at = performance.now();
    this.#samples = [...this.#samples.filter((old) => at - old.at <= LONGEST_MS), { at, value }];
    this.#draw();
  }

  #draw() {
    const [first, last] = [this.#samples.at(0), this.#samples.at(-1)];
    if (!first || !last) return;
    const width = this.#box.clientWidth;
    const span = Math.max(last.at - first.at, SHORTEST_MS);
    const top = ceiling(Math.max(...this.#samples.map((sample) => sample.value)));
    const x = (/** @type {number} */ at) => width * (1 - (last.at - at) / span);
    const y = (/** @type {number} */ value) => BOTTOM - ((BOTTOM - TOP) * value) / top;
    const points = this.#samples.map(({ at, value }) => `${x(at)},${y(value)}`).join(" ");
    const floor = `${width},${BOTTOM} ${x(first.at)},${BOTTOM}`;
    const plot = shape(
      "svg",
      { role: "img", "aria-label": `now ${this.#format(last.value)}` },
      ...[TOP, BOTTOM].map((at) => shape("line", { class: "rule", x2: width, y1: at, y2: at })),
      shape("polygon", { class: "area", points: `${points} ${floor}` }),
      shape("polyline", { class: "trace", points }),
      shape("circle", { cx: width, cy: y(last.value), r: 3, fill: "currentcolor" }),
      shape("text", { y: TOP - 4 }, this.#format(top)),
      shape("text", { y: BOTTOM + 15 }, `${Math.round(span / 60_000)} min ago`),
      shape("text", { x: width, y: BOTTOM + 15, "text-anchor": "end" }, "now"),
    );
    this.#box.replaceChildren(plot);
  }
}
