// Tables sort by a click on a heading, and a long table stays short until it is opened.
const SHORT = 12;
const SCALES = { ns: 1e-9, µs: 1e-6, ms: 1e-3, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40 };
const words = new Intl.Collator("en", { numeric: true });

function number(text) {
  const match = text.replaceAll(",", "").replace("−", "-").match(/(-?[\d.]+) ?(\S*)/);
  return match ? Number(match[1]) * (SCALES[match[2]] ?? 1) : NaN;
}

function sort(table, heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const text = (row) => row.cells[heading.cellIndex].textContent;
  const order = heading.matches(".number") ? (a, b) => number(a) - number(b) : words.compare;
  const rows = [...table.tBodies[0].rows];
  rows.sort((a, b) => !text(a) - !text(b) || sign * order(text(a), text(b)));
  table.tBodies[0].append(...rows);
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
}

function button(label, onclick) {
  return Object.assign(document.createElement("button"), { textContent: label, onclick });
}

for (const table of document.querySelectorAll(".table table")) {
  const count = table.tBodies[0].rows.length;
  for (const heading of count > 2 ? table.tHead.rows[0].cells : []) {
    heading.replaceChildren(button(heading.textContent, () => sort(table, heading)));
  }
  if (count > SHORT + 3) {
    const label = () => (table.classList.toggle("short") ? `Show all ${count} rows` : "Show fewer");
    const toggle = button(label(), () => (toggle.textContent = label()));
    table.parentNode.after(Object.assign(toggle, { className: "more" }));
  }
}

// Show a hint below an element for as long as `applies` is true.
function cue(element, text, applies) {
  const hint = Object.assign(document.createElement("p"), { className: "cue", textContent: text });
  element.after(hint);
  new ResizeObserver(() => (hint.hidden = !applies())).observe(element);
}

for (const box of document.querySelectorAll(".table, .output:not(:has(.table)), .listing pre")) {
  cue(box, "Scroll sideways for more columns →", () => box.scrollWidth > box.clientWidth + 1);
}

for (const plot of document.querySelectorAll(".plot")) {
  plot.onclick = () => plot.classList.toggle("enlarged");
  cue(plot, "Tap the plot to enlarge it, and again to shrink it.", () => plot.clientWidth < 700);
}

// Links to other files of the run work only while this page is in its folder on disk, or on an
// ordinary web server. Jupyter serves a page in a sandbox, from which it refuses such links.
const home = document.querySelector("[data-home]")?.dataset.home ?? "";
const isSandboxed = origin === "null" && location.protocol !== "file:";
const linksWork = !isSandboxed && decodeURIComponent(location.pathname).endsWith(home);
for (const link of document.querySelectorAll("a.local")) {
  link.hidden &&= !linksWork;
  if (linksWork) link.href ||= link.dataset.href;
  else link.removeAttribute("href");
}
