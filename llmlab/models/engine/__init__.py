"""The live model: it owns the program and the weights, and changes them between passes."""
