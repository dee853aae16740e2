// The live tree. The kernel chooses the rows, and sends the HTML of those that have changed.
// It has escaped all that a model or a snippet wrote.

const MILLISECONDS_FOR_THE_FINAL_TREE = 10_000;

function scrolls(el) {
  return el.scrollHeight > el.clientHeight && /auto|scroll/.test(getComputedStyle(el).overflowY);
}

function parsed(html) {
  return Object.assign(element("template"), { innerHTML: html }).content.firstChild;
}

// Makes `old` look like `fresh`. What is kept of it keeps its focus, selection and scrolling.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !old.attributes) return old.replaceWith(fresh);
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const follows = old.nodeName === "PRE" && old.scrollTop + old.clientHeight >= old.scrollHeight - 2;
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  after.forEach((child, n) => (before[n] ? morph(before[n], child) : old.append(child)));
  for (const child of before.slice(after.length)) child.remove();
  if (follows) old.scrollTop = old.scrollHeight;
}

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
  header = element("div");

  constructor(el, send) {
    const frame = element("div", "orc orc-live");
    frame.append(this.header, this.list);
    el.append(frame);
    this.header.addEventListener("click", ({ target }) => {
      if (!target.matches("button")) return;
      this.seeksFailure = true;
      send({ type: "failures" });
    });
    this.list.addEventListener("click", (event) => {
      const row = event.target.closest("summary, button")?.parentNode;
      if (!row) return;
      event.preventDefault(); // the kernel says what is open
      send({ type: row.matches("div") ? "more" : row.open ? "close" : "open", id: row.dataset.id });
    });
  }

  draw(frame) {
    this.frame = frame;
    morph(this.header, parsed(frame.header));
    this.list.style.cssText = frame.span;
    for (const [key, html] of Object.entries(frame.rows)) {
      if (this.rows.has(key)) morph(this.rows.get(key), parsed(html));
      else this.rows.set(key, parsed(html));
    }
    if (frame.order) {
      this.rows = new Map(frame.order.map((key) => [key, this.rows.get(key)]));
      arrange(this.list, [...this.rows.values()]);
    }
    if (this.seeksFailure) this.scrollToFailure();
  }

  // Shows all that had not ended as stopped, since it has gone with the kernel.
  lose() {
    morph(this.header, parsed(this.frame.headerIfLost));
    for (const row of this.list.querySelectorAll(".running, .waiting")) {
      row.className = row.className.replace(/running|waiting/, "cancelled");
      row.querySelector(".state").textContent = "stopped";
    }
    this.list.before(element("div", "orc-lost", "The kernel stopped before this run had ended."));
    for (const each of this.list.parentNode.querySelectorAll("button")) each.disabled = true;
  }

  // Gives the focus to the same row of the final tree, and keeps that row where it is on screen.
  passOnFocus() {
    const focused = [...this.rows.values()].find((row) => row.firstChild === document.activeElement);
    if (!focused) return;
    const { top } = focused.getBoundingClientRect();
    const ancestors = [];
    for (let above = this.list; above; above = above.parentElement) ancestors.push(above);
    const observer = new MutationObserver(() => {
      const selector = `summary:has(+ [data-node="${CSS.escape(focused.dataset.id)}"])`;
      const summary = ancestors.find((each) => each.isConnected).querySelector(selector);
      if (!summary) return;
      observer.disconnect();
      if (document.activeElement !== document.body) return;
      for (let above = summary.parentNode; (above = above.parentNode.closest("details")); ) {
        above.open = true;
      }
      summary.parentNode.open = focused.open;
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
    const failed = this.list.querySelector(".agent.error[open]");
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
