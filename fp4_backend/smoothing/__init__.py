"""The scales that tame outlier channels: their probe, their arithmetic, and the calibration file."""
