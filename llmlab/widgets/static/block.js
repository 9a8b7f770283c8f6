// The open block: its sites, a histogram, token × channel values, and attention by head.
import { h } from "./dom.js";
import { button, clamp, header, notice, range, spacer, unitName, whole } from "./common.js";
import {
  MARKS,
  VIRIDIS,
  gradient,
  kindOf,
  matrix,
  number,
  paint,
  palette,
  ticks,
  tokenText,
  typed,
  viridis,
} from "./cells.js";
import { columnWords, expertLabels, expertsRoom, planeAbout } from "./planes.js";
import { siteFrame } from "./site_list.js";

const weight = (x) => kindOf(x) || viridis(Math.sqrt(x));

export function blockPanel(page, width) {
  const { state } = page;
  const block = page.get("_block");
  const depth = page.assumed.opened === undefined ? state.opened : page.assumed.opened;
  if (depth === null) return null;
  const open = (to) => () =>
    page.send(
      "open",
      { depth: to, site: to === null ? null : (block.site ?? null) },
      { opened: to },
    );
  const name = unitName(state.units[depth]);
  const ready = block.unit === state.units[depth];
  const side = width >= 820 ? 380 : 0;
  const room = side ? width - side - 24 : width;
  return h(
    "section.ll-block",
    { "aria-label": name },
    header(
      name[0].toUpperCase() + name.slice(1),
      !ready && !block.error && h("span.ll-faint", {}, "Running it again…"),
      spacer(),
      h(
        "span.ll-group",
        {},
        button("↑", open(depth - 1), { off: depth === 0, "aria-label": "The block before" }),
        button("↓", open(depth + 1), {
          off: depth === state.units.length - 1,
          "aria-label": "The block after",
        }),
      ),
      button("Close", open(null)),
    ),
    block.error && notice(block.error),
    ready &&
      h(
        "div.ll-inside",
        {
          class: state.block_stale && "ll-stale",
          style: `grid-template-columns: ${side ? `${side}px` : ""} 1fr`,
        },
        sites(page, block),
        h("div.ll-details", {}, block.histogram && histogram(block, room), values(page, block, room)),
      ),
    ready &&
      block.attention &&
      h("div", { class: state.block_stale && "ll-stale" }, attention(page, block, width)),
  );
}

function counts({ nan, posinf, neginf }) {
  return [nan, posinf, neginf].flatMap((n, i) => (n ? `${whole(n)} ${MARKS[i + 1].label}` : []));
}

function sites(page, block) {
  const logs = block.sites.filter((row) => row.absmax > 0).map((row) => Math.log(row.absmax));
  const limits = block.sites
    .filter((row) => row.dtype === "float16")
    .map((row) => Math.log(row.limit));
  const [low, high] = [Math.min(...logs) - 1, Math.max(...logs, ...limits)];
  const chosen = page.assumed.site ?? block.site;
  const line = (row) => {
    const share = row.absmax > 0 ? (Math.log(row.absmax) - low) / (high - low) : 0;
    const bad = counts(row).join(", ");
    return h(
      "button.ll-site",
      {
        type: "button",
        class: [bad && "ll-spoiled", row.site === block.onset && "ll-onset-site"],
        "aria-pressed": row.site === chosen,
        title: `${row.site}: ${row.op || "passed on"} in ${row.dtype}${row.backend ? `, by ${row.backend}` : ""}. ${bad}`,
        onclick: () => page.send("site", { site: row.site }, { site: row.site }),
      },
      h("span.ll-site-name", {}, row.site),
      h("span.ll-faint", {}, row.backend),
      row.words
        ? h("span.ll-faint.ll-site-words", {}, row.words)
        : [
            h("span.ll-gauge", {}, h("span", { style: `width: ${100 * share}%` })),
            h("span.ll-number", {}, row.absmax === null ? "none" : number(row.absmax)),
          ],
      h(
        "span.ll-signs",
        { "aria-label": bad || null },
        [row.nan, row.posinf, row.neginf].map((n, i) => n > 0 && MARKS[i + 1].sign),
      ),
    );
  };
  const about = limits.length
    ? "largest finite, up to float16's limit"
    : "largest finite magnitude";
  const names = block.sites.map((row) => row.site);
  const list = siteFrame(names, chosen, block.sites.map(line));
  return h("div.ll-sites", {}, caption("Sites", about), list);
}

