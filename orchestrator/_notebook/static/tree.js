// The live tree. The kernel chooses the rows, and sends those that have changed.
// A row's elements are kept from frame to frame, and so are its focus, selection and scrolling.
// All text from a run is set with `textContent`, so none of it is ever parsed as markup.

const COUNTS = ["running", "waiting", "finished", "failed", "stopped"];
const COUNTS_SHOWN_AT_ZERO = ["running", "finished", "failed"];
const CELLS = ["kind", "name", "state", "failures", "brief", "spending", "time"];
const MILLISECONDS_FOR_THE_FINAL_TREE = 10_000;

const grouped = (number) => number.toLocaleString("en-US");

function duration(seconds) {
  return seconds < 1 ? `${Math.round(1000 * Math.max(seconds, 0))} ms` : `${seconds.toFixed(1)} s`;
}

function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function scrolls(el) {
  return el.scrollHeight > el.clientHeight && /auto|scroll/.test(getComputedStyle(el).overflowY);
}

class NodeRow {
  constructor(send) {
    this.el = button("", "", () => send({ type: this.row.open ? "close" : "open", id: this.row.id }));
    this.cells = Object.fromEntries(CELLS.map((name) => [name, element("span", `orc-${name}`)]));
    this.bar = element("i");
    const track = element("span", "orc-track");
    track.append(this.bar);
    this.el.append(...Object.values(this.cells), track);
  }

  update(row) {
    this.row = row;
    this.el.className = `orc-node orc-is-${row.kind} orc-is-${row.status}`;
    this.el.setAttribute("aria-expanded", row.open);
    for (const name of ["kind", "name", "state", "brief", "spending"]) {
      setText(this.cells[name], row[name]);
    }
    setText(this.cells.failures, row.failures ? `${grouped(row.failures)} failed below` : "");
  }

  tick({ started, now }) {
    const span = Math.max(now - started, 1e-6);
    const elapsed = (this.row.ended ?? now) - this.row.started;
    const left = Math.min((100 * (this.row.started - started)) / span, 99);
    setText(this.cells.time, duration(elapsed - this.row.waited));
    this.bar.style.left = `${left.toFixed(1)}%`;
    this.bar.style.width = `${Math.min((100 * elapsed) / span, 100 - left).toFixed(1)}%`;
  }
}

class BodyRow {
  el = element("div", "orc-body");
  fields = new Map();

  update(row) {
    const labels = row.fields.map((field) => field.label);
    for (const label of this.fields.keys()) {
      if (!labels.includes(label)) this.fields.delete(label);
    }
    arrange(this.el, row.fields.map((field) => this.field(field)));
  }

  field(field) {
    if (!this.fields.has(field.label)) {
      const made = { el: element("div", "orc-field"), pre: element("pre") };
      made.el.append(element("span", "orc-label", field.label), made.pre);
      this.fields.set(field.label, made);
    }
    const shown = this.fields.get(field.label);
    const content = JSON.stringify(field);
    if (shown.content !== content) {
      const { pre } = shown;
      const follows = shown.content && pre.scrollTop + pre.clientHeight >= pre.scrollHeight - 2;
      shown.content = content;
      pre.className = field.problem ? "orc-problem" : "";
      pre.replaceChildren(...(field.images ?? []).map(image));
      for (const [kind, text] of field.spans ?? []) {
        pre.append(kind ? element("span", `orc-${kind}`, text) : text);
      }
      if (follows) pre.scrollTop = pre.scrollHeight;
    }
    return shown.el;
  }
}

function image(source) {
  const [, type, kind] = source.match(/^data:((\w+)[^;]*)/);
  if (kind === "audio" || kind === "video") {
    return Object.assign(element(kind), { src: source, controls: true, preload: "none" });
  }
  if (kind !== "image") {
    return Object.assign(element("a"), { href: source, download: "document", textContent: `${type} ` });
  }
  return Object.assign(element("img"), { src: source, alt: "An image that the snippet showed" });
}

class MoreRow {
  constructor(send) {
    this.el = element("div", "orc-more");
    this.button = button("orc-link", "", () => send({ type: "more", id: this.id }));
    this.note = element("span");
    this.el.append(this.button, this.note);
  }

  update({ id, hidden, omitted }) {
    this.id = id;
    this.button.hidden = !hidden;
    setText(this.button, `Show more (${grouped(hidden)} hidden)`);
    setText(this.note, omitted ? `${grouped(omitted)} more are not kept in the trace` : "");
  }
}

const ROW_CLASSES = { node: NodeRow, body: BodyRow, more: MoreRow };

// Gives `parent` these children, and moves none that is in its place already.
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

