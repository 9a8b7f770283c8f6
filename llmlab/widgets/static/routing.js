// The map's view of routing: the load by block and expert, and the experts of one chosen token.
import { h } from "./dom.js";
import { button, clamp, field, labelled, spacer, stretches, swatch, whole } from "./common.js";
import { VIRIDIS, gradient, matrix, number, ticks, tokenText, typed, viridis } from "./cells.js";
import { callouts, rings } from "./rings.js";

const ROUTING_LEFT = 58; // pixels for the blocks' numbers, as in the activation map
const MOST_CHIPS = 48; // tokens on offer at once

const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const shareWords = (part, all) => `${number((100 * part) / all)}%`;

export function routingView(page, width) {
  return [
    loadPlot(page, width),
    loadLegend(page.state),
    h("p.ll-routing-words", {}, page.state.routing.words),
    tokenPicker(page),
  ];
}

// For each block, a Map from expert to weight. It is empty where the token's routing is not finite.
function expertsOfToken({ blocks, token }) {
  return blocks.map(
    (_, row) => new Map(token?.experts[row].map((expert, i) => [expert, token.weights[row][i]])),
  );
}

function loadPlot(page, outer) {
  const { routing, map, opened } = page.state;
  const { blocks, n_experts: columns, routed, token } = routing;
  const load = typed(Uint32Array, routing.load);
  const rows = blocks.length;
  const width = Math.min(outer - ROUTING_LEFT, columns * 60);
  const height = rows * clamp(Math.floor(330 / rows), 5, 24);
  const x = (column) => ROUTING_LEFT + (column / columns) * width;
  const y = (row) => (row / rows) * height;
  const ofToken = expertsOfToken(routing);
  const shareAt = (row, column) => load[row * columns + column] / routed[row];

  const describe = (row, column) => {
    const [count, weight] = [load[row * columns + column], ofToken[row].get(column)];
    const share = count > 0 && ` (${shareWords(count, routed[row])})`;
    return [
      `Expert ${column} of block ${blocks[row]}`,
      routed[row]
        ? `chosen by ${whole(count)} of ${counted(routed[row], "token")}${share || ""}`
        : "this block was fed only NaN, or did not run",
      weight !== undefined && `token ${whole(token.index)} gives it a weight of ${number(weight)}`,
      `on ${map.devices[routing.devices[row]].label}`,
    ];
  };
  const cell = (row, column) =>
    load[row * columns + column] > 0 && viridis(shareAt(row, column) / routing.most);
  const choose = ({ row }) => {
    const depth = blocks[row] + 1;
    page.send("open", { depth, site: routing.site }, { opened: depth });
  };
  const radius = clamp(Math.min(width / columns, height / rows) * 0.3, 2, 5);
  const openedRow = opened === null ? -1 : blocks.indexOf(opened - 1);
  const overlay = h(
    "svg.ll-overlay",
    { "aria-hidden": true },
    stretches(routing.devices).map(({ value, first, last }) =>
      h("rect.ll-lane", {
        x: ROUTING_LEFT - 12,
        y: y(first),
        width: 8,
        height: y(last + 1) - y(first) - 1,
        rx: 2,
        fill: map.devices[value].colour,
      }),
    ),
    labelled(rows + 2, height / 13 + 2)
      .slice(1, -1) // `labelled` counts an embedding and a head
      .map((i) => i - 1)
      .concat(height / rows < 13 ? [0] : [])
      .map((row) =>
        h(
          "text",
          { x: ROUTING_LEFT - 17, y: y(row + 0.5) + 3.5, "text-anchor": "end" },
          blocks[row],
        ),
      ),
    h("text", { x: ROUTING_LEFT - 12, y: height + 14, "text-anchor": "end" }, "expert"),
    ticks(columns, width / (columns > 100 ? 40 : 24)).map((column) =>
      h("text", { x: x(column + 0.5), y: height + 14, "text-anchor": "middle" }, column),
    ),
    routed.map(
      (n, row) =>
        n === 0 &&
        h("line.ll-unrouted", { x1: x(0), x2: x(columns), y1: y(row + 0.5), y2: y(row + 0.5) }),
    ),
    ofToken.map((experts, row) =>
      [...experts.keys()].map((expert) =>
        h("circle.ll-routed", { cx: x(expert + 0.5), cy: y(row + 0.5), r: radius }),
      ),
    ),
    openedRow >= 0 &&
      h("rect.ll-opened", {
        x: ROUTING_LEFT - 1,
        y: y(openedRow) - 1.5,
        width: width + 1,
        height: height / rows + 2.5,
        rx: 2,
      }),
  );
  const label = "Load by block and expert. Enter opens a block.";
  const options = { rows, columns, width, height, cell, describe, choose, label };
  const inExpert = (spot) => (spot && spot.expert !== null ? spot : null);
  const spots = { onset: inExpert(map.onset), fault: inExpert(map.fault) };
  const centre = (spot) => [x(spot.expert + 0.5), y(blocks.indexOf(spot.depth - 1) + 0.5)];
  return [
    callouts(spots, centre),
    h(
      "div.ll-plot.ll-load",
      { style: `padding: 0 0 20px ${ROUTING_LEFT}px` },
      matrix(page, "loadCursor", [load], options),
      overlay,
      rings(spots, centre),
    ),
  ];
}

