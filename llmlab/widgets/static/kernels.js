import { h } from "./dom.js";
import {
  button,
  clamp,
  dragRange,
  ends,
  header,
  rangeAfterKey,
  span,
  stretches,
  swatch,
  unitAxis,
  view,
} from "./common.js";

const LABELS = 84; // the fewest pixels for the names of the rows
const LETTER = 6.6; // pixels

function draw(page) {
  const { state, ui } = page;
  const n = state.units.length;
  const labels = Math.max(LABELS, ...state.rows.map(({ name }) => 7.4 * name.length + 6));
  const width = page.width - labels;
  if (
    !page.waiting &&
    !ui.dragging &&
    String(state.offer?.selection) !== String(ui.picked && [ui.picked.row, ...ends(ui.picked)])
  ) {
    const [row, anchor, focus] = state.offer?.selection ?? []; // made where it is also on display
    ui.picked = row && { row, anchor, focus };
  }
  const index = state.rows.findIndex((row) => row.name === ui.picked?.row);
  const picked = index < 0 ? null : ui.picked;
  const select = (next) => {
    Object.assign(ui, { picked: next, dragging: false });
    const [first, last] = next ? ends(next) : [0, 0];
    page.send("select", { row: next?.row ?? null, first, last });
  };

  const onkeydown = (event) => {
    const rows = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const row = state.rows[clamp(index + (rows ?? 0), 0, state.rows.length - 1)].name;
    const moved = rangeAfterKey(event, picked, n);
    if (moved) select({ row, ...moved });
    else if (rows) select({ anchor: 0, focus: n - 1, ...picked, row });
    else if (event.key === "a" || event.key === " ") select({ row, anchor: 0, focus: n - 1 });
    else if (event.key === "Escape") select(null);
    else if (event.key === "Enter") page.root.querySelector(".ll-choices button")?.focus();
    else return;
    event.preventDefault();
  };

  const line = ({ name, cells }) => {
    const onpointerdown = (event) => {
      const pick = (units) => page.set({ dragging: true, picked: { row: name, ...units } });
      dragRange(event, picked, n, pick, (released) => select(released ? ui.picked : null));
      page.root.querySelector(".ll-grid").focus({ preventScroll: true });
    };
    const bands = stretches(cells).map(({ value, first, last }) => {
      const { text, how, note, detail, fill } = state.kinds[value];
      const room = ((last + 1 - first) * width) / n / LETTER;
      const where =
        first === last ? state.units[first] : `${state.units[first]} to ${state.units[last]}`;
      return h(
        "div.ll-band",
        {
          class: [`ll-${how}`, room < 6 && "ll-tight"],
          style: span(first, last, n) + (fill ? `; background-color: ${fill}` : ""),
          title: text && `${name} in ${where}: ${text}${note && ` (${note})`}${detail && `\n${detail}`}`,
        },
        room > 3 ? shorten(text, how, room) : room > 1.2 && fill && [...text][0],
        note && room > text.length + note.length + 2 && h("span.ll-faint", {}, ` ${note}`),
      );
    });
    const all = () => select({ row: name, anchor: 0, focus: n - 1 });
    return [
      h(
        "button.ll-name",
        { type: "button", tabindex: -1, title: `Select all of ${name}`, onclick: all },
        name,
      ),
      h(
        "div.ll-line",
        { "data-row": name, style: `--ll-units: ${width / n < 7 ? 1 : n}`, onpointerdown },
        bands,
        picked?.row === name && h("div.ll-selected", { style: span(...ends(picked), n) }),
      ),
    ];
  };

  const help =
    "Kernels by op and unit. Arrows select, Shift extends, Space takes the row, Enter goes to the choices.";
  return [
    header("Kernels and precision"),
    h(
      "div.ll-grid",
      {
        tabindex: 0,
        role: "application",
        "aria-label": help,
        onkeydown,
        style: `grid-template-columns: ${labels}px 1fr`,
      },
      h("span"),
      unitAxis(state.units, width),
      state.rows.map(line),
    ),
    legend(state, width),
    state.problem &&
      h(
        "div.ll-problem",
        { role: "status" },
        h("span", {}, state.problem),
        button("Use auto there", () => {
          page.root.querySelector(".ll-grid").focus({ preventScroll: true });
          page.send("mend");
        }),
      ),
    h("div.ll-offer", { "aria-live": "polite" }, offer(page, picked)),
    state.warning && h("p.ll-problem.ll-warning.ll-small", { role: "status" }, state.warning),
  ];
}

// A key for each colour. Where a row has no band wide enough for the name, the key says where it is.
function legend({ kinds, rows, units }, width) {
  const bands = rows.flatMap(({ name, cells }) =>
    stretches(cells).map(({ value, first, last }) => ({
      ...kinds[value],
      row: name,
      room: ((last + 1 - first) * width) / units.length / LETTER,
      where: `${name} in ${units[first]}${last > first ? `-${units[last]}` : ""}`,
    })),
  );
  const key = ([text, its]) => {
    const named = new Set(its.filter((band) => band.room >= text.length).map((band) => band.row));
    const places = its.filter((band) => !named.has(band.row)).map((band) => band.where);
    const listed = places.slice(0, 3).join(", ") + (places.length > 3 ? ", …" : "");
    const where = listed && h("span.ll-faint", {}, ` (${named.size ? "also " : ""}${listed})`);
    return h("span", {}, swatch(its[0].fill), text, where);
  };
  const coloured = bands.filter((band) => band.fill);
  const keys = [...Map.groupBy(coloured, (band) => band.text)].map(key);
  return h("div.ll-row.ll-backends.ll-small", {}, keys);
}

function shorten(text, how, room) {
  if (text.length <= room) return text;
  if (how === "idle") return text.startsWith("fused") && room > 5 && "fused";
  return text.replace(/^(b?)float/, (_, b) => (b ? "bf" : "fp"));
}

function offer(page, picked) {
  if (!picked)
    return h("p.ll-faint", {}, "Select a cell, drag over a range, or click a row's name.");
  const [first, last] = ends(picked);
  const { offer: known, units } = page.state;
  if (String(known?.selection) !== String([picked.row, first, last])) {
    return h(
      "p.ll-faint",
      {},
      `${picked.row} in ${units[first]}${last > first ? ` to ${units[last]}` : ""}`,
    );
  }
  if (!known.choices.length) return h("p.ll-faint", {}, known.absent);
  const target = `${picked.row} ${known.blocks}`;
  const assumed = page.assumed[target];
  const chip = ({ name, current, refusal }) =>
    button(
      name,
      () => page.send("choose", { row: picked.row, first, last, name }, { [target]: name }),
      {
        off: refusal,
        title: refusal || null,
        "aria-pressed": assumed ? assumed === name : current,
      },
    );
  const reasons = Map.groupBy(
    known.choices.filter((c) => c.refusal),
    (c) => c.refusal,
  );
  return [
    h(
      "div.ll-row.ll-choices",
      {},
      h("span", {}, h("b", {}, picked.row), ` in ${known.blocks}`),
      known.choices.map(chip),
    ),
    [...reasons].map(([why, all]) =>
      h("p.ll-faint.ll-small", {}, `${all.map((c) => c.name).join(", ")}: ${why}`),
    ),
    known.note && h("p.ll-faint.ll-small", {}, known.note),
  ];
}

export default view("kernels", draw);
