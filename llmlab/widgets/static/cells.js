// Draws a matrix on a canvas, and lets the pointer and the arrow keys read it.
import { h } from "./dom.js";
import { clamp } from "./common.js";

export const VIRIDIS = [
  "#440154",
  "#472d7b",
  "#3b528b",
  "#2c728e",
  "#21918c",
  "#28ae80",
  "#5ec962",
  "#addc30",
  "#fde725",
];
// By kind, as in `worst.KINDS` and the exported plots.
export const MARKS = [
  null,
  { label: "NaN", sign: "✕", fill: "#dddddd" },
  { label: "+inf", sign: "▲", fill: "#f7b48a" },
  { label: "−inf", sign: "▼", fill: "#ebc4dd" },
];

export const kindOf = (x) => (Number.isNaN(x) ? 1 : x === Infinity ? 2 : x === -Infinity ? 3 : 0);
export const markKey = ({ label, sign, fill }) =>
  h("span", {}, h("span.ll-mark", { style: `background: ${fill}` }, sign), label);
export const gradient = (colours) => `background: linear-gradient(to right, ${colours})`;

const arrays = new WeakMap();
export function typed(Type, data) {
  if (!arrays.has(data)) {
    const start = data.byteOffset ?? 0; // which may not be aligned
    arrays.set(data, new Type((data.buffer ?? data).slice(start, start + data.byteLength)));
  }
  return arrays.get(data);
}

// A function from [0, 1] to a colour between the given ones.
export function palette(colours) {
  const rgb = colours.map((hex) => [1, 3, 5].map((i) => parseInt(hex.slice(i, i + 2), 16)));
  const table = Array.from({ length: 256 }, (_, i) => {
    const at = (i / 255) * (rgb.length - 1);
    const low = Math.min(Math.floor(at), rgb.length - 2);
    return `rgb(${rgb[low].map((c, k) => Math.round(c + (rgb[low + 1][k] - c) * (at - low)))})`;
  });
  return (share) => table[Math.round(255 * clamp(share, 0, 1))];
}

export const viridis = palette(VIRIDIS);

export function number(x) {
  if (kindOf(x)) return MARKS[kindOf(x)].label;
  const magnitude = Math.abs(x);
  if (magnitude >= 1e3 && magnitude < 1e6) return Math.round(x).toLocaleString("en-US");
  if (x === 0 || (magnitude >= 1e-3 && magnitude < 1e3)) return String(Number(x.toPrecision(3)));
  return x.toExponential(1).replace(".0e", "e").replace("e+", "e");
}

// White space and control characters would otherwise be invisible.
export function tokenText(text) {
  const spelt = JSON.stringify(text).slice(1, -1).replaceAll('\\"', '"');
  return spelt.trim() || "␣".repeat(Math.min(spelt.length, 4));
}

// `cell(row, column)` gives a colour, a kind, or null. A canvas is painted again when `key` changes.
// `beneath(row, column)`, if given, is the colour of a cell with a kind, around its mark.
export function paint(canvas, key, options) {
  const { rows, columns, width, height, cell, beneath, across = columns } = options;
  const ratio = window.devicePixelRatio;
  const all = [...key, width, height, across, ratio];
  if (width <= 0 || canvas.llKey?.every((part, i) => part === all[i])) return;
  canvas.llKey = all;
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const pen = canvas.getContext("2d");
  const [w, tall] = [canvas.width / across, canvas.height / rows];
  const gap = Math.min(w, tall) >= 9 * ratio ? 1 : 0;
  const marked = [];
  for (let row = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const value = cell(row, column);
      if (!value) continue;
      if (MARKS[value]) marked.push([(column + 0.5) * w, (row + 0.5) * tall, value]);
      const [x, y] = [Math.round(column * w), Math.round(row * tall)];
      pen.fillStyle = MARKS[value] ? (beneath && beneath(row, column)) || MARKS[value].fill : value;
      pen.fillRect(
        x,
        y,
        Math.round((column + 1) * w) - x - gap,
        Math.round((row + 1) * tall) - y - gap,
      );
    }
  }
  // A few marks must stand out however small their cells are.
  const fitting = Math.min(0.24 * Math.min(w, tall), 4 * ratio);
  const radius = marked.length < 200 ? Math.max(fitting, 2.5 * ratio) : fitting;
  if (radius < 1.5 * ratio) return;
  pen.lineWidth = 1.3 * ratio;
  pen.strokeStyle = "#222";
  for (const [x, y, kind] of marked) {
    pen.fillStyle = MARKS[kind].fill;
    if (radius > fitting || beneath)
      pen.fillRect(x - 1.6 * radius, y - 1.6 * radius, 3.2 * radius, 3.2 * radius);
    const up = kind === 2 ? -radius : radius;
    pen.fillStyle = "#222";
    pen.beginPath();
    pen.moveTo(x - radius, y - up);
    if (kind === 1) {
      pen.lineTo(x + radius, y + up);
      pen.moveTo(x + radius, y - up);
      pen.lineTo(x - radius, y + up);
      pen.stroke();
    } else {
      pen.lineTo(x + radius, y - up);
      pen.lineTo(x, y + up);
      pen.fill();
    }
  }
}

