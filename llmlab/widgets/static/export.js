import { h } from "./dom.js";
import { button, choice, header, spacer, view } from "./common.js";

const FILES = [
  ["report", "Report", "One HTML file: verdict, pictures, placement, kernels, versions and code"],
  ["trace", "Trace", "For llmlab.load_trace"],
  ["table", "CSV", "The statistics of each step and site"],
];

function draw(page) {
  const { state, ui } = page;
  if (ui.onMap !== state.on_map) ui.picture = ui.onMap = state.on_map;
  const name = state.pictures.some(([key]) => key === ui.picture)
    ? ui.picture
    : state.pictures[0][0];
  const picture = (type) =>
    button(type.toUpperCase(), () => page.request("picture", { name, file_type: type }), {
      off: !state.ready && name !== "split",
    });
  const file = ([kind, label, title]) =>
    button(label, () => page.request("file", { kind }), { off: !state.ready, title });
  const copy = async (code) => {
    ui.version = page.state.version;
    try {
      await navigator.clipboard.writeText(code);
      page.set({ code, copied: "Copied to the clipboard" });
    } catch {
      page.set({
        code,
        copied: "The browser keeps its clipboard closed. Select the code and copy it.",
      });
    }
  };
  return [
    header(
      "Export",
      choice("Picture", name, state.pictures, (key) => page.set({ picture: key })),
      h("span.ll-group", {}, ["png", "svg", "pdf"].map(picture)),
      h("span.ll-faint.ll-small", { role: "status" }, page.waiting ? "Preparing…" : ""),
      spacer(),
      FILES.map(file),
      button("Copy as code", () => page.request("code", {}, copy)),
    ),
    ui.code &&
      ui.version === state.version && [
        h("pre.ll-code", { tabindex: 0 }, ui.code),
        h(
          "div.ll-row",
          {},
          h("span.ll-faint", { role: "status" }, ui.copied),
          spacer(),
          button("Hide", () => page.set({ code: null })),
        ),
      ],
  ];
}

export default view("export", draw);
