// What the rows and columns of a block's picture stand for, which depends on what its site holds.
import { h } from "./dom.js";
import { range } from "./common.js";

const NUMBER_WIDTH = 24; // pixels for an expert's number

const spanWords = (word, [a, b]) => (a === b ? `${word} ${a}` : `${word}s ${a}–${b}`);

// `plane.kind` is "keys", "channels", "heads", "state", "routed", "places", "experts" or "choice".
export function planeAbout({ kind, groups }, head) {
  return {
    keys: `query × key, head ${head}`,
    state: "pass × channel: the state after each pass's last token",
    routed: `token × channel, in each of the token's ${groups} experts`,
    places: "token × each of its experts",
    experts: "token × expert",
    choice: "token × expert: those that each token chose, by weight",
  }[kind] ?? "token × channel";
}

// For the cells of `row` that cover the columns `across`. It is not for attention's keys.
export function columnWords({ kind, group_width: width, chosen }, row, across) {
  if (kind === "experts" || kind === "choice") return spanWords("expert", across);
  if (kind === "channels") return spanWords("channel", across);
  const groups = across.map((column) => Math.floor(column / width));
  if (kind === "heads" || kind === "state")
    return `${spanWords("channel", across)}, in ${spanWords("head", groups)}`;
  const experts = chosen?.[row].slice(groups[0], groups[1] + 1);
  const who = experts
    ? `expert${experts.length > 1 ? "s" : ""} ${experts.join(" and ")}`
    : `${spanWords("place", groups)} among each token's experts`;
  if (kind === "places" || groups[0] !== groups[1]) return who;
  const within = across.map((column) => column % width);
  return `${spanWords("channel", within)} of ${who}`;
}

// The pixels beside a picture for each token's experts, or 0 if their numbers do not fit.
export function expertsRoom({ groups, chosen, size }, width, height) {
  const room = groups * NUMBER_WIDTH + 6;
  return chosen && height / size[0] >= 11 && room < width / 2 ? room : 0;
}

// The lines between a token's experts. Their numbers are beside the picture, so as to cover no
// value, and in the order of its bands. `x` gives a column's left edge.
export function expertLabels({ kind, groups, group_width: width, chosen, size }, x, height, room) {
  if (kind !== "routed" && kind !== "places") return null;
  const [tall, right] = [height / size[0], x(groups * width)];
  const centred = (at, y, words, name) =>
    h("text", { class: name, x: at, y, "text-anchor": "middle" }, words);
  const number = (expert, place, row) =>
    centred(right + 6 + (place + 0.5) * NUMBER_WIDTH, (row + 0.5) * tall + 4, expert, "ll-expert");
  const edges = range(groups).map((place) => x(place * width));
  const band = x(width) - x(0);
  return [
    edges.slice(1).map((at) => h("line.ll-divider", { x1: at, x2: at, y1: 0, y2: height })),
    band >= 28 && edges.map((at, place) => centred(at + band / 2, height + 13, ordinal(place + 1))),
    room > 0 && [
      chosen.map((experts, row) => experts.map((expert, place) => number(expert, place, row))),
      centred(right + 3 + room / 2, height + 13, groups > 1 ? "its experts" : "expert"),
    ],
  ];
}

function ordinal(n) {
  const rule = new Intl.PluralRules("en-US", { type: "ordinal" }).select(n);
  return n + ({ one: "st", two: "nd", few: "rd" }[rule] ?? "th");
}