// The canvas, with a cursor and a tip from `describe(row, column)`. `page.ui[name]` is the cursor.
export function matrix(page, name, key, options) {
  const {
    rows,
    columns,
    width,
    height,
    describe,
    choose,
    label,
    start,
    across = columns,
  } = options;
  const [w, tall] = [width / across, height / rows];
  const now = page.ui[name];
  const cursor = now && now.row < rows && now.column < columns ? now : null;
  const moveTo = (next) => {
    if (next?.row !== now?.row || next?.column !== now?.column) page.set({ [name]: next });
  };
  const under = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const row = clamp(Math.floor((event.clientY - box.top) / tall), 0, rows - 1);
    const column = Math.max(Math.floor((event.clientX - box.left) / w), 0);
    return column < columns ? { row, column } : null;
  };
  const onkeydown = (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[
      event.key
    ];
    const from = cursor ?? start ?? { row: 0, column: 0 };
    const far = !cursor ? 0 : event.shiftKey ? 10 : 1;
    if (step) {
      const row = clamp(from.row + far * step[0], 0, rows - 1);
      moveTo({ row, column: clamp(from.column + far * step[1], 0, columns - 1) });
    } else if (event.key === "Enter" || event.key === " ") choose?.(from);
    else if (event.key === "Escape") moveTo(null);
    else return;
    event.preventDefault();
  };
  const tip = () => {
    const [x, y] = [cursor.column * w, cursor.row * tall];
    const side = x > width / 2 ? `right: ${width - x + 6}px` : `left: ${x + w + 6}px`;
    const level = y > height / 2 ? `bottom: ${height - y + 2}px` : `top: ${y + tall + 2}px`;
    const [title, ...lines] = describe(cursor.row, cursor.column).filter(Boolean);
    return [
      h("div.ll-cursor", { style: `left: ${x}px; top: ${y}px; width: ${w}px; height: ${tall}px` }),
      h(
        "div.ll-tip",
        { role: "status", style: `${side}; ${level}` },
        h("b", {}, title),
        lines.map((l) => h("p", {}, l)),
      ),
    ];
  };
  return h(
    "div.ll-matrix",
    {
      style: `width: ${width}px; height: ${height}px; cursor: ${choose ? "pointer" : "crosshair"}`,
      tabindex: 0,
      role: "application",
      "aria-label": `${label} Arrows move, and Shift takes longer steps.`,
      onpointermove: (event) => moveTo(under(event)),
      onpointerleave: () => moveTo(null),
      onblur: () => moveTo(null),
      onclick: (event) => under(event) && choose?.(under(event)),
      onkeydown,
    },
    h("canvas", { after: (canvas) => paint(canvas, key, options) }),
    cursor && tip(),
  );
}

// Round positions from 0 to `n`, no more than `most` of them.
export function ticks(n, most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(n / most, 1)));
  const step = [1, 2, 5, 10].map((m) => m * power).find((s) => n / s <= Math.max(most, 1)) ?? n;
  return Array.from({ length: Math.ceil(n / step) }, (_, i) => i * step);
}