function caption(title, about, ...more) {
  return h(
    "div.ll-row.ll-caption",
    {},
    h("b", {}, title),
    h("span.ll-faint", {}, about),
    spacer(),
    more,
  );
}

function histogram(block, width) {
  const { first, counts: bins, zeros } = block.histogram;
  const row = block.sites.find((each) => each.site === block.site);
  const [left, top, height] = [40, 16, 84];
  const limit = Math.log2(row.limit);
  const near = row.dtype === "float16" || limit < first + bins.length + 20;
  const [low, high] = [first - 1, Math.max(first + bins.length, near ? limit : -Infinity) + 2];
  const x = (exponent) => left + ((exponent - low) / (high - low)) * (width - left);
  const most = Math.max(...bins, 10);
  const y = (count) => top + height * (1 - Math.log(count * 2) / Math.log(most * 2));
  const bars = bins.map(
    (count, i) =>
      count > 0 &&
      h(
        "rect.ll-bin",
        {
          x: x(first + i),
          y: y(count),
          width: Math.max(x(1) - x(0) - 1, 1),
          height: top + height - y(count),
        },
        h(
          "title",
          {},
          `${whole(count)} from ${number(2 ** (first + i))} to ${number(2 ** (first + i + 1))}`,
        ),
      ),
  );
  const decades = range(90)
    .map((i) => i - 45)
    .filter((d) => d > low * 0.30103 && d < (high - 1) * 0.30103);
  const every = Math.ceil(decades.length / (width / 64));
  const others = [...(zeros ? [`${whole(zeros)} zero`] : []), ...counts(row)];
  const limitWords = `${row.dtype}'s limit, ${number(row.limit)}`;
  return h(
    "div",
    {},
    caption(
      block.site,
      "values by magnitude",
      others.length > 0 &&
        h("span", { class: counts(row).length && "ll-alarm" }, `and ${others.join(", ")}`),
    ),
    h(
      "svg.ll-histogram",
      { width, height: top + height + 18, role: "img", "aria-label": `Histogram of ${block.site}` },
      h("line.ll-rule", { x1: left, x2: width, y1: top + height, y2: top + height }),
      [1, most].map((n) =>
        h(
          "text",
          { x: left - 4, y: y(n) + 4, "text-anchor": "end" },
          n.toLocaleString("en-US", { notation: "compact" }),
        ),
      ),
      bars,
      decades
        .filter((d) => d % every === 0)
        .map((d) =>
          h(
            "text",
            { x: x(d / 0.30103), y: top + height + 14, "text-anchor": "middle" },
            number(10 ** d),
          ),
        ),
      near && h("line.ll-limit", { x1: x(limit), x2: x(limit), y1: 2, y2: top + height }),
      h(
        "text.ll-limit-words",
        { x: near ? x(limit) - 5 : width, y: 11, "text-anchor": "end" },
        near ? limitWords : `${limitWords} →`,
      ),
    ),
  );
}

function values(page, block, width) {
  const plane = block.values;
  const about = planeAbout(plane, block.head);
  const height = clamp(plane.size[0] * 14, 60, plane.chosen || plane.kind === "choice" ? 400 : 180);
  return h(
    "div",
    {},
    caption(block.site, about, scale(block, plane)),
    picture(page, "valueCursor", block, plane, width, height),
  );
}

function scale(block, plane) {
  const [low, high] = plane.scale ? [-plane.scale[1], plane.scale[1]] : [0, plane.most ?? 1];
  const bar = h("span.ll-ramp.ll-short", { style: gradient(plane.scale ? block.signed : VIRIDIS) });
  return h("span.ll-row.ll-faint", {}, number(low), bar, number(high));
}

