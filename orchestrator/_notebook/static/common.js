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

const CLASSES = "orc-widget tex2jax_ignore mathjax_ignore";
const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
const STATES_OF_A_LOST_KERNEL = ["restarting", "autorestarting", "terminating", "dead"];

// Calls `lost` when the kernel restarts, dies or is shut down. Returns a function that stops this.
function watchKernel(model, lost) {
  const kernel = model.widget_manager?.kernel;
  const onStatus = (_, status) => STATES_OF_A_LOST_KERNEL.includes(status) && lost();
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(lost);
  return () => {
    kernel?.statusChanged?.disconnect(onStatus);
    kernel?.disposed?.disconnect(lost);
  };
}

// Puts `bundle` in the widget's place in JupyterLab's document, so that it is saved too.
// The kernel cannot do that once it has gone, or for a page that was loaded after the cell began.
function replaceOutput(model, bundle) {
  const id = model.get("own_id");
  for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
    for (let index = 0; index < outputs?.length; index++) {
      if (outputs.get(index).data[WIDGET_VIEW]?.model_id !== id) continue;
      outputs.set(index, { output_type: "display_data", data: bundle, metadata: {} });
    }
  }
}

// Connects a view to the kernel, and returns a function that disconnects it. The view has:
//   receive(message)  takes each message that is its own
//   end()             is called just before the output's final HTML takes its place
//   lose()            is called if the kernel goes before then, and what it leaves is saved
// The kernel has escaped all that a model or a snippet wrote in that HTML.
function connect(model, el, view) {
  el.classList.add(...CLASSES.split(" "));
  // Without this, JupyterLab takes a key that is pressed on a button as a command for the cell.
  el.dataset.lmSuppressShortcuts = "true";
  const hello = () => model.send({ type: "hello" });
  const stopWatching = watchKernel(model, () => {
    stopWatching();
    view.lose();
    const html = `<style>${model.get("_css")}</style><div class="${CLASSES}">${el.innerHTML}</div>`;
    replaceOutput(model, { "text/html": html, "text/plain": el.innerText });
  });
  const onMessage = (message) => {
    if (message.type === "ending") {
      stopWatching();
      view.end();
    } else if (message.type === "retired") {
      hello();
    } else if (message.type === "final") {
      stopWatching();
      el.innerHTML = message.bundle["text/html"];
      replaceOutput(model, message.bundle);
    } else {
      view.receive(message);
    }
  };
  model.on("msg:custom", onMessage);
  hello();
  return () => {
    stopWatching();
    model.off("msg:custom", onMessage);
  };
}

