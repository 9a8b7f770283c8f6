// What the rows and columns of a block's picture stand for, which depends on what its site holds.
import { h } from "./dom.js";
import { range } from "./common.js";

export const spanWords = (word, [a, b]) => (a === b ? `${word} ${a}` : `${word}s ${a}–${b}`);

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

// The lines between a token's experts, and their numbers where those fit. `x` is from a column.
export function expertLabels({ kind, groups, group_width: width, chosen, size }, x, height) {
  if (kind !== "routed" && kind !== "places") return null;
  const tall = height / size[0];
  const name = (expert, place, row) => {
    const [left, middle] = [x(place * width) + 2, (row + 0.5) * tall];
    const wide = 6.4 * String(expert).length + 4;
    return [
      h("rect.ll-expert", { x: left, y: middle - 5.5, width: wide, height: 11, rx: 2 }),
      h("text.ll-expert", { x: left + 2, y: middle + 3.5 }, expert),
    ];
  };
  return [
    range(groups)
      .slice(1)
      .map((place) => x(place * width))
      .map((at) => h("line.ll-halo", { x1: at, x2: at, y1: 0, y2: height })),
    tall >= 11 &&
      x(width) - x(0) >= 32 &&
      chosen?.map((experts, row) => experts.map((expert, place) => name(expert, place, row))),
  ];
}
