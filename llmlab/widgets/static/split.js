import { h } from "./dom.js";
import {
  button,
  choice,
  clamp,
  drag,
  dragRange,
  ends,
  field,
  header,
  rangeAfterKey,
  spacer,
  span,
  stretches,
  swatch,
  unitAxis,
  unitName,
  view,
} from "./common.js";
import { WITH_BLOCK, amongMembers, amongUnits, bandsOf, expertDevices, lanesOf, moveOf, nearest, splitOf, stopsOf } from "./lanes.js";
import { size, usage } from "./usage.js";

const PARTS = { weights: "weights", cache: "KV cache", working: "working" };
const partsOf = ({ recurrent }) => (recurrent ? { ...PARTS, cache: "KV cache and state" } : PARTS);
const DRAG = 3; // pixels that the pointer must move before a press becomes a drag

function draw(page) {
  const { state, ui } = page;
  const settled = page.assumed.placement ?? splitOf(state);
  const lanes = lanesOf(state);
  const shown = ui.dragging?.placement ?? ui.hovered ?? settled;
  const edit = (name) => (text) => page.send("edit", { field: name, text }, { [name]: text });
  const save = (type) =>
    button(type.toUpperCase(), () => page.request("save", { file_type: type }));
  const copy = (kind) => () =>
    page.request("copy", { kind }, async (text) => {
      const copied = await navigator.clipboard?.writeText(text).then(
        () => true,
        () => false,
      );
      page.set({ taken: { text, copied, of: page.state.revision } });
    });
  const form = ui.adding && addDevice(page);
  const taken = ui.taken?.of === state.revision && ui.taken;
  const context = field(page, "context", "Tokens", state.fields.context, edit("context"), {
    title: "The length, prompt included, that the cache and working memory are sized for",
  });
  return [
    header(
      state.title || "Devices",
      spacer(),
      !state.is_plan && context,
      button("Auto", () => page.send("auto"), {
        title: "Let the planner fill the devices in order",
      }),
      button("Add device", () => toggleForm(page), {
        class: "ll-opens-form",
        "aria-expanded": Boolean(form),
      }),
    ),
    state.is_plan &&
      h(
        "div.ll-row",
        {},
        context,
        field(page, "batch", "Batch", state.fields.batch, edit("batch")),
        choice(
          "Dtype",
          state.fields.dtype,
          state.dtypes.map((name) => [name, name]),
          edit("dtype"),
        ),
        choice(
          "Attention",
          state.attention,
          ["eager", "fused"].map((kind) => [kind, `${kind} attention`]),
          edit("attention"),
        ),
        choice(
          "Fill",
          state.fill,
          [
            ["ordered", "fill in order"],
            ["balanced", "balance the GPUs"],
          ],
          edit("fill"),
        ),
      ),
    form,
    h(
      "div",
      {},
      unitAxis(state.units, page.width),
      lanes.map((lane) => strip(page, lane, settled, shown)),
    ),
    lanes.map((lane) => targets(page, lane, settled)),
    bars(page, shown, edit),
    h(
      "div.ll-row.ll-key.ll-faint.ll-small",
      {},
      Object.entries(partsOf(state)).map(([part, label]) =>
        h("span", {}, h("span.ll-swatch", { class: `ll-${part}` }), label),
      ),
      spacer(),
      h(
        "span.ll-outcome",
        { role: "status" },
        page.assumed.placement && !state.is_plan ? "Moving…" : state.outcome,
      ),
    ),
    state.problem && h("p.ll-problem", { role: "status" }, state.problem),
    state.is_plan &&
      h(
        "div.ll-row",
        {},
        h(
          "span.ll-faint",
          {},
          state.by_hand ? "Your split, kept until Auto" : "The planner's split",
        ),
        spacer(),
        h("span.ll-group", {}, ["png", "svg", "pdf"].map(save)),
        button("Copy as code", copy("code")),
        button("Copy llama.cpp flags", copy("llama.cpp")),
      ),
    taken && [
      h("pre.ll-code", { tabindex: 0 }, taken.text),
      h("p.ll-faint.ll-small", {}, taken.copied ? "Copied." : "Select the text to copy it."),
    ],
  ];
}

