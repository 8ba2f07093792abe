"""How one tree grows from histograms. Every back end shares this code, which holds no rows."""
