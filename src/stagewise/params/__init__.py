"""Parameters: declared once, then checked, documented and resolved from that declaration."""
