"""Other engines: running them, and holding what they computed as a `Dump`."""
