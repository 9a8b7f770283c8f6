// The .mjs suffix marks this as a module. `"type": "module"` in package.json would also mark the
// scripts under .venv, and JupyterLab would then print an error at each start.
import js from "@eslint/js";
import globals from "globals";

// These predate the linter. Every other JavaScript file is checked, so add nothing to the list.
const EXEMPT = "block,cells,common,dom,export,kernels,map,run,split,usage,verdict";

export default [
  { ignores: [".venv/", "dist/", `llmlab/widgets/static/{${EXEMPT}}.js`] },
  js.configs.recommended,
  { files: ["llmlab/widgets/static/*.js"], languageOptions: { globals: globals.browser } },
];
