// Draws the rows that page.py wrote. A row gets its elements only when it comes into view.
// Text from a trace is set as text. The only markup is the host's, for code and images.
"use strict";

const ROWS_AT_ONCE = 200;
const TAGS = { name: "b", state: "mark", below: "mark" };
const byId = (id) => document.getElementById(id);
const { cells: CELLS, rows: packed, texts } = JSON.parse(byId("data").textContent);
const rows = packed.map(
  ([parent, classes, cells, bar, fields, code, images, omitted, open, failures], index) => ({
    index, parent, classes, cells, bar, fields, code, images, omitted, failures,
    open: Boolean(open), openUnfiltered: false, shown: true, children: [],
  }),
);
for (const row of rows) {
  row.parent = rows[row.parent];
  row.parent?.children.push(row);
}

let drawn = new Map(); // for each row in the document, its element and how to draw its children
let room = 0; // how many more rows may be drawn before the page waits for a scroll
let pattern = null;
let isFiltered = false;
let lowerCase = null;

const continuations = new WeakMap();
const scrolling = new IntersectionObserver(
  (entries) => {
    room = ROWS_AT_ONCE;
    for (const entry of entries) {
      if (entry.isIntersecting && entry.target.isConnected) continuations.get(entry.target)();
    }
  },
  { rootMargin: "800px" },
);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function counted(number, noun, plural = `${noun}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
}

function markMatches(parent) {
  if (!pattern) return parent;
  const walker = document.createTreeWalker(parent, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes) {
    const parts = node.data.split(pattern, 401);
    if (parts.length === 1) continue;
    const rest = node.data.slice(parts.join("").length);
    node.replaceWith(...parts.map((part, n) => (n % 2 ? element("mark", "hit", part) : part)), rest);
  }
  return parent;
}

function heading(row) {
  const summary = element("summary");
  const figures = element("span", "figures");
  CELLS.forEach((name, n) => {
    if (!row.cells[n]) return;
    const cell = element(TAGS[name] ?? "span", name, texts[row.cells[n]]);
    if (["name", "state", "brief"].includes(name)) markMatches(cell);
    (name.startsWith("figure") ? figures : summary).append(cell, " ");
  });
  const bar = element("i");
  bar.style.cssText = `--from:${row.bar[0]};--for:${row.bar[1]}`;
  figures.append(element("span", "track", bar));
  summary.append(figures);
  return summary;
}

function field(label, content, isProblem) {
  const value = markMatches(element("pre", "", content));
  return element("div", isProblem ? "row problem" : "row", element("small", "note", label), value);
}

function markup(number) {
  const template = element("template");
  template.innerHTML = texts[number];
  return template.content;
}

// Returns the body of a row, and a function that draws its children as far as a given one.
function body(row) {
  const inside = element("div", "in");
  const [given, ...results] = row.fields;
  if (given?.[1]) inside.append(field(texts[given[0]], row.code ? markup(row.code) : texts[given[1]]));
  const children = row.children.filter((child) => child.shown);
  const more = element("div", "note");
  inside.append(more);
  let next = 0;
  function drawChildren(until = null) {
    while (next < children.length && (room > 0 || children[next].index <= until?.index)) {
      more.before(draw(children[next++]));
    }
    scrolling.unobserve(more); // observing it anew reports whether it is still in view
    more.textContent = counted(children.length - next, "more row");
    if (next < children.length) scrolling.observe(more);
    else more.remove();
  }
  continuations.set(more, drawChildren);
  drawChildren();
  if (row.omitted) inside.append(element("div", "note", texts[row.omitted]));
  if (row.images) inside.append(field("images", markup(row.images)));
  for (const [label, value, isProblem] of results) {
    inside.append(field(texts[label], texts[value], isProblem));
  }
  return [inside, drawChildren];
}

function draw(row) {
  room -= 1;
  const details = element("details", texts[row.classes], heading(row));
  const view = { details, drawChildren: null, fill };
  function fill() {
    if (view.drawChildren) return;
    const [inside, drawChildren] = body(row);
    view.drawChildren = drawChildren;
    details.append(inside);
  }
  drawn.set(row, view);
  details.open = row.open;
  if (row.open) fill();
  details.addEventListener("toggle", () => {
    if (!details.isConnected) return;
    row.open = details.open;
    if (row.open && !view.drawChildren) {
      room = ROWS_AT_ONCE;
      fill();
    }
  });
  return details;
}

function redraw() {
  scrolling.disconnect();
  drawn = new Map();
  room = ROWS_AT_ONCE;
  byId("tree").replaceChildren(...(rows[0].shown ? [draw(rows[0])] : []));
}

// Returns a test of whether a row has these words. Each distinct text is searched only once.
function searchFor(words) {
  lowerCase ??= texts.map((text) => text.toLowerCase());
  const has = lowerCase.map((text) => text.includes(words));
  const named = [CELLS.indexOf("name"), CELLS.indexOf("state")];
  return (row) =>
    row.fields.length > 0 &&
    (named.some((n) => has[row.cells[n]]) || row.fields.some(([, value]) => has[value]));
}

function filter() {
  const words = byId("search").value.trim();
  const onlyFailures = byId("only-failures").checked;
  const wasFiltered = isFiltered;
  isFiltered = Boolean(words) || onlyFailures;
  pattern = words ? new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
  for (const row of rows) {
    if (!wasFiltered) row.openUnfiltered = row.open;
    row.shown = !isFiltered;
    row.open = !isFiltered && row.openUnfiltered;
  }
  let found = 0;
  if (isFiltered) {
    const hasWords = words ? searchFor(words.toLowerCase()) : () => true;
    const matches = rows.filter((row) => (!onlyFailures || row.failures) && hasWords(row));
    for (const match of matches) {
      found += words ? 1 : match.failures;
      for (let row = match; row && !row.shown; row = row.parent) row.shown = row.open = true;
    }
    // The work inside something that was searched for is there to be opened.
    for (const match of words && !onlyFailures ? matches : []) showInside(match);
  }
  const total = words ? counted(found, "match", "matches") : counted(found, "failure");
  byId("found").textContent = isFiltered ? total : "";
  redraw();
}

function showInside(row) {
  for (const child of row.children) {
    if (child.shown) continue;
    child.shown = true;
    showInside(child);
  }
}

function openAll(open) {
  for (const row of rows) row.open = open;
  rows[0].open = true;
  redraw();
}

function goTo(hash) {
  const target = rows[/^#row-(\d+)$/.exec(hash)?.[1]];
  if (!target) return;
  if (!target.shown) {
    byId("search").value = "";
    byId("only-failures").checked = false;
    filter();
  }
  const path = [];
  for (let row = target; row; row = row.parent) path.unshift(row);
  path.forEach((row, n) => {
    const view = drawn.get(row);
    row.open = view.details.open = true;
    room = row === target ? ROWS_AT_ONCE : 0;
    view.fill();
    view.drawChildren(path[n + 1]);
  });
  const summary = drawn.get(target).details.firstChild;
  document.querySelector(".chosen")?.classList.remove("chosen");
  summary.classList.add("chosen");
  summary.focus({ preventScroll: true });
  summary.scrollIntoView({ block: "center" });
}

// The summary can fill the window, so each control brings the top of the tree into view.
function control(id, event, act) {
  byId(id).addEventListener(event, () => {
    act();
    document.querySelector(".explorer").scrollIntoView();
  });
}

control("search", "input", filter);
control("only-failures", "change", filter);
control("expand", "click", () => openAll(true));
control("collapse", "click", () => openAll(false));
window.addEventListener("hashchange", () => goTo(location.hash));
document.addEventListener("click", (event) => {
  // A second click on a link does not change the address, and so needs a handler of its own.
  const link = event.target.closest("a");
  if (link?.hash === location.hash) goTo(link.hash);
});
filter();
goTo(location.hash);
