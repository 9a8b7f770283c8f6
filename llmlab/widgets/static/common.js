import { watchKernel } from "./connection.js";
import { h, patch } from "./dom.js";

const LOST = "This view has lost its kernel. Run the cell again.";
const UNSAVED =
  "The notebook was reopened, so the picture that it saves is an earlier one. Run the cell again to renew it.";

// `draw(page)` gives a view's content. `page.state` is Python's, and `page.ui` is the page's own.
export function view(name, draw, traits = []) {
  return {
    render({ model, el }) {
      const root = el.appendChild(document.createElement("div"));
      root.className = `ll ll-${name}`;
      const releaseKeys = keepKeys(root);
      const files = new Map();
      let [waitingFor, stamp, stampTimer, lost, unsaved] = [null, null, null, false, false];

      let gone = false; // the kernel, for good

      function lose() {
        [lost, waitingFor, page.assumed] = [true, null, {}];
      }

      function tell(message) {
        try {
          model.send(message);
        } catch {
          lose();
        }
      }

      const page = {
        ui: {},
        assumed: {}, // what the page shows until Python has answered
        root,
        width: 0, // inside the padding
        get: (trait) => model.get(trait),
        get state() {
          return model.get("_shown");
        },
        get waiting() {
          return waitingFor !== null;
        },
        get lost() {
          return lost;
        },
        send(action, args = {}, assumed = {}) {
          waitingFor = Math.random().toString(36).slice(2);
          Object.assign(page.assumed, assumed);
          const id = waitingFor;
          tell({ action, id, arguments: args });
          page.redraw();
          return id;
        },
        request(action, args, onText) {
          files.set(page.send(action, args), { parts: [], onText });
        },
        set(changes) {
          Object.assign(page.ui, changes);
          page.redraw();
        },
        redraw() {
          const { state } = page;
          if (!state?.hub) return patch(root, [h("p.ll-faint", {}, "Loading…")]);
          if (state.answered === waitingFor) [waitingFor, page.assumed] = [null, {}];
          if (root.clientWidth) page.width = root.clientWidth - 28; // it is 0 while a theme loads
          root.setAttribute("aria-busy", String(page.waiting));
          const still = `.${state.hub}, .jp-OutputArea-child:has(.${state.hub})`;
          patch(root, [
            h("style", {}, `${still} { display: none !important }`),
            state.model && h("p.ll-model.ll-faint.ll-small", { title: state.model }, state.model),
            h(
              "div.ll-body",
              { class: (lost || state.failed) && "ll-stale", inert: lost },
              !state.empty && draw(page),
            ),
            lost ? notice(LOST) : state.notice && notice(state.notice, () => page.send("dismiss")),
            unsaved && !lost && h("p.ll-unsaved.ll-faint.ll-small", {}, UNSAVED),
          ]);
        },
      };

      function checkStill() {
        unsaved =
          Boolean(document.querySelector(`.${page.state.hub}`)) &&
          !document.querySelector(`.${stamp}`);
        page.redraw();
      }

      function receive(
        { to, name: fileName, last, roll_call: rollCall, stamp: newStamp },
        buffers,
      ) {
        if (rollCall) tell({ visible: true });
        if (newStamp) {
          stamp = newStamp;
          clearTimeout(stampTimer);
          stampTimer = setTimeout(checkStill, 2000);
        }
        const file = files.get(to);
        file?.parts.push(buffers[0]);
        if (!file || !last) return;
        files.delete(to);
        const blob = new Blob(file.parts);
        fileName ? download(blob, fileName) : blob.text().then(file.onText);
      }

      const events = ["_shown", ...traits].map((trait) => [`change:${trait}`, page.redraw]);
      const probe = () => ((lost = gone), tell({ visible: true }), page.redraw());
      events.push(["msg:custom", receive], ["comm_live_update", () => setTimeout(probe, 500)]);
      for (const [event, listener] of events) model.on(event, listener);
      let width = 0;
      const resized = new ResizeObserver(() => {
        if (width !== (width = root.clientWidth)) requestAnimationFrame(page.redraw);
      });
      resized.observe(root);
      const unwatch = watchKernel(model, () => ((gone = true), lose(), page.redraw()));
      probe();
      return () => {
        unwatch();
        releaseKeys();
        tell({ visible: false });
        clearTimeout(stampTimer);
        resized.disconnect();
        for (const [event, listener] of events) model.off(event, listener);
        root.remove();
      };
    },
  };
}

// The notebook would take "d d" for "delete this cell". It gets only the key that saves.
// Notebook 7 reads a key on its way down from the document, and obeys the attribute only on the
// focused element itself, so that is marked first. The function returned ends this.
function keepKeys(root) {
  const saves = (event) => (event.ctrlKey || event.metaKey) && event.key === "s";
  const mark = (event) =>
    event.target instanceof Element &&
    root.contains(event.target) &&
    event.target.toggleAttribute("data-lm-suppress-shortcuts", !saves(event));
  window.addEventListener("keydown", mark, true);
  root.addEventListener("keydown", (event) => saves(event) || event.stopPropagation());
  return () => window.removeEventListener("keydown", mark, true);
}

