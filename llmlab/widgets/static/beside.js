// One cell of a comparison: its sites, and the run's values at one of them beside the right ones.
import { h } from "./dom.js";
import {
  button,
  choice,
  clamp,
  header,
  notice,
  range,
  spacer,
  swatch,
  unitName,
  whole,
} from "./common.js";
import { number, ticks, typed } from "./cells.js";
import { siteFrame } from "./site_list.js";

export const [FINE, WRONG, NOT_FINITE, NOT_JUDGED, NOT_RECORDED] = range(5); // as `error_map.Mark`
const [RUN_COLOUR, RIGHT_COLOUR, SITES_WIDTH] = ["#d55e00", "#2a93d5", 350];

export function cellPanel(page, map) {
  const { cell, values } = page.state;
  const { depth, token, site, head } = cell;
  const open = (changes) => page.send("open", { depth, token, site, head, ...changes });
  const step = (label, sign, to) =>
    button(sign, () => open({ token: to }), {
      "aria-label": label,
      off: to < 0 || to >= map.n_tokens,
    });
  const text = cell.text && ` ${JSON.stringify(cell.text)}`;
  const apart = page.width > 760;
  const width = apart ? page.width - SITES_WIDTH - 24 : page.width;
  const details = !values
    ? h("p.ll-faint", { role: "status" }, "Computing the values…")
    : values.error
      ? notice(values.error)
      : values.chosen
        ? chosenPanel(cell, values, map.judged)
        : valuesPanel(cell, values, map.judged, width, open);
  return h(
    "div.ll-block",
    {},
    header(
      `${unitName(map.units[depth])}, token ${whole(token)}${text}`,
      h(
        "span.ll-group",
        {},
        step("Previous token", "‹", token - 1),
        step("Next token", "›", token + 1),
      ),
      spacer(),
      button("×", () => page.send("close"), { class: "ll-quiet", "aria-label": "Close" }),
    ),
    cell.readings.length
      ? h(
          "div.ll-inside",
          { style: `grid-template-columns: ${apart ? `${SITES_WIDTH}px` : ""} minmax(0, 1fr)` },
          siteList(cell, map, (name) => open({ site: name, head: null })),
          h("div.ll-details", {}, details),
        )
      : h(
          "p.ll-faint",
          {},
          "Nothing was recorded here, so this part of the run has no verdict of its own.",
        ),
  );
}

const localName = (site) => site.replace(/^blocks\.\d+\./, "");

function siteList({ readings, site }, { judged, labels }, choose) {
  const percent = (x) => (Number.isFinite(Number(x)) ? `${number(100 * x)}%` : "");
  const columns = (name, error, limit, last) => [
    h("span.ll-site-name", {}, name),
    h("span.ll-number", {}, error),
    h("span.ll-number", {}, limit),
    last,
  ];
  const line = ({ site: name, op, own, limit, total, value, mark, words }) => {
    const gauge = h(
      "span.ll-gauge",
      {},
      h("span", { style: `width: ${100 * clamp(value, 0, 1)}%` }),
    );
    return h(
      "button.ll-site",
      {
        type: "button",
        title: op ? `${name}: ${op}` : name,
        class: (mark === WRONG || mark === NOT_FINITE) && "ll-onset-site",
        "aria-pressed": name === site,
        onclick: () => choose(name),
      },
      columns(
        localName(name),
        percent(judged ? own : total),
        limit < 1e-20 ? "exact" : percent(limit),
        words
          ? h("span.ll-faint", {}, words)
          : mark === FINE
            ? gauge
            : h("span", { class: mark === NOT_JUDGED ? "ll-faint" : "ll-alarm" }, labels[mark]),
      ),
    );
  };
  const titles = judged ? ["own error", "limit"] : ["total error", ""];
  const names = readings.map((each) => localName(each.site));
  const heading = h("div.ll-site.ll-titles", {}, columns("site", ...titles));
  return siteFrame(names, site, [heading, readings.map(line)]);
}

// The token's experts beside the right ones. Those that only one side has stand out.
function chosenPanel({ site }, { chosen }, judged) {
  const line = (name, side) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      chosen[side].map((expert) =>
        h("td", { class: !chosen[1 - side].includes(expert) && "ll-alarm" }, expert),
      ),
    );
  const right = judged ? "right, for this run's inputs" : "reference";
  return [
    h("p.ll-small", {}, h("b.ll-site-name", {}, site), " the numbers of this token's experts"),
    h("table.ll-largest.ll-chosen", {}, ["this run", right].map(line)),
  ];
}

