// The form for one question or one approval. It never takes the focus.

// A form often appears where the last one was, and must not get the rest of a double click.
const MILLISECONDS_BEFORE_APPROVING = 500;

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

export default {
  render({ model, el }) {
    return connect(model, el, ({ kind, html }) => {
      // Another view of the same form has asked for it, and this one may hold half an answer.
      if (el.firstChild) return;
      el.innerHTML = html;
      el.firstChild.append(controls(kind, (message) => model.send(message)));
    });
  },
};
