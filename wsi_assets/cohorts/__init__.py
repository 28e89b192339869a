"""From label sheets to the slides, classes and patient-level splits of an experiment."""
