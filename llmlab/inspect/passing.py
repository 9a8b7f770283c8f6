"""`Checked` is defined in `llmlab.passing`, below the kernels, whose `Report` needs it too."""

from llmlab.passing import Checked as Checked
