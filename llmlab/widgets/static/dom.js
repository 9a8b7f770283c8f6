// Describes elements as plain objects, and makes the page match. Strings only ever become text.

const SVG = "http://www.w3.org/2000/svg";

// h("div.a.b", {title: "x", onclick: f}, child, [children]). `after(element)` runs once it is there.
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { class: more, ...rest } = props ?? {};
  const all = [...classes, ...[more].flat()].filter(Boolean).join(" ");
  return { tag, props: { ...rest, class: all || null }, children };
}

// An absent child keeps its place, so that its neighbours keep their elements, and their focus.
export function patch(parent, children) {
  const wanted = children.flat(Infinity);
  wanted.forEach((child, index) => {
    let node = parent.childNodes[index];
    const tag = child?.tag ?? "#text";
    if (node?.nodeName.toLowerCase() !== tag) {
      const made = create(parent, tag);
      node ? node.replaceWith(made) : parent.append(made);
      node = made;
    }
    if (child?.tag) return update(node, child);
    const text = child === false || child == null ? "" : String(child);
    if (node.data !== text) node.data = text;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function create(parent, tag) {
  if (tag === "#text") return document.createTextNode("");
  const drawn = tag === "svg" || parent.namespaceURI === SVG;
  return drawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

// The one listener of every element, which calls the handler of the latest redraw. What a handler
// returns is dropped: set as `element.onkeydown`, one that gave false would swallow the keystroke.
function dispatch(event) {
  event.currentTarget.llProps[`on${event.type}`]?.(event);
}

function update(element, { props: { after, value, ...props }, children }) {
  const old = element.llProps ?? {};
  for (const name of Object.keys({ ...old, ...props })) {
    const next = props[name];
    if (name.startsWith("on")) element.addEventListener(name.slice(2), dispatch);
    else if (next === old[name]) continue;
    else if (name.startsWith("aria-") && next != null) element.setAttribute(name, String(next));
    else if (next == null || next === false) element.removeAttribute(name);
    else element.setAttribute(name, next === true ? "" : next);
  }
  element.llProps = props;
  if (element.nodeName !== "TEXTAREA") patch(element, children);
  if (value !== undefined && element.value !== value) element.value = value;
  after?.(element);
}
