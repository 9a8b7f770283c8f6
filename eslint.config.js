import js from "@eslint/js";
import globals from "globals";

// These predate the linter. Every other JavaScript file is checked, so add nothing to the list.
const EXEMPT = "block,cells,common,dom,export,kernels,map,run,split,usage,verdict";

export default [
  { ignores: [".venv/", "dist/", `llmlab/widgets/static/{${EXEMPT}}.js`] },
  js.configs.recommended,
  { files: ["llmlab/widgets/static/*.js"], languageOptions: { globals: globals.browser } },
];
