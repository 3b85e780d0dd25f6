// ranktrace's JupyterLab extension. A reloaded page has lost its running cell's output, so only code outside the
// notebook can bring back the progress and Stop. It imports nothing, and so needs no build.
(() => {
  "use strict";

  const WIDGET = "application/vnd.jupyter.widget-view+json";
  const USES_KIT = /^\s*(import|from|%load_ext) kit\b/m;
  const STYLE = `
    .ranktrace-bar {
      position: absolute; inset: auto 24px 12px; z-index: 20; padding: 8px 12px;
      background: var(--jp-layout-color1); color: var(--jp-ui-font-color1); font-size: var(--jp-ui-font-size1);
      border: 1px solid var(--jp-border-color1); border-radius: 4px; box-shadow: var(--jp-elevation-z6);
    }
    .ranktrace-bar button { margin-right: 12px; cursor: pointer; }
    .ranktrace-bar pre { margin: 6px 0 0; max-height: 30vh; overflow: auto; white-space: pre-wrap; }`;

  const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const kernelOf = (panel) => panel.sessionContext.session?.kernel;
  const codeCells = (panel) => panel.content.widgets.filter((cell) => cell.model.type === "code");
  const cellOf = (panel, message) =>
    codeCells(panel).find((cell) => cell.outputArea.future?.msg.header.msg_id === message.parent_header.msg_id);

  function isOnScreen(panel, node) {
    const box = node.getBoundingClientRect();
    const view = panel.content.node.getBoundingClientRect();
    return box.width > 0 && box.top >= view.top && box.bottom <= view.bottom;
  }

  /** Scrolls to a cell's output. `scrollToCell` would also move the cursor into its source. */
  async function reveal(panel, cell) {
    if (!cell || isOnScreen(panel, cell.outputArea.node)) return;
    await panel.content.scrollToItem(panel.content.widgets.indexOf(cell), "start");
    cell.outputArea.node.scrollIntoView({ block: "nearest" });
  }

  /** The live panel in short, at the foot of the notebook, for as long as the panel itself is not on screen. */
  class StatusBar {
    constructor(panel) {
      this.panel = panel;
      this.button = element("button");
      this.title = element("b");
      this.text = element("pre");
      this.node = element("div", { className: "ranktrace-bar", hidden: true });
      this.node.append(this.button, this.title, this.text);
      panel.node.append(this.node);
    }

    /** `status` is from live_panel.py, and `buttonId` is the comm of that panel's Stop button. */
    show(status, buttonId) {
      this.title.textContent = status.title;
      this.text.textContent = status.text;
      if (status.running) {
        this.hasCell = this.stopButtons().length > 0;
        this.offer("Stop", "jp-mod-warn", () => this.stop(status, buttonId));
        this.node.hidden = this.stopButtons().some((button) => isOnScreen(this.panel, button));
      } else {
        this.offer("Close", "jp-mod-reject", () => this.hide());
        this.node.hidden = this.hasCell || !status.text;
      }
    }

    hide() {
      this.node.hidden = true;
    }

    offer(label, tone, onclick) {
      // Replacing the label while the mouse is down would lose the click.
      if (this.button.textContent !== label) this.button.textContent = label;
      this.button.className = `jp-mod-styled ${tone}`;
      // The second click of a double click on Stop could land on Close.
      this.button.onclick = (click) => click.detail > 1 || onclick();
    }

    stopButtons() {
      return codeCells(this.panel).flatMap((cell) => [...cell.node.querySelectorAll(".ranktrace-live button")]);
    }

    /** Sends what a click on the panel's own button sends. */
    stop(status, buttonId) {
      const kernel = kernelOf(this.panel);
      if (!status.stoppable) return kernel.interrupt();
      const date = new Date().toISOString();
      const sender = { session: kernel.clientId, username: kernel.username, version: "5.2" };
      kernel.sendShellMessage({
        channel: "shell",
        header: { msg_type: "comm_msg", msg_id: `${kernel.clientId}-stop-${date}`, date, ...sender },
        parent_header: {},
        metadata: {},
        content: { comm_id: buttonId, data: { method: "custom", content: { event: "click" } } },
        buffers: [],
      });
    }
  }

  /** Shows the progress of jobs, and scrolls to an error and to the first job or verdict of a Run All. */
  function followJobs(panel) {
    const bar = new StatusBar(panel);
    let hasScrolled = false;

    panel.sessionContext.iopubMessage.connect((_, message) => {
      const status = message.header.msg_type === "comm_msg" && message.content.data?.content?.ranktrace;
      if (status) bar.show(status, message.content.comm_id);
      if (status || message.content.data?.["text/html"]?.includes('class="rt-verdict"')) {
        if (!hasScrolled) reveal(panel, cellOf(panel, message));
        hasScrolled = true;
      } else if (message.header.msg_type === "error") {
        const usesKit = codeCells(panel).some((cell) => USES_KIT.test(cell.model.sharedModel.getSource()));
        if (usesKit) reveal(panel, cellOf(panel, message));
      }
    });
    const listen = () =>
      kernelOf(panel)?.anyMessage.connect((_, { msg }) => {
        if (msg.header.msg_type === "execute_request") hasScrolled = false;
      });
    panel.sessionContext.kernelChanged.connect(() => (bar.hide(), listen()));
    panel.sessionContext.statusChanged.connect((_, status) => /restarting|dead/.test(status) && bar.hide());
    listen();
  }

  /** A saved widget whose kernel has gone would show "model not found". Ours have a still form to show instead. */
  async function replaceDeadWidgets(panel) {
    await panel.context.ready;
    const saved = codeCells(panel)
      .flatMap(({ model }) => Array.from({ length: model.outputs.length }, (_, at) => model.outputs.get(at)))
      .filter(({ data }) => data[WIDGET] && /^<div class="rt[ "]/.test(data["text/html"]))
      .map((output) => ({ output, data: output.data }));
    if (!saved.length) return;
    const show = (output, data) => {
      const wasDirty = panel.model.dirty;
      output.setData({ data });
      panel.model.dirty = wasDirty;
    };
    // The still forms come first, since a busy kernel does not answer.
    for (const { output, data } of saved) {
      const { [WIDGET]: _, ...still } = data;
      show(output, still);
    }
    await panel.sessionContext.ready;
    const reply = await kernelOf(panel)?.requestCommInfo({ target_name: "jupyter.widget" });
    for (const { output, data } of saved) {
      if (reply?.content.comms?.[data[WIDGET].model_id]) show(output, data);
    }
  }

  const plugin = {
    id: "ranktrace:notebooks",
    autoStart: true,
    activate(app) {
      document.head.append(element("style", { textContent: STYLE }));
      app.docRegistry.addWidgetExtension("Notebook", {
        createNew(panel) {
          followJobs(panel);
          replaceDeadWidgets(panel);
        },
      });
    },
  };

  // The form in which JupyterLab loads a prebuilt extension: a container of webpack's module federation.
  (window._JUPYTERLAB ??= {}).ranktrace = {
    init() {},
    get: async () => () => ({ __esModule: true, default: plugin }),
  };
})();
