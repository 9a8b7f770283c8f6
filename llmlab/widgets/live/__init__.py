"""The state behind the views, and the thread that works on it. Nothing here is public."""
