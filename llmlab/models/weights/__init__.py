"""Gets weights from the checkpoint to the device and dtype that each unit needs."""
