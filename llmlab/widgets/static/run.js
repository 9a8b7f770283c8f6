import { h } from "./dom.js";
import { button, field, header, notice, spacer, view } from "./common.js";

const NUMBERS = [
  ["max_new_tokens", "New tokens", "0"],
  ["temperature", "Temperature", "0"],
  ["top_k", "Top-k", "all"],
  ["top_p", "Top-p", "all"],
  ["seed", "Seed", "any"],
];

function draw(page) {
  const { state } = page;
  const running = state.running && !page.lost;
  const stopping = running && page.assumed.stopping;
  const cut = state.running && page.lost;
  const status = stopping ? "Stopping…" : cut ? "Ended with the kernel" : state.status;
  const drafts = (page.ui.drafts ??= {});
  const ask = (now, more = {}) => {
    const typed = { ...drafts, ...more };
    for (const name of Object.keys(drafts)) delete drafts[name];
    if (now || Object.keys(typed).length) page.send("ask", { typed, now }, typed);
  };
  const prompt = h("textarea.ll-input.ll-prompt", {
    "aria-label": state.takes_ids ? "Prompt, as token ids" : "Prompt",
    title: state.too_long ? "Too long to edit here" : "Enter runs. Shift+Enter starts a new line.",
    rows: 1,
    readonly: state.too_long,
    spellcheck: "false",
    value: drafts.prompt ?? page.assumed.prompt ?? state.fields.prompt,
    oninput: (event) => ((drafts.prompt = event.target.value), fit(event.target)),
    onblur: () => ask(false),
    onkeydown(event) {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      ask(true);
    },
    after: fit,
  });
  const numbers = NUMBERS.map(([name, label, placeholder]) =>
    field(page, name, label, state.fields[name], (text) => ask(false, { [name]: text }), {
      placeholder,
    }),
  );
  const pieces = state.pieces.map(({ text, change }) => [
    change && h("span.ll-change", { title: change }, change),
    h("span.ll-new", {}, text),
  ]);
  return [
    header(state.model, h("span.ll-faint", {}, state.about), spacer(), h("div.ll-row", {}, numbers)),
    h(
      "div.ll-ask",
      {},
      prompt,
      // The field keeps its focus, so that what was typed goes with this click, and can refuse it.
      button("Run", () => ask(true), {
        class: "ll-primary",
        onpointerdown: (event) => event.preventDefault(),
      }),
      button("Stop", () => page.send("stop", {}, { stopping: true }), {
        off: !running || stopping,
      }),
    ),
    h(
      "div.ll-result",
      {},
      h(
        "div.ll-text",
        {
          class: state.stale && "ll-stale",
          tabindex: 0,
          "aria-label": "Text",
          role: "region",
          after: follow,
        },
        h("span.ll-faint", {}, state.given),
        pieces,
      ),
      h("span.ll-status.ll-faint.ll-small", { role: "status" }, status),
      running && h("div.ll-progress", { style: `width: ${2 + 98 * state.share}%` }),
    ),
    state.error && notice(state.error),
  ];
}

function fit(box) {
  const key = `${box.clientWidth} ${box.value}`;
  if (!box.clientWidth || box.llFitted === key) return;
  box.llFitted = key;
  box.style.height = "0";
  box.style.height = `${Math.min(box.scrollHeight + 2, 90)}px`;
}

// Keeps the newest text in sight, unless the reader has scrolled up.
function follow(box) {
  const atEnd = box.scrollTop + box.clientHeight >= (box.llHeight ?? 0) - 4;
  if (atEnd) box.scrollTop = box.scrollHeight;
  box.llHeight = box.scrollHeight;
}

export default view("run", draw);
