"""HiDisc: training an encoder without labels, on patches that share a patch, slide or patient (Jiang et al., 2023)."""
