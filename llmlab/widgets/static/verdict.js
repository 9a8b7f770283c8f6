import { h } from "./dom.js";
import { button, spacer, view } from "./common.js";

const SIGNS = { bad: "✕", doubt: "!", good: "✓", none: "…" };

function draw(page) {
  const { state } = page;
  const act = (action, args) => () => page.send(action, args);
  const actions = [
    button("Repair", act("repair"), {
      off: !state.can_repair || state.search,
      class: state.mood === "bad" && !state.fix && "ll-primary",
      title: "Search for the cheapest change that is finite and close to float32",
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
      h("div.ll-row", {}, actions),
    ),
    state.search &&
      h(
        "div.ll-part.ll-row",
        {},
        h("span.ll-trying", {}, `Searching. ${state.search}`),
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

function proposal({ summary, calls }, act) {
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
  );
}

function against({ against: { kl, changes, shared, rests, rows }, stale }, act) {
  const row = (name, index) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, name),
      ["verdict", "prompt", "token", "memory"].map((key) => h("td", {}, rows[index][key])),
      h(
        "td.ll-continuation",
        {},
        h("span.ll-faint", {}, shared),
        rests[index] && h("mark", {}, rests[index]),
      ),
    );
  const titles = ["", "Result", "Prompt", "Each token", "Weights and cache", "Text"];
  return h(
    "div.ll-part.ll-against",
    { class: stale && "ll-stale" },
    h(
      "div.ll-row",
      {},
      h("b", {}, kl),
      h("span.ll-faint", {}, changes && `with ${changes}`),
      spacer(),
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
        ["Baseline", "This run"].map(row),
      ),
    ),
  );
}

export default view("verdict", draw);