class Tree {
  rows = new Map();
  list = element("div", "orc-rows");
  spending = element("span", "orc-total");

  constructor(el, send) {
    this.send = send;
    this.counts = Object.fromEntries(COUNTS.map((name) => [name, element("span")]));
    this.counts.failed = button("", "", () => {
      this.seeksFailure = true;
      send({ type: "failures" });
    });
    this.counts.failed.title = "Show the agents that failed";
    const header = element("div", "orc-header");
    header.append(element("b", "", "Agents"), ...Object.values(this.counts), this.spending);
    const frame = element("div", "orc-live");
    frame.append(header, this.list);
    el.append(frame);
  }

  draw(frame) {
    this.frame = frame;
    this.drawHeader(frame);
    for (const [key, row] of Object.entries(frame.rows)) {
      if (!this.rows.has(key)) this.rows.set(key, new ROW_CLASSES[row.type](this.send));
      this.rows.get(key).update(row);
      this.rows.get(key).el.style.setProperty("--depth", row.depth);
    }
    if (frame.order) {
      this.rows = new Map(frame.order.map((key) => [key, this.rows.get(key)]));
      arrange(this.list, [...this.rows.values()].map((row) => row.el));
    }
    for (const row of this.rows.values()) row.tick?.(frame);
    if (this.seeksFailure) this.scrollToFailure();
  }

  drawHeader({ agents, spending, started, waited, now }) {
    for (const [name, target] of Object.entries(this.counts)) {
      const count = agents[name] ?? 0;
      target.className = count ? `orc-count orc-count-${name}` : "orc-count";
      target.hidden = !count && !COUNTS_SHOWN_AT_ZERO.includes(name);
      setText(target, `${grouped(count)} ${name}`);
    }
    this.counts.failed.disabled = !agents.failed;
    setText(this.spending, `${spending}, ${duration(now - started - waited)}`);
  }

  // Shows all that had not ended as stopped, since it has gone with the kernel.
  lose() {
    const { running = 0, waiting = 0, stopped = 0, ...ended } = this.frame.agents;
    this.drawHeader({ ...this.frame, agents: { ...ended, stopped: stopped + running + waiting } });
    this.counts.running.hidden = true;
    for (const shown of this.rows.values()) {
      if (["running", "waiting"].includes(shown.row?.status)) {
        shown.update({ ...shown.row, status: "cancelled", state: "stopped" });
      }
    }
    this.list.before(element("div", "orc-lost", "The kernel stopped before this run had ended."));
    for (const each of this.list.parentNode.querySelectorAll("button")) each.disabled = true;
  }

  // Gives the focus to the same row of the final tree, and keeps that row where it is on screen.
  passOnFocus() {
    const focused = [...this.rows.values()].find((row) => row.el === document.activeElement);
    if (!focused) return;
    const { top } = focused.el.getBoundingClientRect();
    const ancestors = [];
    for (let above = this.list; above; above = above.parentElement) ancestors.push(above);
    const observer = new MutationObserver(() => {
      const selector = `summary:has(+ [data-node="${CSS.escape(focused.row.id)}"])`;
      const summary = ancestors.find((each) => each.isConnected).querySelector(selector);
      if (!summary) return;
      observer.disconnect();
      if (document.activeElement !== document.body) return;
      for (let above = summary.parentNode; (above = above.parentNode.closest("details")); ) {
        above.open = true;
      }
      summary.parentNode.open = focused.row.open;
      summary.dataset.lmSuppressShortcuts = "true";
      summary.focus({ preventScroll: true });
      const scroller = ancestors.find((each) => each.isConnected && scrolls(each));
      // A reader who has scrolled away from the row is left there.
      if (top > 0 && top < innerHeight) scroller?.scrollBy(0, summary.getBoundingClientRect().top - top);
    });
    observer.observe(document.body, { childList: true, subtree: true });
    setTimeout(() => observer.disconnect(), MILLISECONDS_FOR_THE_FINAL_TREE);
  }

  scrollToFailure() {
    const failed = this.list.querySelector('.orc-is-agent.orc-is-error[aria-expanded="true"]');
    if (!failed) return;
    this.seeksFailure = false;
    this.list.scrollTop = failed.offsetTop - this.list.clientHeight / 3;
  }
}

export default {
  render({ model, el }) {
    let tree;
    return connect(model, el, {
      receive(frame) {
        if (frame.whole) tree ??= new Tree(el, (command) => model.send(command));
        tree?.draw(frame);
      },
      end: () => tree?.passOnFocus(),
      lose: () => tree?.lose(),
    });
  },
};