function loadLegend({ routing, map }) {
  const devices = [...new Set(routing.devices)].map((index) => map.devices[index]);
  return h(
    "div.ll-row.ll-legend.ll-small",
    {},
    routing.most > 0 &&
      h(
        "span.ll-row",
        {},
        "0%",
        h("span.ll-ramp", { style: gradient(VIRIDIS) }),
        `${shareWords(routing.most, 1)} of tokens`,
      ),
    h("span", {}, h("span.ll-swatch.ll-unused"), "never chosen"),
    routing.routed.includes(0) && h("span", {}, h("span.ll-unrouted-key"), "not routed"),
    routing.token && h("span", {}, h("span.ll-routed-key"), `token ${whole(routing.token.index)}`),
    devices.map(({ label, colour }) => h("span", {}, swatch(colour), `experts on ${label}`)),
    spacer(),
    h("span.ll-faint", {}, "Click to open a block."),
  );
}

// Spells out the chosen token's experts in the open block, or else in the first that routed it.
function tokenWords({ token, blocks }, { texts }, opened) {
  if (!token) return "Choose a token to see which experts it went to.";
  const text = texts[token.index] === undefined ? "" : ` ${JSON.stringify(texts[token.index])}`;
  const name = `Token ${whole(token.index)}${text}`;
  const open = opened === null ? -1 : blocks.indexOf(opened - 1);
  const row = open >= 0 ? open : Math.max(token.experts.findIndex((each) => each.length), 0);
  if (!token.experts[row].length) return `${name} was not routed in block ${blocks[row]}, which got NaN or did not run.`;
  const experts = token.experts[row]
    .map((expert, i) => [expert, token.weights[row][i]])
    .sort((a, b) => b[1] - a[1])
    .map(([expert, weight]) => `${expert} (${number(weight)})`);
  return `${name} went to these experts of block ${blocks[row]} (and weights): ${experts.join(", ")}.`;
}

// A field, and the tokens near the chosen one. They are one tab stop, in which the arrows choose.
function tokenPicker(page) {
  const { routing, map } = page.state;
  const n = map.n_tokens;
  const assumed = page.assumed.routedToken;
  const chosen = assumed === undefined ? (routing.token?.index ?? null) : assumed;
  const pick = (token) => page.send("token", { token }, { routedToken: token });
  const first = Math.floor((chosen ?? 0) / MOST_CHIPS) * MOST_CHIPS;
  const offered = Array.from({ length: Math.min(MOST_CHIPS, n - first) }, (_, i) => first + i);
  const onkeydown = (event) => {
    const far = event.shiftKey ? 10 : 1;
    const to = {
      ArrowLeft: (chosen ?? n) - far,
      ArrowRight: (chosen ?? -1) + far,
      Home: 0,
      End: n - 1,
    }[event.key];
    if (to === undefined && event.key !== "Escape") return;
    event.preventDefault();
    pick(to === undefined ? null : clamp(to, 0, n - 1));
  };
  const chip = (token) =>
    h(
      "span.ll-chip",
      {
        role: "option",
        "aria-selected": token === chosen,
        class: token >= map.prompt_length && "ll-generated",
        title: `token ${whole(token)}`,
        onclick: () => pick(token === chosen ? null : token),
      },
      map.texts[token] ? tokenText(map.texts[token]).trim() : whole(token),
    );
  const typedIn = (text) => page.send("token", { token: text });
  const label = "Tokens. Arrows choose one, and Escape none.";
  return h(
    "div.ll-picker",
    {},
    field(page, "token", "Token", String(chosen ?? ""), typedIn, { placeholder: "none" }),
    h(
      "div.ll-chips",
      { role: "listbox", tabindex: 0, "aria-label": label, onkeydown },
      offered.map(chip),
    ),
    n > MOST_CHIPS &&
      h(
        "span.ll-group",
        {},
        button("‹", () => pick(first - 1), { off: first === 0, "aria-label": "Earlier tokens" }),
        button("›", () => pick(first + MOST_CHIPS), {
          off: first + MOST_CHIPS >= n,
          "aria-label": "Later tokens",
        }),
      ),
    h("p.ll-faint.ll-small", { role: "status" }, tokenWords(routing, map, page.state.opened)),
  );
}
