import { h } from "./dom.js";
import {
  button,
  clamp,
  header,
  labelled,
  range,
  spacer,
  stretches,
  swatch,
  unitName,
  view,
  whole,
} from "./common.js";
import {
  MARKS,
  VIRIDIS,
  gradient,
  markKey,
  matrix,
  number,
  ticks,
  tokenText,
  typed,
  viridis,
} from "./cells.js";
import { blockPanel } from "./block.js";
import { callouts, rings, spotWords, spotsOf } from "./rings.js";
import { routingView } from "./routing.js";

const METRICS = { overview: "Magnitude", range: "Range", time: "Time", error: "Error" };
const percent = (x) => `${number(100 * x)}%`;
const SPELL = {
  overview: number,
  range: percent,
  time: (x) => `${number(1e3 * x)} ms`,
  error: percent,
};
const [LEFT, TOP] = [58, 16];

function draw(page) {
  const { state } = page;
  const width = page.width;
  const tab = ([metric, label]) =>
    button(label, () => page.send("metric", { metric }, { metric }), {
      "aria-pressed": metric === (page.assumed.metric ?? state.metric),
      off: metric === "error" && state.no_errors,
      title: (metric === "error" && state.no_errors) || null,
    });
  const tabs = Object.entries({ ...METRICS, ...(state.has_experts && { experts: "Experts" }) });
  const content = () =>
    state.routing ? routingView(page, width) : [plot(page, width), legend(state)];
  const empty = h(
    "p.ll-empty.ll-faint",
    {},
    state.running ? "Running the prompt…" : "No run to show",
  );
  return [
    header(
      "Activations",
      h("span.ll-faint.ll-about", {}, state.about),
      h("span.ll-group", {}, tabs.map(tab)),
    ),
    h(
      "div",
      { class: state.stale && "ll-stale" },
      state.map && width > 0 ? content() : empty,
    ),
    width > 0 && blockPanel(page, width),
  ];
}

const share = ({ low, high }, value) => Math.log(Math.max(value, low) / low) / Math.log(high / low);

