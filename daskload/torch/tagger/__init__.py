"""The one model that daskload ships. It gives rows labels, in three stages.

features ──► shortlist ──► 64 candidates ──► network ──► blend ──► probabilities
             (counted)     and affinities    (trained)   (fitted on held-out rows)
"""