function toggleForm(page) {
  if (page.ui.adding && page.state.notice) page.send("dismiss");
  page.set({ adding: !page.ui.adding, form: null });
  page.root.querySelector(".ll-add input")?.focus();
}

const focusAddDevice = (page) =>
  page.root.querySelector(".ll-opens-form").focus({ preventScroll: true });

function commit(page, placement, settled) {
  Object.assign(page.ui, { dragging: null, hovered: null });
  if (String(placement) === String(settled)) return page.redraw();
  page.send("move", moveOf(page.state, placement), { placement });
}

function strip(page, lane, settled, shown) {
  const { state, ui } = page;
  const n = state.units.length;
  const width = page.width;
  const mine = ui.picked?.lane === lane.name ? ui.picked : null;
  const onpointerdown = (event) => {
    const pick = (picked) => page.set({ picked: amongUnits(lane, amongMembers(lane, picked)) });
    dragRange(event, mine, n, pick, (released) => released || pick(null));
  };
  const onkeydown = (event) => {
    const picked = amongUnits(lane, rangeAfterKey(event, amongMembers(lane, mine), lane.members.length));
    if (picked || event.key === "Escape") page.set({ picked });
  };
  const bands = bandsOf(lane, shown).map(({ device: value, follows, first, last }) => {
    const { colour, ink, label, name } = state.devices[value];
    const count = last + 1 - first;
    const room = (count * width) / n / 7 - 2;
    const texts = follows ? ["with their blocks", name] : [label, name];
    const text = [...texts, ""].find((each) => each.length <= Math.max(room, 0));
    const style = `${span(first, last, n)}; background-color: ${colour}; color: ${ink}; --ll-units: ${count}`;
    return h(
      "div.ll-device",
      { style, class: follows && "ll-follows", title: `${lane.words(first, last)}: ${label}` },
      text,
    );
  });
  const help = `${lane.title} by device. Arrows select, and Shift extends.`;
  return h(
    "div.ll-strip",
    { "data-lane": lane.name },
    h(
      "div.ll-cells",
      { tabindex: 0, role: "application", "aria-label": help, onpointerdown, onkeydown },
      bands,
      mine && h("div.ll-selected", { style: span(...ends(mine), n) }),
    ),
    boundaries(state, lane, settled).map((boundary, index) =>
      handle(page, lane, settled, boundary, `${lane.name} ${index}`),
    ),
  );
}

// Each has the devices to its `left` and `right`. On a single device, its two ends pull in another.
function boundaries({ devices }, lane, split) {
  const [all, stops] = [lane.devicesIn(split), stopsOf(lane)];
  const placement = lane.members.map((unit) => all[unit]);
  const inner = stretches(placement).slice(1);
  if (inner.length)
    return inner.map(({ first, value }) => ({
      at: stops[first],
      left: placement[first - 1],
      right: value,
    }));
  const [only] = placement;
  const named = (name) => devices.findIndex((device) => device.name === name);
  const faster = devices.findIndex((_, index) => index !== only);
  const slower = only === named("cpu") ? named("disk") : named("cpu");
  return [
    { at: stops[0], left: faster, right: only },
    { at: stops.at(-1), left: only, right: slower },
  ];
}