function picture(page, name, block, plane, width, height) {
  const cells = typed(Float32Array, plane.cells);
  const texts = page.state.map?.texts ?? [];
  const [rows, columns] = plane.size;
  const signed = plane.scale && palette(block.signed);
  const [linear, most] = plane.scale ?? [];
  const colour = signed
    ? (x) => kindOf(x) || signed(0.5 + Math.asinh(x / linear) / Math.asinh(most / linear) / 2)
    : plane.kind === "choice"
      ? (x) => kindOf(x) || (x >= 0 && viridis(x / plane.most))
      : weight;
  const rowAt = (row) => plane.rows?.[row] ?? row;
  const covered = (index, axis) => [
    index * plane.strides[axis],
    Math.min((index + 1) * plane.strides[axis], plane.shape[axis]) - 1,
  ];
  const spell = (word, [a, b]) => (a === b ? `${word} ${a}` : `${word}s ${a}–${b}`);
  const token = (word, at) =>
    spell(word, at) + (at[0] === at[1] && texts[at[0]] ? ` ${JSON.stringify(texts[at[0]])}` : "");
  const describe = (row, column) => {
    const across = covered(column, 1);
    const value = cells[row * columns + column];
    const unchosen = plane.kind === "choice" && value < 0 && "not chosen";
    return [
      plane.by_key && column > row ? "masked" : unchosen || number(value),
      token(plane.rows ? "after token" : "token", covered(rowAt(row), 0)),
      plane.by_key ? token("key", across) : columnWords(plane, row, across),
      plane.strides[0] * plane.strides[1] > 1 && "the largest in magnitude among them",
    ];
  };
  const left = 72;
  const named = plane.strides[0] === 1 && height / rows >= 12 && texts.length >= rows;
  const at = (position, axis, length) =>
    ((position + 0.5) / (plane.size[axis] * plane.strides[axis])) * length;
  const beside = expertsRoom(plane, width - left, height);
  const inner = plane.by_key
    ? Math.min(width - left, Math.max(height * 1.6, 120))
    : width - left - beside;
  const label = (t) => (named ? `${[...tokenText(texts[t])].slice(0, 8).join("")} ${t}` : t);
  const side = (y, t) => h("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, label(t));
  const experts = expertLabels(plane, (c) => left + at(c - 0.5, 1, inner), height, beside);
  return h(
    "div.ll-plot",
    { style: `padding: 0 0 18px ${left}px`, class: plane.kind === "choice" && "ll-load" },
    matrix(page, name, [cells], {
      rows,
      columns,
      width: inner,
      height,
      describe,
      label: plane.by_key ? "Query by key." : `${planeAbout(plane).replace("×", "by")}.`,
      cell: (row, column) =>
        plane.by_key && column > row ? null : colour(cells[row * columns + column]),
    }),
    h(
      "svg.ll-overlay",
      { "aria-hidden": true },
      plane.rows
        ? (named ? range(rows) : ticks(rows, height / 30)).map((row) =>
            side(((row + 0.5) / rows) * height, covered(rowAt(row), 0)[1]),
          )
        : (named ? range(rows) : ticks(plane.shape[0], height / 30)).map((t) =>
            side(at(t, 0, height), t),
          ),
      experts ??
        ticks(plane.shape[1], inner / (plane.shape[1] > 100 ? 56 : 20)).map((c) =>
          h("text", { x: left + at(c, 1, inner), y: height + 13, "text-anchor": "middle" }, c),
        ),
    ),
  );
}

function attention(page, block, width) {
  const { note, thumbnails, side, heads, pattern } = block.attention;
  const cells = typed(Float32Array, thumbnails);
  const size = heads > 32 ? 40 : heads > 16 ? 56 : 72;
  const chosen = page.assumed.head ?? block.head;
  const thumbnail = (head) => {
    const cell = (row, column) =>
      column <= row && weight(cells[(head * side + row) * side + column]);
    const after = (canvas) =>
      paint(canvas, [cells, head], { rows: side, columns: side, width: size, height: size, cell });
    const onclick = () => page.send("head", { head }, { head });
    return h(
      "button.ll-head",
      { type: "button", "aria-pressed": head === chosen, "aria-label": `Head ${head}`, onclick },
      h("canvas", { style: `width: ${size}px; height: ${size}px`, after }),
      h("span", {}, head),
    );
  };
  return [
    caption("Attention by head", note ? "" : "as the kernel computed it", scale(block, pattern)),
    note && h("p.ll-recomputed.ll-small", {}, `This pattern is ${note}.`),
    h(
      "div.ll-attention",
      {},
      h("div.ll-heads", {}, range(heads).map(thumbnail)),
      h(
        "div",
        {},
        h("p.ll-faint.ll-small.ll-over-plot", {}, `head ${block.head}, query × key`),
        picture(page, "headCursor", block, pattern, Math.min(width / 2, 340), 168),
      ),
    ),
  ];
}
