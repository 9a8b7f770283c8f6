import { h } from "./dom.js";
import { button, view } from "./common.js";

const SIGNS = { bad: "✕", doubt: "!", good: "✓", none: "…" };
const RUNS = ["Baseline", "This run"];

function draw(page) {
  const { state } = page;
  const act = (action, args) => () => page.send(action, args);
  const actions = [
    button("Repair", act("repair"), {
      off: !state.can_repair || state.search,
      class: state.mood === "bad" && !state.fix && "ll-primary",
      title: "Search for the cheapest change that is finite, close to float32 and free of faults",
    }),
    button(state.pinned ? "Pinned" : "Pin", act(state.pinned ? "unpin" : "pin"), {
      off: !state.ready,
      "aria-pressed": state.pinned,
      title: "Keep this run as the baseline for the next ones",
    }),
    button("Undo", () => page.send("undo", { click: Math.random() }), {
      off: !state.undo,
      title: state.undo ? `Undo: ${state.undo}` : "There is no change to undo",
    }),
  ];
  const checking = state.checking !== null && !page.lost;
  const checks = h(
    "label.ll-checks.ll-faint.ll-small",
    { title: "Run it again in the background, and judge every op against float32" },
    h("input", {
      type: "checkbox",
      onchange: ({ target: { checked: on } }) => page.send("check", { on }, { checks: on }),
      after: (box) => (box.checked = page.assumed.checks ?? state.checks),
    }),
    "Check each run",
    h("span.ll-checked", {}, checking && `${Math.floor(100 * state.checking)}%`),
  );
  return [
    h(
      "div.ll-said",
      { class: `ll-${state.mood}`, after: (said) => holdHeight(said, state.mood === "none") },
      h("span.ll-sign", { "aria-hidden": true }, SIGNS[state.mood]),
      h(
        "div.ll-words",
        { role: "status" },
        h(
          "p",
          {},
          h("b.ll-label", {}, state.label),
          " ",
          h("span.ll-sentence", {}, state.sentence),
        ),
        state.notes.map((note) => h("p.ll-faint.ll-small", {}, note)),
      ),
      h("div.ll-actions", {}, h("div.ll-row", {}, actions), checks),
    ),
    state.search &&
      h(
        "div.ll-part.ll-row",
        {},
        h("span.ll-trying", {}, `Searching: ${state.search}`),
        button("Cancel", act("discard")),
      ),
    state.fix && proposal(state.fix, act),
    state.against && against(state, act),
  ];
}

// Between two verdicts, so that the controls below do not jump under the pointer.
function holdHeight(element, hold) {
  element.style.minHeight = hold ? `${element.llHeight ?? 0}px` : "";
  element.llHeight = element.offsetHeight;
}

function proposal({ summary, notes, calls }, act) {
  return h(
    "div.ll-part.ll-fix",
    {},
    h(
      "div.ll-row",
      {},
      h("span.ll-words", {}, h("b.ll-label", {}, "Repair"), " ", summary),
      calls.length > 0 && button("Apply", act("apply"), { class: "ll-primary" }),
      button("Discard", act("discard")),
    ),
    calls.length > 0 && h("pre.ll-code", {}, calls.join("\n")),
    notes.map((note) => h("p.ll-small", {}, note)),
  );
}

function against({ against: { kl, changes, shared, rests, rows }, stale }, act) {
  const row = (name, index) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      h("td.ll-ending", {}, rows[index].verdict),
      ["prompt", "token", "memory"].map((key) => h("td", {}, rows[index][key])),
    );
  const text = (name, index) => [
    h("span.ll-faint.ll-small", {}, name),
    h(
      "p.ll-continuation",
      {},
      h("span.ll-faint", {}, shared),
      rests[index] && h("mark", {}, rests[index]),
    ),
  ];
  const titles = ["", "Result", "Prompt", "Each token", "Weights and cache"];
  return h(
    "div.ll-part.ll-against",
    { class: stale && "ll-stale" },
    h(
      "div.ll-row",
      {},
      h("p.ll-words", {}, h("b", {}, kl), h("span.ll-faint", {}, changes && ` with ${changes}`)),
      button("Unpin", act("unpin")),
    ),
    h(
      "table",
      {},
      h(
        "tbody",
        {},
        h(
          "tr",
          {},
          titles.map((t) => h("th", {}, t)),
        ),
        RUNS.map(row),
      ),
    ),
    (shared || rests.some(Boolean)) && h("div.ll-texts", {}, RUNS.map(text)),
  );
}

export default view("verdict", draw);
