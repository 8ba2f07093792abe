"""Compares new rows with the training rows.

`summarising` chooses bands from a sample at the end of a fit, `counting` counts rows in them, and
`comparing` turns two sets of counts into a report.
"""
