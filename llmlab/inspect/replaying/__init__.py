"""Runs ops again from recorded values, as they should go and as code is known to misread them."""
