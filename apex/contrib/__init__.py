"""NVIDIA apex's contrib import paths."""
