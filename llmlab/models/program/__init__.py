"""The user's settings and hooks, and the kernels and sites that they give each unit."""
