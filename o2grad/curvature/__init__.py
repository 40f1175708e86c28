"""The lazy `Hessian`, and the reads that it offers: entries, products, spectra and solves.

Start at hessian.py, whose methods all go through the loop over tapes in operator.py.
"""
