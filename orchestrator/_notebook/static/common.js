// What the widgets' scripts share. widgets.py puts this file in front of each of them.

function element(tag, className = "", text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

function button(className, text, onClick) {
  const made = element("button", className, text);
  made.type = "button";
  made.addEventListener("click", onClick);
  return made;
}

// Passes the kernel's messages to `receive`, until the kernel sends the output's final HTML.
// The kernel has escaped all that a model or a snippet wrote in that HTML.
function connect(model, el, receive) {
  el.classList.add("orc-widget", "tex2jax_ignore", "mathjax_ignore");
  // Without this, JupyterLab takes a key that is pressed on a button as a command for the cell.
  el.dataset.lmSuppressShortcuts = "true";
  const hello = () => model.send({ type: "hello" });
  const onMessage = (message) => {
    if (message.type === "final") el.innerHTML = message.html;
    else if (message.type !== "retired") receive(message);
    else if (el.isConnected) hello();
  };
  model.on("msg:custom", onMessage);
  hello();
  return () => model.off("msg:custom", onMessage);
}

