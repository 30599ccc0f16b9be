"""What setup.py and pip use to build apex-fused. None of it is installed."""
