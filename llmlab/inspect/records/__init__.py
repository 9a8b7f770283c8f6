"""What is recorded about a pass, and how two recordings are compared."""
