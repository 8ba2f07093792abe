"""Back ends touch rows. Everything above them sees only histograms, splits and trees."""
