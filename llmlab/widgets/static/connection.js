// Notices when the kernel that a view talks to has gone.

// Calls `lost` when it is shut down, dies or restarts, until the function returned is called.
// JupyterLab and Notebook 7 tell a widget only of a restart, so this listens to the kernel itself.
// Other front ends do not offer it, and there a view finds out when it next sends a message.
export function watchKernel(model, lost) {
  const kernel = model.widget_manager?.kernel;
  const onStatus = (_, status) => {
    if (["dead", "restarting", "autorestarting"].includes(status)) lost();
  };
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(lost);
  return () => {
    kernel?.statusChanged?.disconnect(onStatus);
    kernel?.disposed?.disconnect(lost);
  };
}
