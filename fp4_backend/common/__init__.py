"""What every feature shares: the batch, score options, scheduling, devices and tuning."""
