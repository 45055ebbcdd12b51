"""Detectors, fitted on pseudo-labels or on truth."""
