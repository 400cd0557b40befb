"""What a trained model holds."""
