"""Finds the vocabularies of matrices whose columns are words or other strings, in bounded memory.

    count    Each task reads a piece, and keeps in scratch a sorted list of its own distinct tokens,
             their counts, and each row's tokens as places in that list.
    merge    Each task takes one range of the alphabet from all those lists. It drops rare tokens,
             and numbers the rest.
    parse    The sort's first stage reads the rows back, and changes places to those numbers.

                 a . . . . f . . . . . m . . . . . . . z
    list 0      |---------|-----------|-----------------|
    list 1      |-------|-----------|-------------|
                 `merge 0' `-merge 1-' `----merge 2----'

So the text is cut into tokens once, and no process holds the whole vocabulary.
"""