function plot(page, outer) {
  const { units, map, metric, opened } = page.state;
  const { columns, stride, fault, texts } = map;
  const values = typed(Float32Array, map.values);
  const [kinds, sites, tokens] = [
    typed(Uint8Array, map.kinds),
    typed(Uint8Array, map.sites),
    typed(Uint32Array, map.tokens),
  ];
  const rows = units.length;
  const across = Math.max(Math.ceil(map.extent / stride), columns);
  const width = Math.min(outer - LEFT, across * 120);
  const height = rows * clamp(Math.floor(330 / rows), rows > 200 ? 1 : 3, 17);
  const x = (token) => LEFT + (token / stride / across) * width; // of its left edge
  const y = (row) => TOP + (row / rows) * height;

  const cellOf = (spot) => ({ row: spot.depth, column: Math.floor(spot.token / stride) });
  const atFault = (row, column) => fault?.depth === row && cellOf(fault).column === column;
  const describe = (row, column) => {
    const at = row * columns + column;
    const [token, site, value] = [tokens[at], map.site_names[sites[at]], values[at]];
    const amount = Number.isNaN(value) ? "no value" : SPELL[metric](value);
    const change = map.changes.find((each) => Math.floor(each.token / stride) === column);
    const since = map.changes.filter((each) => each.token <= token).length;
    const placement = map.placements[since];
    const experts = map.experts[since]?.[row] ?? placement[row];
    return [
      (kinds[at] ? MARKS[kinds[at]].label : amount) + (site ? ` at ${site}` : ""),
      `${unitName(units[row])} on ${map.devices[placement[row]].label}`,
      experts !== placement[row] && `its experts on ${map.devices[experts].label}`,
      `token ${whole(token)} ${texts[token] === undefined ? "" : JSON.stringify(texts[token])}`,
      kinds[at] > 0 &&
        !Number.isNaN(value) &&
        (metric === "time" ? amount : `finite values reach ${amount}`),
      stride > 1 && `the worst of ${stride} tokens`,
      atFault(row, column) && spotWords(fault),
      change && `from token ${change.token}: ${change.words}`,
    ];
  };
  const colour = (row, column) => {
    const value = values[row * columns + column];
    return Number.isNaN(value) ? null : viridis(share(map.scale, value));
  };
  const cell = (row, column) => kinds[row * columns + column] || colour(row, column);
  const choose = ({ row, column }) => {
    const worst = map.site_names[sites[row * columns + column]] || null;
    const site = atFault(row, column) ? fault.site.replace(/^blocks\.\d+\./, "") : worst;
    page.send("open", { depth: row, site }, { opened: row });
  };
  const [start] = spotsOf(map).map(cellOf);

  const [labels, bottom] = tokenAxis(map, x, y(rows), width / across);
  const rule = (token, kind) => [
    h("line.ll-halo", { x1: x(token), x2: x(token), y1: TOP, y2: y(rows) }),
    h("line", { class: kind, x1: x(token), x2: x(token), y1: TOP - 12, y2: y(rows) }),
  ];
  const generated = map.extent > map.prompt_length;
  const changes = map.changes.map(({ token, words }, i) => {
    const room = Math.floor((x(map.changes[i + 1]?.token ?? across * stride) - x(token) - 8) / 6);
    const text = words.length <= room ? words : room > 7 ? `${words.slice(0, room - 1)}…` : "";
    return [rule(token, "ll-changed"), h("text.ll-strong", { x: x(token) + 4, y: TOP - 4 }, text)];
  });
  const clear = !map.changes.length || x(map.changes[0].token) - x(map.prompt_length) > 70;
  const apart = (map.experts.at(-1) ?? []).map((device, row) =>
    device === map.placements.at(-1)[row] ? null : device,
  );
  const anyApart = apart.some((device) => device !== null);
  const overlay = h(
    "svg.ll-overlay",
    { "aria-hidden": true },
    stretches(map.placements.at(-1)).map(({ value, first, last }) =>
      h("rect.ll-lane", {
        x: LEFT - (anyApart ? 14 : 12),
        y: y(first),
        width: anyApart ? 7 : 8,
        height: y(last + 1) - y(first) - 1,
        rx: 2,
        fill: map.devices[value].colour,
      }),
    ),
    stretches(apart).map(
      ({ value, first, last }) =>
        value !== null &&
        h("rect.ll-lane", {
          x: LEFT - 6,
          y: y(first),
          width: 4,
          height: y(last + 1) - y(first) - 1,
          rx: 1,
          fill: map.devices[value].colour,
        }),
    ),
    labelled(rows, height / 13).map((row) =>
      h("text", { x: LEFT - 17, y: y(row + 0.5) + 3.5, "text-anchor": "end" }, units[row]),
    ),
    labels,
    generated && [
      rule(map.prompt_length, "ll-prompt-end"),
      x(map.prompt_length) > LEFT + 45 &&
        h("text", { x: x(map.prompt_length) - 5, y: TOP - 4, "text-anchor": "end" }, "prompt"),
      clear &&
        LEFT + width - x(map.prompt_length) > 66 &&
        h("text", { x: x(map.prompt_length) + 5, y: TOP - 4 }, "generated"),
    ],
    changes,
    opened !== null &&
      h("rect.ll-opened", {
        x: LEFT - 1,
        y: y(opened) - 1.5,
        width: width + 1,
        height: height / rows + 2.5,
        rx: 2,
      }),
  );
  const centre = (spot) => [x((cellOf(spot).column + 0.5) * stride), y(spot.depth + 0.5)];
  const label = "Activations by block and token. Enter opens a block.";
  const picture = h(
    "div.ll-plot.ll-depth",
    { style: `padding: ${TOP}px 0 ${bottom}px ${LEFT}px` },
    matrix(page, "cursor", [values], {
      rows,
      columns,
      across,
      width,
      height,
      cell,
      beneath: metric === "time" && colour,
      describe,
      choose,
      start,
      label,
    }),
    overlay,
    rings(map, centre),
  );
  return [callouts(map, centre), picture];
}

