"""Turn an exported network into 8-bit integers without spoiling its features.

Plain quantisation does spoil them: a few loud channels set every range, and rounded weights shift every mean. So
channels are evened out first, and biases corrected.
"""
