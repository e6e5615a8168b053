"""What is kept on disk: workdirs, finished stages, checkpoints and fingerprints."""
