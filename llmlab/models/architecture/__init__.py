"""What a model is: its spec, the decoder, and what is derived from those. It needs no weights."""