function handle(page, lane, settled, { at, left, right }, index) {
  const { state, ui } = page;
  const [n, stops] = [state.units.length, stopsOf(lane)];
  const movedTo = (to) =>
    lane.slide(settled, (i) => (i >= at && i < to ? left : i >= to && i < at ? right : undefined));
  const drop = (to) => {
    commit(page, movedTo(to), settled);
    const selector = `[data-lane="${lane.name}"] .ll-handle`;
    const handles = [...page.root.querySelectorAll(selector)]; // their number may have changed
    handles.find((each) => each.ariaValueNow === String(to))?.focus({ preventScroll: true });
  };
  const position = ui.dragging?.index === index ? ui.dragging.to : at;
  const onpointerdown = (event) => {
    // A handle can cover a whole unit, so a click that does not drag selects what is under it.
    let start = null;
    const move = (x) => {
      if (!ui.dragging && Math.abs(x - (start ??= x)) * page.width < DRAG) return;
      const to = nearest(stops, x * n);
      if (to !== ui.dragging?.to)
        page.set({ dragging: { index, to, placement: movedTo(to) }, picked: null });
    };
    const end = (released) => {
      if (ui.dragging || !released) return drop(released ? ui.dragging.to : at);
      const focus = nearest(lane.members, Math.floor(start * n));
      const anchor = event.shiftKey && ui.picked?.lane === lane.name ? ui.picked.anchor : focus;
      page.set({ picked: { lane: lane.name, anchor, focus } });
    };
    drag(event, event.currentTarget.parentNode, move, end);
  };
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -8, PageDown: 8, Home: -n, End: n }[
      event.key
    ];
    if (!step) return;
    event.preventDefault();
    drop(stops[clamp(stops.indexOf(at) + step, 0, stops.length - 1)]);
  };
  const sides = `${state.devices[left].label} and ${state.devices[right].label}`;
  const whose = lane.name === "experts" ? " of the experts" : "";
  return h("div.ll-handle", {
    style: `left: ${(100 * position) / n}%`,
    tabindex: 0,
    role: "slider",
    title: `Drag to split between ${sides}`,
    "aria-label": `Boundary${whose} between ${sides}`,
    "aria-valuemin": stops[0],
    "aria-valuemax": stops.at(-1),
    "aria-valuenow": position,
    "aria-valuetext": position < n ? `before ${unitName(state.units[position])}` : "after head",
    onpointerdown,
    onkeydown,
  });
}

function targets(page, lane, settled) {
  const { devices, units } = page.state;
  const picked = page.ui.picked?.lane === lane.name ? page.ui.picked : null;
  const ofExperts = lane.name === "experts";
  const [first, last] = picked ? ends(picked) : [0, units.length - 1];
  const placed = (device) => lane.put(settled, (i) => (i >= first && i <= last ? device : undefined));
  const all = [...devices.entries()];
  const streamed = all.filter(([, { name }]) => name.includes("->"));
  const chip = ([index, { name, label, colour }]) =>
    button([colour && swatch(colour), name], () => commit(page, placed(index), settled), {
      title: label,
      "aria-label": ofExperts ? `Experts onto ${name}` : null,
      onpointerenter: () =>
        page.ui.dragging || page.set({ hovered: picked && placed(index) }),
      onpointerleave: () => page.set({ hovered: null }),
    });
  const what = lane.words(first, last);
  const back = [WITH_BLOCK, { name: "their block", label: "They then move when their block does" }];
  const { streams } = page.ui;
  return h(
    "div.ll-row.ll-targets",
    {},
    h(
      "span",
      { "aria-live": "polite" },
      "Move ",
      h("b", {}, picked ? what : page.state.experts ? `all ${lane.name}` : "all"),
      " onto",
    ),
    all.filter((entry) => !streamed.includes(entry)).map(chip),
    ofExperts && chip(back),
    streamed.length > 0 &&
      button(streams ? "less" : "more…", () => page.set({ streams: !streams }), {
        class: "ll-quiet",
        title: "Devices whose weights rest on the CPU or the disk",
        "aria-expanded": Boolean(streams),
      }),
    streams && streamed.map(chip),
  );
}

