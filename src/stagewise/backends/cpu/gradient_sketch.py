"""Mixes the derivatives of several outputs into one set, by which a shared tree is split."""

from stagewise.jit import Array, routine


@routine
def mix_outputs(values: Array, paired: bool, sketch: Array, start: int, stop: int) -> None:
    """Write to the last row of `values` the derivatives along one direction of the scores."""
    mixed = values[len(sketch), start << paired : stop << paired]
    for place in range(len(mixed)):
        mixed[place] = 0.0
    for output in range(len(sketch)):
        own, share = values[output, start << paired : stop << paired], sketch[output]
        for place in range(len(mixed)):
            mixed[place] += own[place] * (share * share if place & paired else share)
