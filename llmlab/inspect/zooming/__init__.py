"""One unit of a traced run, looked at closely."""