function download(blob, name) {
  const link = Object.assign(document.createElement("a"), { download: name });
  link.href = URL.createObjectURL(blob);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

export function notice(words, dismiss) {
  const close = dismiss && button("×", dismiss, { class: "ll-quiet", "aria-label": "Dismiss" });
  return h("div.ll-notice", { role: "alert" }, h("span", {}, words), close);
}

// A button that is `off` stays in the tab order, so that its reason can be read and focus is kept.
export function button(label, onclick, { off, ...props } = {}) {
  const state = { "aria-disabled": off ? true : null, onclick: off ? null : onclick };
  return h("button.ll-button", { type: "button", ...state, ...props }, label);
}

export function header(title, ...rest) {
  return h(
    "div.ll-header",
    {},
    h("span.ll-title", { role: "heading", "aria-level": 3, title }, title),
    rest,
  );
}

export const spacer = () => h("span.ll-spacer");
export const swatch = (colour) => h("span.ll-swatch", { style: `background: ${colour}` });
export const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
export const range = (n) => [...Array(n).keys()];
export const whole = (n) => n.toLocaleString("en-US");
export const unitName = (unit) => (/^\d/.test(unit) ? `block ${unit}` : unit);

// A text box that commits on Enter or on leaving it. What is being typed survives a redraw.
export function field(page, name, label, value, commit, props = {}) {
  const drafts = (page.ui.drafts ??= {});
  const done = () => {
    if (!(name in drafts)) return;
    const text = drafts[name];
    delete drafts[name];
    commit(text);
  };
  const input = h("input.ll-input", {
    value: drafts[name] ?? page.assumed[name] ?? value,
    spellcheck: "false",
    oninput: (event) => (drafts[name] = event.target.value),
    onblur: done,
    onkeydown: (event) => event.key === "Enter" && done(),
    ...props,
  });
  return label ? h("label.ll-field", {}, label, input) : input;
}

export function choice(label, value, options, commit) {
  const items = options.map(([key, text]) => h("option", { value: key }, text));
  const onchange = (event) => commit(event.target.value);
  return h("select.ll-input", { "aria-label": label, value, onchange }, items);
}

// Stretches of equal neighbours, as {value, first, last}.
export function stretches(values) {
  const found = [];
  values.forEach((value, index) => {
    if (index && value === values[index - 1]) found.at(-1).last = index;
    else found.push({ value, first: index, last: index });
  });
  return found;
}

// Which of `n` units to label, if at most `most` labels fit. Block 0 is at index 1.
export function labelled(n, most) {
  const every = [1, 2, 4, 5, 10, 20, 50, 100, 200].find((step) => n / step <= most) ?? 500;
  const clear = (index) => every === 1 || (index > every * 0.9 && n - 1 - index > every * 0.9);
  return range(n).filter((i) => i === 0 || i === n - 1 || ((i - 1) % every === 0 && clear(i)));
}

export function unitAxis(units, width) {
  const n = units.length;
  const roomy = width / n >= 36;
  const far = (i) => roomy || Math.min(i + 0.5, n - i - 0.5) * (width / n) > 44;
  const ticks = labelled(n, width / (n > 100 ? 32 : 24)).filter(
    (i) => i === 0 || i === n - 1 || far(i),
  );
  const place = (i) => {
    if (!roomy && (i === 0 || i === n - 1)) return i ? "right: 0" : "left: 0";
    return `left: ${(100 * (i + 0.5)) / n}%; transform: translateX(-50%)`;
  };
  return h(
    "div.ll-axis",
    { "aria-hidden": true },
    ticks.map((i) => h("span", { style: place(i) }, units[i])),
  );
}

// Calls `move` with how far along `element` the pointer is, from 0 to 1, until it is let go.
export function drag(event, element, move, end) {
  if (event.button !== 0) return;
  event.preventDefault();
  event.stopPropagation();
  event.currentTarget.focus({ preventScroll: true });
  const box = element.getBoundingClientRect();
  const at = (e) => move(clamp((e.clientX - box.left) / box.width, 0, 1));
  const listening = new AbortController();
  const on = (type, listener) =>
    window.addEventListener(type, listener, { signal: listening.signal, capture: true });
  const finish = (released) => (listening.abort(), end(released));
  on("pointermove", at);
  on("pointerup", () => finish(true));
  on("pointercancel", () => finish(false));
  on("keydown", (e) => e.key === "Escape" && (e.stopPropagation(), finish(false)));
  at(event);
}

// Calls `pick` with the range {anchor, focus} of `n` cells that is dragged over. Shift extends `now`.
export function dragRange(event, now, n, pick, end) {
  let anchor = event.shiftKey && now ? now.anchor : null;
  const move = (x) => {
    const focus = Math.min(Math.floor(x * n), n - 1);
    pick({ anchor: (anchor ??= focus), focus });
  };
  drag(event, event.currentTarget, move, end);
}

// A range {anchor, focus} after an arrow key, Home or End. Shift extends it.
export function rangeAfterKey(event, now, n) {
  const from = now?.focus ?? -1;
  const to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: n - 1 }[event.key];
  if (to === undefined) return null;
  event.preventDefault();
  const focus = clamp(to, 0, n - 1);
  return { anchor: event.shiftKey && now ? now.anchor : focus, focus };
}

export const ends = ({ anchor, focus }) => [Math.min(anchor, focus), Math.max(anchor, focus)];
export const span = (first, last, n) =>
  `left: ${(100 * first) / n}%; width: ${(100 * (last + 1 - first)) / n}%`;
