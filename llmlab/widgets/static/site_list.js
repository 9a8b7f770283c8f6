// The frame of a list of sites. A long one scrolls, so that the chosen site's pictures stay in view.
import { h } from "./dom.js";

// Each of `lines` is a button, and the one for the site `chosen` is pressed.
export function siteFrame(names, chosen, lines) {
  const style = `--ll-names: ${Math.max(112, ...names.map((name) => 7.4 * name.length))}px`;
  const after = (list) => {
    if (list.llShown === (list.llShown = `${names} ${chosen}`)) return;
    const line = list.querySelector('[aria-pressed="true"]');
    const top = line ? line.offsetTop - list.scrollTop : 0;
    if (top < 0 || top + (line?.offsetHeight ?? 0) > list.clientHeight)
      list.scrollTop += top - list.clientHeight / 2;
  };
  return h("div.ll-site-list", { style, after }, lines);
}
