// The rings on the activation map, around the onset's cell and the fault's, and their labels.
import { h } from "./dom.js";

const SPOT_KINDS = { nan: "NaN", "+inf": "+inf", "-inf": "−inf", changed: "Changed" };

// Each is {depth, token, kind, site, expert}.
export const spotsOf = (map) => [map.onset, map.fault].filter(Boolean);
export const spotWords = ({ kind, site, expert = null }) =>
  `${SPOT_KINDS[kind] ?? kind} at ${site}${expert === null ? "" : `, expert ${expert}`}`;

// `centre(spot)` gives its [x, y] in pixels.
export function rings(map, centre) {
  return spotsOf(map).map((spot) => {
    const [x, y] = centre(spot);
    return h("div.ll-ring", { style: `left: ${x}px; top: ${y}px` });
  });
}

// The labels have a line to themselves above the map, so that they cover nothing. It is there
// without them too, so that the controls below do not move when the check finds a fault.
export function callouts(map, centre) {
  const spots = spotsOf(map);
  const indent = spots.length ? Math.max(centre(spots[0])[0] - 14, 0) : 0;
  return h(
    "div.ll-callouts",
    {},
    h("span", { style: `flex: 0 1 ${indent}px` }),
    spots.map((spot) => h("span.ll-callout", {}, spotWords(spot))),
  );
}
