// A comparison: its verdict, its errors by depth and token, and the cell that was clicked.
import { h } from "./dom.js";
import {
  choice,
  clamp,
  header,
  labelled,
  range,
  spacer,
  stretches,
  unitName,
  view,
  whole,
} from "./common.js";
import { MARKS, gradient, matrix, number, ticks, tokenText, typed } from "./cells.js";
import { FINE, NOT_FINITE, NOT_JUDGED, NOT_RECORDED, WRONG, cellPanel } from "./beside.js";

const [LEFT, TOP] = [46, 4];

function draw(page) {
  const { title, headline, remarks, colour } = page.state.verdict;
  const map = page.get("_map");
  const verdict = h(
    "div.ll-finding",
    { style: `border-color: ${colour}` },
    h("b", {}, headline),
    h("p.ll-faint", {}, title),
    remarks.length > 0 &&
      h(
        "ul",
        {},
        remarks.map((remark) => h("li", {}, remark)),
      ),
  );
  if (!map.units || page.width <= 0) return [verdict];
  const rows = range(map.n_rows).map((row) => [String(row), `row ${row}`]);
  const pick = (row) => page.send("row", { row: Number(row) }, { row });
  return [
    verdict,
    header(
      "Errors",
      h("span.ll-faint.ll-about", {}, `${map.metric}, at each block's worst site`),
      map.n_rows > 1 && choice("Row", page.assumed.row ?? String(map.row), rows, pick),
    ),
    plot(page, map),
    legend(map),
    page.state.cell && cellPanel(page, map),
  ];
}

function plot(page, map) {
  const { units, columns, stride, spots, texts } = map;
  const [values, tokens] = [typed(Float32Array, map.values), typed(Uint32Array, map.tokens)];
  const [marks, shades] = [typed(Uint8Array, map.marks), typed(Uint8Array, map.shades)];
  const rows = units.length;
  const width = Math.min(page.width - LEFT, columns * 120);
  const height = rows * clamp(Math.floor(330 / rows), rows > 200 ? 1 : 3, 20);
  const [wide, tall] = [width / columns, height / rows];
  const x = (column) => LEFT + column * wide;
  const y = (row) => TOP + row * tall;
  const cellOf = ({ depth, token }) => ({ row: depth, column: Math.floor(token / stride) });
  const spotAt = (row, column) => spots.find((s) => s.depth === row && cellOf(s).column === column);
  const tokenAt = (row, column) => spotAt(row, column)?.token ?? tokens[row * columns + column];

  const describe = (row, column) => {
    const [at, token] = [row * columns + column, tokenAt(row, column)];
    const times = values[at] > 1e6 ? "over a million" : number(values[at]);
    const amount = map.judged ? `${times} × the limit` : `off by ${number(100 * values[at])}%`;
    return [
      { [FINE]: amount, [WRONG]: `wrong: ${amount}` }[marks[at]] ?? map.labels[marks[at]],
      `${unitName(units[row])}, token ${whole(token)} ${texts[token] ? JSON.stringify(texts[token]) : ""}`,
      stride > 1 && `the worst of ${stride} tokens`,
      spotAt(row, column)?.words,
    ];
  };
  const cell = (row, column) => {
    const at = row * columns + column;
    if (marks[at] === NOT_FINITE) return 1; // the kind that is drawn as a cross
    return marks[at] <= WRONG ? map.palette[shades[at]] : null;
  };
  const choose = ({ row, column }) =>
    page.send("open", { depth: row, token: tokenAt(row, column) });

  const r = Math.min(0.28 * Math.min(wide, tall), 4);
  const diamonds = range(r < 1.5 ? 0 : marks.length)
    .filter((at) => marks[at] === WRONG)
    .map((at) => [x((at % columns) + 0.5), y(Math.floor(at / columns) + 0.5)])
    .map(([cx, cy]) => `M${cx.toFixed(1)} ${cy - r}l${r} ${r}l${-r} ${r}l${-r} ${-r}z`);
  const gaps = stretches(range(rows).map((row) => marks[row * columns] === NOT_RECORDED));
  const opened = page.state.cell && cellOf(page.state.cell);
  const end = x(map.prompt_length / stride);
  const [labels, bottom] = tokenLabels(map, (token) => x((token + 0.5) / stride), y(rows), wide);
  const overlay = h(
    "svg.ll-overlay",
    { "aria-hidden": true },
    labelled(rows, height / 13).map((row) =>
      h("text", { x: LEFT - 6, y: y(row + 0.5) + 3.5, "text-anchor": "end" }, units[row]),
    ),
    labels,
    h("path.ll-diamonds", { d: diamonds.join("") }),
    map.n_tokens > map.prompt_length &&
      ["line.ll-halo", "line.ll-prompt-end"].map((line) =>
        h(line, { x1: end, x2: end, y1: 0, y2: y(rows) }),
      ),
    opened &&
      h("rect.ll-opened", {
        x: x(opened.column) - 1,
        y: y(opened.row) - 1,
        width: wide + 1,
        height: tall + 1,
      }),
  );
  const centre = (spot) => [x(cellOf(spot).column + 0.5), y(spot.depth + 0.5)];
  const label = "Errors by block and token. Enter shows a cell's values.";
  const start = opened || spots.map(cellOf)[0];
  return [
    spots.length > 0 &&
      h(
        "div.ll-callouts",
        {},
        h("span", { style: `flex: 0 1 ${Math.max(centre(spots[0])[0] - 14, 0)}px` }),
        spots.map((spot) => h("span.ll-callout", {}, spot.words)),
      ),
    h(
      "div.ll-plot.ll-depth",
      { style: `padding: ${TOP}px 0 ${bottom}px ${LEFT}px` },
      gaps
        .filter(({ value }) => value)
        .map(({ first, last }) => `top: ${y(first)}px; height: ${y(last + 1) - y(first) - 1}px`)
        .map((place) =>
          h("div.ll-gap.ll-hatched", { style: `${place}; left: ${LEFT}px; width: ${width}px` }),
        ),
      matrix(page, "cursor", [marks, shades], {
        rows,
        columns,
        width,
        height,
        cell,
        describe,
        choose,
        start,
        label,
      }),
      overlay,
      spots
        .map(centre)
        .map(([left, top]) => h("div.ll-ring", { style: `left: ${left}px; top: ${top}px` })),
    ),
  ];
}

