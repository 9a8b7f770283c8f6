"""The parts that several tools' plots share."""
