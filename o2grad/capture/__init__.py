"""What happens during training: watching a loss and keeping its graph readable."""