// The labels under the map, and the pixels that they take. `x` gives the middle of a token.
function tokenLabels({ texts, n_tokens: n }, x, y, wide) {
  const upright = (token, below, words, props) =>
    h("text", { x: x(token), y: y + below, "text-anchor": "middle", ...props }, words);
  const positions = ticks(n, (x(n) - x(0)) / 40).map((token) => upright(token, 13, whole(token)));
  if (wide < 12 || !texts.some(Boolean)) return [positions, 18];
  const words = texts.map((text) => [...tokenText(text)]);
  const longest = Math.max(...words.map((letters) => letters.length));
  if (7 * longest <= wide)
    return [
      [positions, words.map((w, token) => upright(token, 26, w.join(""), { class: "ll-token" }))],
      32,
    ];
  const slanted = (letters, token) =>
    h(
      "text.ll-token",
      { transform: `translate(${x(token) + 3} ${y + 23}) rotate(-40)`, "text-anchor": "end" },
      letters.length > 11 ? `${letters.slice(0, 10).join("")}…` : letters.join(""),
    );
  return [[positions, words.map(slanted)], 28 + 4.2 * Math.min(longest, 11)];
}

function legend(map) {
  const present = new Set(typed(Uint8Array, map.marks));
  const [low, middle, high] = map.ticks.map(([, words]) => words);
  const key = (mark, sample) => present.has(mark) && h("span", {}, sample, map.labels[mark]);
  const sign = (fill, text) => h("span.ll-mark", { style: `background: ${fill}` }, text);
  const limit = map.judged && h("span.ll-stop", { style: "left: 50%" });
  return h(
    "div.ll-row.ll-legend.ll-small",
    {},
    h(
      "span.ll-row",
      {},
      low,
      h("span.ll-ramp", { style: gradient(map.palette), title: middle }, limit),
      high,
    ),
    map.judged && h("span", {}, h("b.ll-alarm", {}, "| "), middle),
    key(WRONG, sign(map.palette.at(-24), "◆")),
    key(NOT_FINITE, sign(MARKS[1].fill, MARKS[1].sign)),
    key(NOT_JUDGED, h("span.ll-swatch.ll-blank")),
    key(NOT_RECORDED, h("span.ll-swatch.ll-blank.ll-hatched")),
    map.n_tokens > map.prompt_length && h("span", {}, "┆ end of prompt"),
    spacer(),
    h(
      "span.ll-faint",
      {},
      map.stride > 1 ? `Each cell is the worst of ${map.stride} tokens. ` : "",
      "Click a cell for its values.",
    ),
  );
}

export default view("map ll-comparison", draw, ["_map"]);
