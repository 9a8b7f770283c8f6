"""Text and conversations to ids, and back."""

from llmlab.models.tokenizer.text import TextStream, Tokenizer

__all__ = ["TextStream", "Tokenizer"]