// The labels, and the pixels that they take.
function tokenAxis(map, x, y, cellWidth) {
  const middle = (token) => x(token + 0.5);
  const position = (token, below) =>
    h("text", { x: middle(token), y: y + below, "text-anchor": "middle" }, whole(token));
  if (map.stride > 1 || cellWidth < 12 || !map.texts.length) {
    const fitting = ticks(map.extent, (x(map.extent) - x(0)) / 60);
    return [
      fitting
        .filter((token) => x(map.extent) - middle(token) > 14)
        .map((token) => position(token, 14)),
      20,
    ];
  }
  const words = map.texts.map((text) => [...tokenText(text)]);
  const length = (letters) =>
    letters.reduce((sum, c) => sum + (c.codePointAt(0) > 0x2e7f ? 11 : 6.2), 0);
  const longest = Math.max(...words.map(length));
  const upright = longest <= cellWidth - 2;
  const text = (token) => {
    const shown =
      words[token].length > 11 && !upright
        ? `${words[token].slice(0, 10).join("")}…`
        : words[token].join("");
    const strong = spotsOf(map).some((spot) => spot.token === token) ? "ll-alarm" : "ll-token";
    if (upright)
      return h(
        "text",
        { class: strong, x: middle(token), y: y + 14, "text-anchor": "middle" },
        shown,
      );
    const transform = `translate(${middle(token) + 3} ${y + 10}) rotate(-40)`;
    return h("text", { class: strong, transform, "text-anchor": "end" }, shown);
  };
  const tokens = range(map.n_tokens);
  return upright
    ? [[tokens.map(text), cellWidth > 22 && tokens.map((t) => position(t, 27))], 32]
    : [tokens.map(text), 16 + Math.min(longest, 80) * 0.66];
}

function legend({ map, metric }) {
  const { low, high, limit, limit_name: limitName } = map.scale;
  const [values, kinds] = [typed(Float32Array, map.values), typed(Uint8Array, map.kinds)];
  const present = new Set(kinds);
  const devices = [...new Set(map.placements.at(-1))].map((index) => map.devices[index]);
  const ofExperts = [...new Set(map.experts.at(-1))].flatMap((index) => map.devices[index] ?? []);
  const stop =
    limit !== null && h("span.ll-stop", { style: `left: ${100 * share(map.scale, limit)}%` });
  return h(
    "div.ll-row.ll-legend.ll-small",
    {},
    h(
      "span.ll-row",
      {},
      SPELL[metric](low),
      h("span.ll-ramp", { style: gradient(VIRIDIS) }, stop),
      stop ? h("span.ll-alarm", {}, `${limitName}, ${SPELL[metric](limit)}`) : SPELL[metric](high),
    ),
    map.onset && h("span", {}, h("span.ll-ring-key"), "onset"),
    map.fault && h("span", {}, h("span.ll-ring-key"), "fault"),
    values.includes(0) && h("span", {}, "zero is the darkest"),
    values.some((value, at) => Number.isNaN(value) && !kinds[at]) &&
      h(
        "span",
        {},
        h("span.ll-swatch.ll-blank"),
        metric === "error" ? "not compared" : "no value",
      ),
    MARKS.map((mark, kind) => mark && present.has(kind) && markKey(mark)),
    devices.map(({ label, colour }) => h("span", {}, swatch(colour), label)),
    ofExperts
      .filter((device) => !devices.includes(device))
      .map(({ label, colour }) => h("span", {}, swatch(colour), `experts on ${label}`)),
    spacer(),
    h(
      "span.ll-faint",
      {},
      map.stride > 1 ? `Each cell is the worst of ${map.stride} tokens. ` : "",
      "Click to open a block.",
    ),
  );
}

export default view("map", draw, ["_block"]);
