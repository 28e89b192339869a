"""What the stages of slides, experiments and scans share: feature spaces, loaded encoders and drawn outlines."""
