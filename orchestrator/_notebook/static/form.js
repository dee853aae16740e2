// The form for one question or one approval. It never takes the focus.

// A form often appears where the last one was, and must not get the rest of a double click.
const MILLISECONDS_BEFORE_APPROVING = 500;
const MILLISECONDS_BETWEEN_SCROLLS = 100;
// A cell that is moved loses its view, and then gets another.
const MILLISECONDS_FOR_A_NEW_VIEW = 1000;

function controls(kind, reply) {
  const fields = element("fieldset", "orc-controls");
  const box = element("input");
  const isQuestion = kind === "question";
  box.type = "text";
  box.autocomplete = "off";
  box.placeholder = isQuestion ? "Your answer" : "Reason, if you deny it";
  box.setAttribute("aria-label", box.placeholder);

  const send = (approved, text) => {
    fields.disabled = true;
    reply({ type: "reply", approved, text });
  };
  const submit = () => send(isQuestion, box.value);
  box.addEventListener("keydown", (event) => {
    const isEnter = event.key === "Enter" && !event.isComposing && !event.repeat;
    if (isEnter && (isQuestion || box.value)) submit();
  });

  if (isQuestion) {
    fields.append(box, button("orc-primary", "Send", submit));
  } else {
    const approve = button("orc-primary", "Approve", () => send(true, ""));
    approve.disabled = true;
    setTimeout(() => (approve.disabled = false), MILLISECONDS_BEFORE_APPROVING);
    fields.append(approve, button("", "Deny", submit), box);
  }
  return fields;
}

// Calls `end` once: at the first of these events, or when the returned function is called.
function until(events, end) {
  const listening = new AbortController();
  const { signal } = listening;
  signal.addEventListener("abort", end);
  for (const name of events) {
    window.addEventListener(name, () => listening.abort(), { capture: true, signal });
  }
  return () => listening.abort();
}

// The tree above a form grows after the form has appeared, so scrolling once is not enough.
// It stops as soon as the person does anything.
function keepInView(el) {
  const scroll = () => el.isConnected && el.scrollIntoView({ block: "nearest" });
  const timer = setInterval(scroll, MILLISECONDS_BETWEEN_SCROLLS);
  return until(["wheel", "pointerdown", "keydown"], () => clearInterval(timer));
}

// When a box goes away, the rest of what is typed reaches the page, where a space scrolls.
function dropFurtherTyping(el) {
  if (!el.querySelector("fieldset:enabled")?.contains(document.activeElement)) return;
  const drop = (event) => {
    const isCommand = event.ctrlKey || event.metaKey || event.altKey || /^(Tab|F\d+)$/.test(event.key);
    if (event.target === document.body && !isCommand) event.preventDefault();
  };
  document.activeElement.blur();
  window.addEventListener("keydown", drop, true);
  until(["pointerdown", "focusin"], () => window.removeEventListener("keydown", drop, true));
}

// Each widget has a copy of this script, so these are the views of one form.
const views = new Set();
let isOpen = true;

export default {
  render({ model, el }) {
    let stopScrolling;
    const end = () => {
      isOpen = false;
      stopScrolling?.();
      dropFurtherTyping(el);
    };
    const disconnect = connect(model, el, {
      receive({ kind, html }) {
        // Another view of the same form has asked for it, and this one may hold half an answer.
        if (el.firstChild) return;
        el.innerHTML = html;
        el.firstChild.append(controls(kind, (message) => model.send(message)));
        if (views.size === 1) stopScrolling = keepInView(el);
      },
      end,
      lose() {
        end();
        const note = element("div", "orc-lost", "The kernel has stopped, so this takes no reply.");
        el.querySelector("fieldset")?.replaceWith(note);
      },
    });
    views.add(el);
    // This is called when the output is cleared or deleted, and not on a scroll or a reload.
    return () => {
      disconnect();
      stopScrolling?.();
      views.delete(el);
      setTimeout(() => {
        const isNotebookClosed = model.widget_manager?.isDisposed;
        if (isOpen && !views.size && !isNotebookClosed) model.send({ type: "removed" });
      }, MILLISECONDS_FOR_A_NEW_VIEW);
    };
  },
};