function bars(page, placement, edit) {
  const { state } = page;
  const model = state.needs.weights.reduce((a, b) => a + b);
  const n = state.units.length;
  const rows = usage(state, placement.slice(0, n), expertDevices(n, placement)).map((used, index) => {
    const { name, label, colour, budget, editable, removable } = state.memories[index];
    const over = budget !== null && used.total > budget;
    const full = Math.max(budget ?? model, used.total, 1);
    const part = (key) =>
      h("div", {
        class: `ll-${key}`,
        style: `width: ${(100 * used[key]) / full}%; min-width: ${used[key] ? 2 : 0}px`,
        title: `${partsOf(state)[key]}: ${size(used[key])}`,
      });
    const remove = () => (focusAddDevice(page), page.send("remove", { name }));
    const props = { "aria-label": `Memory of ${label}`, class: "ll-budget" };
    const words = Object.keys(PARTS).map((key) => `${partsOf(state)[key]} ${size(used[key])}`);
    return [
      h("span.ll-memory", { title: label }, swatch(colour), label),
      h(
        "div.ll-bar",
        {
          class: [over && "ll-over", budget === null && "ll-open"],
          style: `--ll-fill: ${colour}`,
          role: "img",
          "aria-label": `${label}: ${words.join(", ")}`,
          "data-memory": name,
          "data-bytes": Object.keys(PARTS)
            .map((key) => used[key])
            .join(" "),
        },
        Object.keys(PARTS).map(part),
        over && h("div.ll-excess", { style: `left: ${(100 * budget) / full}%` }),
      ),
      h(
        "span.ll-amount",
        {},
        over ? h("b.ll-too-much", {}, `${size(used.total - budget)} over`) : size(used.total),
        (budget !== null || editable) && h("span.ll-faint", {}, over ? " " : " of "),
        editable
          ? field(
              page,
              `@${name}`,
              "",
              budget === null ? "" : size(budget),
              edit(`@${name}`),
              props,
            )
          : budget !== null && h("span.ll-faint", {}, size(budget)),
      ),
      removable
        ? button("×", remove, {
            class: "ll-quiet ll-remove",
            "aria-label": `Remove ${name}`,
            title: `Remove ${name}, and move its units off it`,
          })
        : h("span"),
    ];
  });
  return h("div.ll-bars", {}, rows);
}

function addDevice(page) {
  const { is_plan: isPlan, memories } = page.state;
  const taken = (name) => memories.some((memory) => memory.name === name);
  const free = memories
    .map((_, i) => `${isPlan ? "cuda:" : "sim"}${i}`)
    .find((name) => !taken(name));
  const form = (page.ui.form ??= { name: free, size: "16 GiB", lacks: "" });
  // The form stays until the device is there, so that a refusal does not cost what was typed.
  if (form.sent && !page.waiting) {
    form.sent = false;
    if (!page.state.notice) {
      if (page.root.querySelector(".ll-add:focus-within")) focusAddDevice(page);
      return void Object.assign(page.ui, { form: null, adding: false });
    }
  }
  const add = () => (
    (form.sent = true),
    page.send("add", { name: form.name, size: form.size, lacks: form.lacks })
  );
  const input = (key, label, placeholder) =>
    h(
      "label.ll-field",
      {},
      label,
      h("input.ll-input", {
        value: form[key],
        placeholder,
        oninput: (event) => (form[key] = event.target.value),
        onkeydown: (event) => event.key === "Enter" && add(),
      }),
    );
  const about = isPlan
    ? "A name such as cuda:1 is that GPU. Any other is a simulated device."
    : "A simulated device computes on the CPU, with a memory of its own.";
  return h(
    "div.ll-row.ll-add",
    {},
    input("name", "Name"),
    input("size", "Memory"),
    input("lacks", "Lacks", "nothing"),
    button("Add", add, { class: "ll-primary" }),
    h("p.ll-faint.ll-small", {}, about),
  );
}

export default view("split", draw);