function valuesPanel({ site, head }, values, judged, width, open) {
  const { heads, column, largest, row, numbers } = values;
  const numberOf = (n) => numbers?.[n] ?? n;
  const right = judged ? "right" : "reference";
  const options = [["", `all ${row}s`], ...range(heads).map((n) => [String(n), `${row} ${numberOf(n)}`])];
  const pick = (n) => open({ head: n === "" ? null : Number(n) });
  const line = (tag, cells) =>
    h(
      "tr",
      {},
      cells.slice(heads > 1 ? 0 : 1).map((c) => h(tag, {}, c)),
    );
  const pooled = values.at.byteLength / 4 < values.size;
  return [
    h(
      "div.ll-row.ll-legend.ll-small",
      {},
      h("b.ll-site-name", {}, site),
      h("span", {}, swatch(RUN_COLOUR), "this run"),
      h("span", {}, swatch(RIGHT_COLOUR), judged ? "right, for this run's inputs" : right),
      spacer(),
      heads > 1 && choice(row[0].toUpperCase() + row.slice(1), String(head ?? ""), options, pick),
    ),
    chart(values, head === null && heads > 1, width),
    h(
      "p.ll-faint.ll-small",
      {},
      pooled && `Of ${whole(values.size)} values, the chart has each stretch's most wrong. `,
      "The largest differences:",
    ),
    h(
      "table.ll-largest",
      {},
      line("th", [row, column, "this run", right, "difference"]),
      largest.map(([n, ...cells]) => line("td", [numberOf(n), ...cells])),
    ),
  ];
}

// The two sets of values, and under them their difference on a scale of its own.
function chart(values, byHead, width) {
  const [at, got, right] = [
    typed(Uint32Array, values.at),
    typed(Float64Array, values.got),
    typed(Float64Array, values.right),
  ];
  const left = 62;
  const x = (index) => left + ((index + 0.5) / values.size) * (width - left - 2);
  const panel = (series, top, height, name, draw) => {
    const finite = series.flatMap((each) => [...each]).filter(Number.isFinite);
    const [low, high] = [Math.min(0, ...finite), Math.max(0, ...finite)];
    const y = (value) => top + height * (high > low ? (high - value) / (high - low) : 0.5);
    const label = (level, words) =>
      h("text", { x: left - 6, y: level + 4, "text-anchor": "end" }, words);
    return [
      h("line.ll-rule", { x1: left, x2: width, y1: y(0), y2: y(0) }),
      [...new Set([low, high])].map((value) => label(y(value), number(value))),
      high > low && label(top + height / 2, name),
      draw(y),
    ];
  };
  // `piece(x, value)` is the part of a path for one finite value.
  const path = (series, piece, props) =>
    h("path", {
      ...props,
      d: [...series].map((v, i) => (Number.isFinite(v) ? piece(x(at[i]), v) : "")).join(""),
    });
  const size = clamp((0.6 * width) / at.length, 3, 5);
  const dots = (series, y, stroke, wide) =>
    path(series, (px, v) => `M${px} ${y(v)}h0`, {
      stroke,
      "stroke-width": wide,
      "stroke-linecap": "round",
    });
  const gaps = got.map((value, i) => value - right[i]);
  const [count, span] = byHead ? [values.heads, values.width] : [values.size, 1];
  return h(
    "svg.ll-beside",
    {
      width,
      height: 226,
      role: "img",
      "aria-label": "The values of this run, the right ones, and their difference",
    },
    range(byHead ? count + 1 : 0)
      .map((n) => x(n * span - 0.5))
      .map((px) => h("line.ll-rule", { x1: px, x2: px, y1: 12, y2: 208 })),
    panel([got, right], 18, 110, "value", (y) => [
      dots(right, y, RIGHT_COLOUR, 1.8 * size),
      dots(got, y, RUN_COLOUR, size),
    ]),
    panel([gaps], 150, 54, "difference", (y) =>
      path(gaps, (px, v) => `M${px} ${y(0)}V${y(v)}`, {
        stroke: RUN_COLOUR,
        "stroke-width": size / 2,
      }),
    ),
    range(got.length)
      .filter((i) => !Number.isFinite(got[i]))
      .map((i) => h("text.ll-alarm", { x: x(at[i]), y: 10, "text-anchor": "middle" }, "✕")),
    h("text", { x: left - 6, y: 222, "text-anchor": "end" }, byHead ? values.row : values.column),
    ticks(count, (width - left) / 50).map((n) =>
      h(
        "text",
        { x: x((n + 0.5) * span - 0.5), y: 222, "text-anchor": "middle" },
        whole(byHead ? (values.numbers?.[n] ?? n) : n),
      ),
    ),
  );
}
